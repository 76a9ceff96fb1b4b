"""Tokens and templates that lie beside tokenizer.json. The ids and prompts are transformers'."""

import json
import shutil

import numpy as np
import pytest
import yaml

from greenroom import InputError
from greenroom.pipeline.decode.sampling.grammar import Constraints
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.request import build_request

TOOLS = [{"type": "function", "function": {"name": "f"}}]
DEFAULT = "{{ messages[0].content }}"
TOOL_USE = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}:{{ messages[0].content }}"
THINK, END = 304, 305  # the last two of the tiny vocabulary


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "package")


def configure(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def ids(folder, prompt, **options):
    spec = read_package(folder)
    return build_request(spec, PromptBuilder(spec), prompt, options).prompt.input_ids


def text(folder, prompt, **options):
    tokenizer = PromptBuilder(read_package(folder)).tokenizer
    return b"".join(map(tokenizer.spelling, ids(folder, prompt, **options))).decode()


def list_tokens(folder, where):
    content = json.loads((folder / "tokenizer.json").read_text())
    for token in content["added_tokens"][-2:]:
        content["added_tokens"].remove(token)
        content["model"]["vocab"].pop(token["content"], None)
    (folder / "tokenizer.json").write_text(json.dumps(content))
    configure(folder, chat_template=DEFAULT + "<end>")
    if where == "added_tokens_decoder":
        listed = {END: {"content": "<end>", "special": True}, THINK: {"content": "<think>"}}
        configure(folder, added_tokens_decoder=listed)
    else:
        (folder / where).write_text(json.dumps({"<think>": THINK}))
        configure(folder, sep_token="<end>")


@pytest.mark.parametrize("where", ["added_tokens_decoder", "added_tokens.json"])
def test_a_listed_token_is_one_in_the_prompt_the_answer_and_a_grammar(folder, where):
    list_tokens(folder, where)
    assert ids(folder, "a<think>") == [*b"a", THINK, END]
    assert ids(folder, "<end>") == [*b"<end>", END]

    spec = read_package(folder)
    builder = PromptBuilder(spec)
    request = build_request(spec, builder, "?", {"grammar": 'start: "a" <end>'})
    assert request.detokenizer(builder.tokenizer).push(THINK) == "<think>"
    constraint = Constraints(spec).start(request.choices[0].grammar)
    constraint.accept(ord("a"))
    allowed = np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")
    assert np.flatnonzero(allowed).tolist() == [END]


@pytest.mark.parametrize("where", ["added_tokens_decoder", "added_tokens.json"])
def test_a_listed_token_can_end_the_text(folder, where):
    list_tokens(folder, where)
    configure(folder, eos_token="<think>")
    for name in ("config.json", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)
    manifest = folder / "inference_metadata.yaml"
    manifest.write_text(yaml.safe_dump(yaml.safe_load(manifest.read_text()) | {"tokens": {}}))
    assert read_package(folder).eos_tokens == (THINK,)


def name_templates(folder, where):
    if where == "config":
        named = {"rag": "?", "tool_use": TOOL_USE, "default": DEFAULT}
        configure(folder, chat_template=[{"name": n, "template": t} for n, t in named.items()])
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(TOOL_USE)
        (folder / "chat_template.jinja").write_text(DEFAULT)


@pytest.mark.parametrize("where", ["config", "files"])
def test_a_chat_with_tools_takes_the_template_for_them(folder, where):
    name_templates(folder, where)
    prompts = [bytes(ids(folder, "a", tools=tools)) for tools in (None, [], TOOLS)]
    assert prompts == [b"a", b":a", b"f:a"]


EVERY_TURN = "{% for turn in messages %}{{ turn.role }}={{ turn.content }};{% endfor %}"
CALLED = [
    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": "é"}}}]},
    {"role": "tool", "content": "7"},
]


@pytest.mark.parametrize("tools", [TOOLS, [{"name": "f"}]], ids=["wrapped", "bare"])
def test_tools_that_the_template_leaves_out_are_explained(folder, tools):
    configure(folder, chat_template=EVERY_TURN)
    prompt = text(folder, "a", tools=tools)
    assert prompt.startswith('user=You can call these functions:\n{"name": "f"}\n')
    assert prompt.endswith("\n\na;")
    with pytest.raises(InputError, match="must be JSON"):
        ids(folder, "a", tools=[{"name": {"f"}}])


def test_calls_are_written_out_only_if_the_template_leaves_them_out(folder):
    configure(folder, chat_template=EVERY_TURN)
    call = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
    assert text(folder, CALLED) == f"assistant={call};user=<tool_response>\n7\n</tool_response>;"
    names = "{% for call in turn.tool_calls %}{{ call.function.name }}{% endfor %};"
    configure(folder, chat_template=EVERY_TURN.replace(";", names))
    assert text(folder, CALLED) == "assistant=f;tool=7;"


def test_without_a_default_template_a_prompt_is_not_sent_bare(folder):
    configure(folder, chat_template=[{"name": "tool_use", "template": TOOL_USE}])
    with pytest.raises(InputError, match="no default chat template, only tool_use"):
        ids(folder, "a")
