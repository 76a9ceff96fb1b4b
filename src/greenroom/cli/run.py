"""`greenroom run`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from greenroom.cli.display import print_summary, printable, show
from greenroom.cli.flags import Flag, Group, Model, option, with_groups
from greenroom.cli.groups import ANSWER, ENGINE, MEDIA, chosen_adapter
from greenroom.cli.inputs import read_media, read_prompt, read_tensors
from greenroom.pipeline.errors import InputError

_MEDIA: Group = MEDIA | {"audio": Flag(list[Path], "A sound.")}
_ANSWER: Group = ANSWER | {
    "n": Flag(int, "Give so many answers, with consecutive seeds."),
    "logprobs": Flag(int, "Give each token's raw log-probability, with so many of the likeliest."),
    "logit_bias": Flag(list[str], "Add to a token's logit, as `ID=BIAS`."),
    "stop_tokens": Flag(str, "End at one of these ids: `3,7`."),
    "json_schema": Flag(Path, "Obey a JSON Schema."),
    "regex": Flag(str, "Match a regular expression."),
    "grammar": Flag(Path, "Obey a grammar, in llguidance's Lark or in GBNF."),
}


@with_groups(media=_MEDIA, answer=_ANSWER, engine=ENGINE)
def run(
    model: Model,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="`-` reads standard input.", show_default=False),
    ] = None,
    input_ids: Annotated[str | None, option("Token ids in place of a prompt: `3,7`.")] = None,
    tensors: Annotated[Path | None, option("An `.npz` keyed by `component.input`.")] = None,
    as_json: Annotated[bool, option("Print each whole result, as one line.", "--json")] = False,
    *,
    media: dict[str, Any],
    answer: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Answer one prompt on standard output. Thoughts and figures go to standard error."""
    from greenroom.opening import open_package
    from greenroom.pipe import Pipeline
    from greenroom.pipeline.options import EngineOptions
    from greenroom.preflight import check_request

    prompt = read_prompt() if prompt == "-" else prompt
    request = {
        "adapter": chosen_adapter(engine),
        "audio": media.pop("audio"),
        **read_media(**media),
        "input_ids": _integers(input_ids, "--input-ids"),
        "tensors": read_tensors(tensors) if tensors else None,
        **_as_keywords(answer),
    }
    options = EngineOptions.resolve(**engine)
    spec = open_package(model, options)
    check_request(spec, options, prompt, request)  # a mistake should not have to wait for Ray
    streams_text = not as_json and (answer["n"] or 1) == 1 and spec.tokenizer is not None
    with Pipeline(spec, options) as pipe:
        results = show(pipe.stream(prompt, **request), print_text=streams_text)
        for result in results:
            if as_json:
                print(json.dumps(asdict(result)), flush=True)
                continue
            if not streams_text:
                if result.reasoning:
                    print(printable(result.reasoning, sys.stderr), file=sys.stderr, flush=True)
                print(printable(result.text) if spec.tokenizer else result.tokens, flush=True)
            print_summary(result)


def _as_keywords(answer: dict[str, Any]) -> dict[str, Any]:
    """Some flags name a file, or spell a list, where a request takes the thing itself."""
    from greenroom.pipeline.files import read_mapping, read_text

    schema, grammar = answer["json_schema"], answer["grammar"]
    return answer | {
        "logit_bias": dict(pair.partition("=")[::2] for pair in answer["logit_bias"] or ()),
        "stop_tokens": _integers(answer["stop_tokens"], "--stop-tokens"),
        "json_schema": read_mapping(schema, InputError) if schema else None,
        "grammar": read_text(grammar, InputError) if grammar else None,
    }


def _integers(text: str | None, flag: str) -> list[int] | None:
    try:
        return None if text is None else list(map(int, text.strip("[]").replace(",", " ").split()))
    except ValueError:
        raise InputError(f"{flag} takes integers with commas between them") from None
