"""What programs may rely on. A name may be added here, but never changed or taken away."""

import dataclasses
import inspect

import pytest
import typer

import greenroom
from greenroom.cli.main import app
from greenroom.pipeline.options import ComponentOptions, EngineOptions
from greenroom.pipeline.request import RequestOptions
from greenroom.pipeline.speech.options import TranscriptionOptions
from greenroom.serve.config import Hosting, ModelConfig
from greenroom.serve.settings import HttpSettings
from support.http_server import app_over

ERRORS = {
    "GreenroomError": (Exception,),
    "InputError": (greenroom.GreenroomError, ValueError),
    "ModelError": (greenroom.GreenroomError,),
    "UnavailableError": (greenroom.GreenroomError,),
    "OverloadedError": (greenroom.UnavailableError,),
}
FIELDS = {
    "Piece": "text reasoning tokens logprobs prompt_logprobs index progress result tally",
    "Result": """text reasoning tokens input_ids finish_reason backend device captured_steps
        eager_steps cached_tokens drafted_tokens accepted_tokens first_token_s decode_tok_s logprobs
        fingerprint""",
    "Segment": "start end text tokens words cues channel",
    "Word": "word start end probability",
    "Cue": "start end text",
    "Transcript": "text tokens language duration segments",
    "TranscriptPiece": "segments progress result",
}
ENGINE = """backend device precision capture route_steps in_process threads address revision variant
    max_context kv_pages prefill_chunk cache speculate draft stages decoders encoders stuck_seconds
    kv_precision"""
ANSWER = """detail max_pixels fps max_tokens temperature top_k top_p min_p repetition_penalty
    presence_penalty frequency_penalty seed stop ignore_eos keep_special_tokens
    skip_special_tokens include_stop_str_in_output template_options"""
REQUEST = f"""{ANSWER} audio input_ids tensors logprobs logit_bias stop_tokens json_schema regex
    grammar pages"""

# The parameters that may be given by position, in order; then the keywords.
FUNCTIONS = {
    "load": ("model", f"{ENGINE} adapters config preprocessor"),
    "process": ("dataset model", "prompt language preprocessor options"),
    "build_app": ("config", ""),
}
METHODS = {
    "close": ("self", ""),
    **dict.fromkeys(["generate", "agenerate", "stream", "astream"], ("self prompt", "n options")),
    **dict.fromkeys(["transcribe", "atranscribe", "stream_transcript"], ("self audio", "options")),
}
SPEECH = "language task prompt temperature timestamps word_timestamps track split_channels"
RUNS = f"{ENGINE} adapter no_capture no_cache config"
COMMANDS = {
    "run": ("model prompt", f"{RUNS} {REQUEST} image video json n"),
    "chat": ("model", f"{RUNS} {ANSWER} system image pages video"),
    "transcribe": ("model file", f"{RUNS} {SPEECH} format output no_timestamps"),
    "serve": (
        "models",
        f"""{RUNS} host port served_name api_key media_host allow_origin page no_page max_queue
        drain_seconds allow_anyone share_cache""",
    ),
    "batch": (
        "model source output",
        f"{RUNS} {ANSWER} {SPEECH} subtitles json_schema submit pip no_pip",
    ),
    "pull": ("model", "revision variant output"),
    "inspect": ("model", f"{RUNS} draft cards"),
    "verify": ("model", f"{RUNS} expected steps"),
    "bench": ("model", f"{RUNS} image rounds json"),
    "doctor": ("", ""),
    "list": ("", ""),
    "rm": ("models", "revision"),
}
CONFIG_KEYS = {
    EngineOptions: f"{ENGINE} adapters components",
    ComponentOptions: """backend precision threads replicas max_replicas gpu_share memory_gib
        accelerator_type""",
    Hosting: "port drain_seconds gpus",
    ModelConfig: "model served_name max_queue engine",
    HttpSettings: "api_key allow_anyone host media_hosts allowed_origins page share_cache",
}
ROUTES = {
    "GET": """/ /page/{name:path} /health /metrics /openapi.json /v1/models
        /v1/models/{name:path} /tokenizer_info""",
    "POST": """/v1/chat/completions /v1/completions /v1/audio/transcriptions /v1/audio/translations
        /v1/responses /v1/responses/input_tokens /v1/messages /v1/messages/count_tokens /tokenize
        /detokenize""",
}


def assert_takes(function, positional, keywords):
    parameters = inspect.signature(function).parameters
    found = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert (found, parameters.keys() - found) == (positional.split(), set(keywords.split()))


def test_python():
    assert set(greenroom.__all__) == {*ERRORS, *FIELDS, *FUNCTIONS, "Pipeline"}
    assert {name for name in dir(greenroom.Pipeline) if name[0] != "_"} == METHODS.keys()
    assert RequestOptions.__annotations__.keys() == {
        *REQUEST.split(),
        "adapter",
        "images",
        "videos",
        "tools",
    }
    assert TranscriptionOptions.__annotations__.keys() == {*SPEECH.split(), "subtitles"}
    for name, bases in ERRORS.items():
        assert getattr(greenroom, name).__bases__ == bases
    for name, fields in FIELDS.items():
        assert [f.name for f in dataclasses.fields(getattr(greenroom, name))] == fields.split()
    for owner, functions in ((greenroom, FUNCTIONS), (greenroom.Pipeline, METHODS)):
        for name, parameters in functions.items():
            assert_takes(getattr(owner, name), *parameters)


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    assert commands.keys() == COMMANDS.keys()
    for name, (arguments, flags) in COMMANDS.items():
        words = [word for p in commands[name].params for word in (*p.opts, *p.secondary_opts)]
        assert [word for word in words if word[0] != "-"] == arguments.split()
        assert {word for word in words if word[0] == "-"} == {
            f"--{flag.replace('_', '-')}" for flag in flags.split()
        }


@pytest.mark.parametrize("section", CONFIG_KEYS)
def test_the_keys_of_a_config_file(section):
    assert section.model_fields.keys() == set(CONFIG_KEYS[section].split())


def test_routes(tiny_llama):
    with greenroom.load(tiny_llama, in_process=True, device="cpu") as pipe:
        routes = app_over(pipe._driver, metrics=bytes).routes
    assert {(method, route.path) for route in routes for method in route.methods - {"HEAD"}} == {
        (method, path) for method, paths in ROUTES.items() for path in paths.split()
    }
