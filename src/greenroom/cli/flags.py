"""Groups of flags that several commands share. Each flag is a keyword of the Python API."""

import functools
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from greenroom.pipeline.errors import InputError

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a folder.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the model.")]
_VARIANT = "Which of an export's quantised files, such as q4. Default: the most exact."
Variant = Annotated[str | None, typer.Option(help=_VARIANT)]
_IMAGE = "A picture, or a PDF or a TIFF for its pages. May be repeated."
Images = Annotated[list[Path] | None, typer.Option(help=_IMAGE)]
Pages = Annotated[str | None, typer.Option(help="Of each PDF or TIFF: 1-3,7. Default: all.")]

# name: (type, help). A bool has both --name and --no-name, unless only one of them makes sense.
Group = dict[str, tuple[Any, str]]

ENGINE: Group = {
    "backend": (Literal["auto", "native", "ort"], "auto: native, unless it declines the graph."),
    "device": (Literal["auto", "cpu", "cuda"], "auto: a GPU, if there is one to use."),
    "precision": (
        Literal["auto", "f32", "int8", "int4"],
        "f32 keeps arithmetic and KV in float32; int8 and int4 quantise the weights.",
    ),
    "kv_precision": (Literal["auto", "int8"], "int8 fits nearly twice the tokens in the KV pool."),
    "capture": (bool, "Replay a captured decode step. On by default."),
    "route_steps": (bool, "Send every step through the embedding actor."),
    "in_process": (bool, "Run without Ray."),
    "threads": (int, "Threads for each component. Default: the physical cores."),
    "address": (str, "Join the Ray at HOST:PORT, or 'auto'."),
    "revision": (str, "A branch, tag or commit of the model."),
    "variant": (str, _VARIANT),
    "max_context": (int, "Allow fewer tokens in a sequence than the model does."),
    "kv_pages": (int, "The size of the KV pool, in pages of 32 tokens."),
    "prefill_chunk": (int, "Prompt tokens in one step. Default: 256, or more on a GPU."),
    "cache": (bool, "Reuse prefixes and encoded images. On by default."),
    "speculate": (
        Literal["auto", "off", "lookup", "mtp"],
        "Check guessed tokens in each step, where that is faster. It changes no answer.",
    ),
    "draft": (str, "A smaller model with the same tokenizer, to guess with."),
    "adapters": (list[str], "NAME=PATH: a LoRA adapter's folder or Hub name. May be repeated."),
    "stages": (int, "Spread the decoder's layers over so many GPUs. Default: the fewest that fit."),
    "decoders": (int, "Copies of the decoder, stages and all. serve and batch fill the GPUs."),
    "encoders": (int, "Copies of each encoder. They share the decoders' GPUs."),
    "stuck_seconds": (float, "Replace a copy that takes longer than this over one step."),
    "config": (Path, "A YAML file of these options, and of each component's."),
}

ANSWER: Group = {
    "template_options": (dict, 'For the chat template, as JSON: {"enable_thinking": false}'),
    "detail": (Literal["high", "low"], "low encodes a picture as one tile."),
    "max_pixels": (int, "Cut a picture into tiles of at most this many pixels in all."),
    "fps": (float, "Take so many frames from each second of a video. Default: the model's."),
    "max_tokens": (int, "Default: as many as the context holds."),
    "temperature": (float, "0 is greedy. Default: the model's."),
    "top_k": (int, "Draw from the k likeliest tokens."),
    "top_p": (float, "Draw from the likeliest tokens that add up to p."),
    "min_p": (float, "Drop tokens less than p times as likely as the best."),
    "repetition_penalty": (float, "Above 1, avoids tokens of the prompt and the answer."),
    "presence_penalty": (float, "Taken from the logit of each token in the answer."),
    "frequency_penalty": (float, "The same, once for each time that it occurs."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "End the answer just before this text. May be repeated."),
    "ignore_eos": (bool, "Go on past the end-of-text token."),
    "keep_special_tokens": (bool, "Show every special token, even the one that ends the text."),
    "skip_special_tokens": (bool, "Show no special token, not even a model's own tags."),
    "include_stop_str_in_output": (bool, "Keep the stop string at the end of the answer."),
}

SPEECH: Group = {
    "language": (str, "Such as de, pt-BR, Spanish or auto. Default: the model's, or auto."),
    "task": (Literal["transcribe", "translate"], "translate gives English. Default: the model's."),
    "word_timestamps": (bool, "Time each word."),
    "track": (int, "Which audio track, counted from 1. Default: the one that a player plays."),
    "split_channels": (bool, "Hear each channel by itself, as for a speaker on each."),
}

_ON_BY_DEFAULT = ("capture", "cache")
_IN_THE_SINGULAR = {"adapters": "adapter"}


def option(text: str, *spellings: str, panel: str | None = None, **more: Any) -> Any:
    """A flag whose default is None, so its help says what that stands for."""
    return typer.Option(*spellings, help=text, rich_help_panel=panel, show_default=False, **more)


def chosen_adapter(engine: dict[str, Any], *, needs_one: bool = True) -> str | None:
    """That of the only `--adapter NAME=PATH`, or a bare NAME, which this takes out of `engine`."""
    flags = engine["adapters"] or []
    engine["adapters"] = [flag for flag in flags if "=" in flag] or None
    names = {flag for flag in flags if "=" not in flag} or {f.partition("=")[0] for f in flags}
    if len(names) > 1 and (needs_one or not all("=" in flag for flag in flags)):
        raise InputError("say which adapter answers, with one `--adapter NAME` that has no path")
    return names.pop() if len(names) == 1 else None


def with_groups(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace each named parameter of a command by its group's flags, and pass them as a dict."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def collect(**given: Any) -> None:
            grouped = {name: {f: given.pop(f) for f in group} for name, group in groups.items()}
            command(**given, **grouped)

        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        flags = [
            _flag(name, *entry, panel) for panel, g in groups.items() for name, entry in g.items()
        ]
        collect.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        collect.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
        return collect

    return decorate


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise typer.BadParameter('it must be a JSON object, such as {"enable_thinking": false}')


def _flag(name: str, kind: Any, text: str, panel: str) -> inspect.Parameter:
    dashed = _IN_THE_SINGULAR.get(name, name).replace("_", "-")
    spelling = f"--{dashed}/--no-{dashed}" if name in _ON_BY_DEFAULT else f"--{dashed}"
    more = {"parser": _json_object, "metavar": "JSON"} if kind is dict else {}
    annotation = Annotated[kind | None, option(text, spelling, panel=panel.capitalize(), **more)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
