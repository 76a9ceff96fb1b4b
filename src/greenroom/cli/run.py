"""`greenroom run`."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from zipfile import ZipFile

import typer

from greenroom.cli.display import print_summary, printable, show
from greenroom.cli.flags import (
    ANSWER,
    ENGINE,
    Images,
    Model,
    Pages,
    chosen_adapter,
    option,
    with_groups,
)
from greenroom.cli.media import read_pictures, read_video
from greenroom.pipeline.errors import InputError, one_line

MAX_TENSOR_BYTES = 4 << 30
_answer_option = partial(option, panel="Answer")


@with_groups(answer=ANSWER, engine=ENGINE)
def run(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="- reads standard input.", show_default=False)
    ] = None,
    image: Images = None,
    pages: Pages = None,
    video: Annotated[list[Path] | None, typer.Option(help="A video. May be repeated.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="A sound. May be repeated.")] = None,
    input_ids: Annotated[str | None, typer.Option(help="Token ids for a prompt: 3,7")] = None,
    tensors: Annotated[Path | None, typer.Option(help="An .npz keyed component.input.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result.")] = False,
    n: Annotated[int | None, _answer_option("Give this many answers.", "--n")] = None,
    logprobs: Annotated[int | None, _answer_option("With --json: also the N best tokens.")] = None,
    logit_bias: Annotated[list[str] | None, _answer_option("ID=BIAS. May be repeated.")] = None,
    stop_tokens: Annotated[str | None, _answer_option("End at one of these ids: 3,7")] = None,
    json_schema: Annotated[Path | None, _answer_option("Obey the JSON Schema in a file.")] = None,
    regex: Annotated[str | None, _answer_option("Match a regular expression.")] = None,
    grammar: Annotated[Path | None, _answer_option("Obey the Lark grammar in a file.")] = None,
    *,
    answer: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Answer one prompt."""
    from greenroom.opening import open_package
    from greenroom.pipe import Pipeline
    from greenroom.pipeline.files import read_mapping, read_text
    from greenroom.pipeline.options import EngineOptions
    from greenroom.preflight import check_request

    prompt = _read_prompt() if prompt == "-" else prompt
    answer |= {
        "adapter": chosen_adapter(engine),
        "images": read_pictures(image or [], pages),
        "videos": [read_video(path) for path in video or ()],
        "audio": audio,
        "input_ids": _integers(input_ids, "--input-ids"),
        "tensors": read_tensors(tensors) if tensors else None,
        "n": n,
        "logprobs": logprobs,
        "logit_bias": dict(pair.partition("=")[::2] for pair in logit_bias or ()),
        "stop_tokens": _integers(stop_tokens, "--stop-tokens"),
        "json_schema": read_mapping(json_schema, InputError) if json_schema else None,
        "regex": regex,
        "grammar": read_text(grammar, InputError) if grammar else None,
    }
    options = EngineOptions.resolve(**engine)
    spec = open_package(model, options)
    check_request(spec, options, prompt, answer)  # a mistake should not have to wait for Ray
    streams_text = not as_json and (n or 1) == 1 and spec.tokenizer is not None
    with Pipeline(spec, options) as pipe:
        results = show(pipe.stream(prompt, **answer), print_text=streams_text)
        for result in results:
            if as_json:
                print(json.dumps(asdict(result)), flush=True)
                continue
            if not streams_text:
                if result.reasoning:
                    print(printable(result.reasoning, sys.stderr), file=sys.stderr, flush=True)
                print(printable(result.text) if spec.tokenizer else result.tokens, flush=True)
            print_summary(result)


def _read_prompt() -> str:
    from greenroom.pipeline.prompt.messages import MAX_PROMPT_CHARS

    data = sys.stdin.buffer.read((limit := 4 * MAX_PROMPT_CHARS) + 1)
    if len(data) > limit:
        raise InputError(f"the prompt has too many characters; the limit is {MAX_PROMPT_CHARS:,}")
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeError as error:
        raise InputError(f"standard input is not text: {one_line(error)}") from None


def _integers(text: str | None, flag: str) -> list[int] | None:
    try:
        return None if text is None else list(map(int, text.strip("[]").replace(",", " ").split()))
    except ValueError:
        raise InputError(f"{flag} takes integers with commas between them") from None


def read_tensors(path: Path) -> dict[str, Any]:
    import numpy as np

    try:
        with ZipFile(path) as zipped, np.load(path, allow_pickle=False) as archive:
            if sum(entry.file_size for entry in zipped.infolist()) > MAX_TENSOR_BYTES:
                raise ValueError(f"it holds more than the limit of {MAX_TENSOR_BYTES >> 30} GiB")
            return dict(archive)
    except Exception as error:  # from the file, the archive or an array's header
        raise InputError(f"cannot read {path} as an .npz: {one_line(error)}") from error
