"""`greenroom batch`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from greenroom.cli.display import print_problem
from greenroom.cli.flags import Model, option, with_groups
from greenroom.cli.groups import ANSWER, ENGINE, SPEECH, chosen_adapter
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.speech.subtitles import Subtitles

if TYPE_CHECKING:
    from greenroom.batch.write.report import Summary
    from greenroom.pipeline.options import EngineOptions

SOME_ROWS_FAILED = 3

_INPUT = "The path or URI of a folder, a table or OpenAI's batch JSONL."
_OUTPUT = "A new `.jsonl`, `.csv` or `.parquet` file."


@with_groups(answer=ANSWER, speech=SPEECH, engine=ENGINE)
def batch(
    model: Model,
    source: Annotated[str, typer.Argument(metavar="INPUT", help=_INPUT)],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help=_OUTPUT)],
    prompt: Annotated[str | None, option("For each file, and each row that has none.")] = None,
    json_schema: Annotated[Path | None, option("A schema, whose fields become columns.")] = None,
    timestamps: Annotated[
        bool | None, option("Keep a recording's segments, in a column.", "--timestamps")
    ] = None,
    subtitles: Annotated[
        Subtitles | None, option("Write a file for each recording, in `OUTPUT.subtitles/`.")
    ] = None,
    submit: Annotated[
        str | None, option("Run as a job on this Ray.", panel="Job", metavar="URL")
    ] = None,
    pip: Annotated[
        bool | None, option("Have the job install its dependencies.", panel="Job")
    ] = None,
    *,
    answer: dict[str, Any],
    speech: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Answer every row of a table, or every file of a folder. Run it again to go on.

    Exits 3 if some rows failed.
    """
    from greenroom.batch.run import Batch, run_batch
    from greenroom.batch.storage import Location
    from greenroom.pipeline.files import read_mapping
    from greenroom.pipeline.options import EngineOptions

    if pip and not submit:
        raise InputError("--pip is for a job, so it needs --submit")
    answer["json_schema"] = read_mapping(json_schema, InputError) if json_schema else None
    answer["adapter"] = chosen_adapter(engine, needs_one=False)
    language = speech.pop("language")
    answer |= speech | {"timestamps": timestamps}
    options = EngineOptions.resolve(**engine)
    if submit:
        if options.address:
            raise InputError("a job runs on the Ray that --submit names; leave out the address")
        given = {"prompt": prompt, "language": language, "subtitles": subtitles, **answer}
        raise typer.Exit(_submit(submit, model, [source, output], given, options, pip=bool(pip)))
    summary = run_batch(
        Batch(
            model=model,
            input=Location.of(source),
            output=Location.of(output),
            prompt=prompt,
            language=language,
            answer=answer,
            engine=options,
            subtitles=subtitles,
        )
    )
    _print_summary(summary)
    raise typer.Exit(SOME_ROWS_FAILED if summary.failed else 0)


def _print_summary(summary: "Summary") -> None:
    for failure in summary.failures:
        print_problem(failure)
    earlier = f" ({summary.earlier:,} of them earlier)" if summary.earlier else ""
    rows = "row" if summary.done == 1 else "rows"
    counts = f"{summary.done:,} {rows} done{earlier}, {summary.failed:,} failed"
    print(f"[{counts}, {summary.tokens_per_second:.1f} tokens/s]", file=sys.stderr)


def _submit(
    url: str,
    model: str,
    paths: list[str],
    given: dict[str, Any],
    options: "EngineOptions",
    *,
    pip: bool,
) -> int:
    """The same command, with its two small files, and with paths that hold in any folder."""
    from greenroom.batch.storage import Location, is_uri
    from greenroom.cluster.jobs import run_job

    def anywhere(source: str) -> str:
        return Location.of(source).path if os.path.isdir(source) else source  # noqa: PTH112

    adapters = {name: anywhere(source) for name, source in options.adapters.items()}
    draft = options.draft and anywhere(options.draft)
    options = options.model_copy(update={"adapters": adapters, "draft": draft})
    files = {"config.json": options.model_dump_json(exclude_defaults=True)}
    flags = ["--config=config.json"]
    if (schema := given.pop("json_schema")) is not None:
        files["schema.json"] = json.dumps(schema, default=str)
        flags.append("--json-schema=schema.json")
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        for each in value if isinstance(value, list) else [value]:
            each = json.dumps(each) if isinstance(each, dict) else each
            flags += [] if each is None else [flag if each is True else f"{flag}={each}"]
    paths = [path if is_uri(path) else Location.of(path).path for path in paths]
    return run_job(url, ["batch", *flags, "--", anywhere(model), *paths], files, pip=pip)
