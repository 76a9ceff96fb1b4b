"""The flags that several commands share. Each is named after its keyword in the Python API.

Their help is Markdown, from which docs/reference/options.md is written too.
"""

from pathlib import Path
from typing import Any, Literal

from greenroom.cli.flags import Flag, Group
from greenroom.pipeline.errors import InputError

ENGINE: Group = {
    "backend": Flag(
        Literal["auto", "native", "ort"],
        "`auto` is `native`, or ONNX Runtime for a graph that it declines. "
        "With `native`, a declined decoder is an error.",
    ),
    "device": Flag(Literal["auto", "cpu", "cuda"], "`auto` takes a GPU if there is one."),
    "precision": Flag(
        Literal["auto", "f32", "int8", "int4"],
        "`auto` keeps the package's weights, `f32` gives transformers' greedy tokens, "
        "and the others quantise.",
    ),
    "kv_precision": Flag(Literal["auto", "int8"], "`int8` fits nearly twice the tokens."),
    "capture": Flag(bool, "Replay a captured decode step. Default: on.", "--capture/--no-capture"),
    "route_steps": Flag(bool, "Send every step through the embedding actor."),
    "in_process": Flag(bool, "Run without Ray."),
    "threads": Flag(int, "Threads for each component. Default: the usable physical cores."),
    "address": Flag(str, "Join the Ray at `HOST:PORT`, or `auto`."),
    "revision": Flag(str, "A branch, tag or commit of the model."),
    "variant": Flag(
        str, "Which of an export's files or subfolders, such as `q4`. Default: the most exact."
    ),
    "max_context": Flag(int, "Allow fewer tokens in a sequence than the model does."),
    "kv_pages": Flag(int, "The size of the KV pool, in pages of 32 tokens."),
    "prefill_chunk": Flag(
        int,
        "Prompt tokens in one step; fewer delay running answers less. "
        "Default: 256, or more on a GPU.",
    ),
    "cache": Flag(bool, "Reuse prefixes and encoded media. Default: on.", "--cache/--no-cache"),
    "speculate": Flag(
        Literal["auto", "off", "lookup", "mtp"],
        "Check guessed tokens in each step, where that is faster. It changes no answer.",
    ),
    "draft": Flag(str, "A smaller model with the same tokenizer, to guess with."),
    "adapters": Flag(
        list[str],
        "Load a LoRA adapter, as `NAME=PATH`. A bare `NAME` chooses which one answers.",
        "--adapter",
    ),
    "stages": Flag(int, "Spread the decoder over so many GPUs. Default: the fewest that fit."),
    "decoders": Flag(
        int, "Replicas of the decoder. Default: 1; `serve` and `batch` fill the GPUs."
    ),
    "encoders": Flag(int, "Replicas of each encoder. They share the decoders' GPUs."),
    "stuck_seconds": Flag(
        float, "Replace a replica whose step takes longer. Default: 300, or 60 in `serve`."
    ),
    "config": Flag(Path, "A YAML file of these options. Flags win over it."),
}

MEDIA: Group = {
    "images": Flag(list[Path], "A picture, or a PDF or a TIFF for its pages.", "--image"),
    "pages": Flag(str, "Which pages, such as `1-3,7`. Default: all."),
    "videos": Flag(list[Path], "A video.", "--video"),
}

ANSWER: Group = {
    "template_options": Flag(dict, 'For the chat template: `{"enable_thinking": false}`.'),
    "detail": Flag(Literal["high", "low"], "`low` spends few tokens on a picture."),
    "max_pixels": Flag(int, "Shrink each picture or frame to at most so many pixels."),
    "fps": Flag(float, "Frames to take from each second of video. Default: the model's."),
    "max_tokens": Flag(int, "Default: the model's, or as many as the context holds."),
    "temperature": Flag(float, "0 is greedy. The three filters below follow it, in their order."),
    "top_k": Flag(int, "Draw from the k likeliest tokens; 0 is all."),
    "top_p": Flag(float, "Draw from the likeliest tokens that add up to p."),
    "min_p": Flag(float, "Drop tokens less than p times as likely as the best."),
    "repetition_penalty": Flag(float, "Above 1, avoids tokens of the prompt and the answer."),
    "presence_penalty": Flag(float, "Taken from the logit of each token in the answer."),
    "frequency_penalty": Flag(float, "The same, once for each time that it occurs."),
    "seed": Flag(int, "A draw depends only on this, the position and the logits. Default: random."),
    "stop": Flag(list[str], "End the answer just before this text."),
    "ignore_eos": Flag(bool, "Go on past the end-of-text token."),
    "include_stop_str_in_output": Flag(bool, "Keep the stop string in the answer."),
    "keep_special_tokens": Flag(bool, "Show every special token, even those that frame a turn."),
    "skip_special_tokens": Flag(bool, "Show no special token, not even a model's own tags."),
}

SPEECH: Group = {
    "language": Flag(str, "Such as `de`, `pt-BR` or `Spanish`. Default: the model's, or `auto`."),
    "task": Flag(Literal["transcribe", "translate"], "`translate` gives English."),
    "word_timestamps": Flag(bool, "Time each word."),
    "track": Flag(int, "Which audio track, from 1. Default: the one that a player plays."),
    "split_channels": Flag(bool, "Hear each channel by itself, as for a speaker on each."),
}


def chosen_adapter(engine: dict[str, Any], *, needs_one: bool = True) -> str | None:
    """That of the only `--adapter NAME=PATH`, or a bare NAME, which this takes out of `engine`."""
    flags = engine["adapters"] or []
    engine["adapters"] = [flag for flag in flags if "=" in flag] or None
    names = {flag for flag in flags if "=" not in flag} or {f.partition("=")[0] for f in flags}
    if len(names) > 1 and (needs_one or not all("=" in flag for flag in flags)):
        raise InputError("say which adapter answers, with one `--adapter NAME` that has no path")
    return names.pop() if len(names) == 1 else None
