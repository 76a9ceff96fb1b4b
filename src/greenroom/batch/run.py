"""A batch from its input to its output: read, resume, answer, write."""

import hashlib
import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import IO, Any

from tqdm import tqdm

from greenroom.actors.identity import fingerprint
from greenroom.batch import bodies
from greenroom.batch.engines.in_process import answer_in_process
from greenroom.batch.outcome import Outcome
from greenroom.batch.read.inputs import Format, open_source, wanted_columns
from greenroom.batch.resume.ledger import Ledger, open_ledger
from greenroom.batch.resume.progress import Job, Journal, Progress
from greenroom.batch.rows import ADAPTER, is_asked
from greenroom.batch.storage import Location
from greenroom.batch.task import Task, transcribes
from greenroom.batch.write.outputs import TableWriter, format_of, write_responses
from greenroom.batch.write.report import Meter, Summary
from greenroom.batch.write.subtitles import SubtitleFolder
from greenroom.opening import open_package
from greenroom.pipeline.errors import InputError, UnavailableError
from greenroom.pipeline.files import home, is_file
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.fingerprint import short_hash
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.speech.subtitles import Subtitles

logger = logging.getLogger(__name__)

_SHOWN_FAILURES = 5
_MAX_OUTAGES = 256  # rows in a row that found no model
# Beside the weights, these decide what a prompt becomes.
_PROMPT_FILES = (
    *("chat_template.jinja", "chat_template.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json"),
)


@dataclass(frozen=True, kw_only=True)
class Batch:
    model: str
    input: Location
    output: Location
    prompt: str | None
    language: str | None
    answer: dict[str, Any]
    engine: EngineOptions
    subtitles: Subtitles | None = None


def run_batch(batch: Batch) -> Summary:
    """Every mistake that can be known beforehand is raised before an actor starts."""
    progress = Progress(batch.output)
    progress.check_ownership()
    if not batch.input.exists():
        raise InputError(f"cannot read {batch.input}: there is no such file or folder")
    spec = open_package(batch.model, batch.engine)
    needs_prompts = not batch.prompt and not transcribes(spec)
    sees_video = PromptBuilder(spec).takes_video()
    only_hears = not sees_video and any(each.modality == "audio" for each in spec.order)
    source = open_source(
        batch.input, batch.output, needs_prompts=needs_prompts, plays_sound=only_hears
    )
    if source.kind == "files" and needs_prompts:
        raise InputError(f"say what to ask about the files of {batch.input} with --prompt")
    form = format_of(batch.output, source)
    options = {name: value for name, value in batch.answer.items() if value is not None}
    subtitles = SubtitleFolder(batch.output, batch.subtitles) if batch.subtitles else None
    task = Task(
        model=batch.model,
        base=source.base,
        prompt=batch.prompt,
        language=batch.language,
        options=options | ({"subtitles": True} if subtitles else {}),
        is_typed=form == "parquet",
        steers_speech=progress.steers_speech,
    ).checked(spec)
    if source.kind == "openai":
        bodies.check_task(task)
    if subtitles:
        subtitles.check(source, is_resumed=progress.has_begun)

    with open_ledger(source, sees_video=sees_video) as ledger:
        _read(ledger, needs_prompts)
        task = _leaving_adapters_to_rows(task, ledger, spec)
        with progress.resumed(_job(spec, batch.engine, task, ledger), ledger):
            earlier, _ = ledger.count()
            speed = _answer(ledger, progress, _outcomes(ledger, spec, batch, task))
            if subtitles:
                subtitles.write(ledger)
            progress.publish(lambda file: _write(file, form, ledger, task))
        return Summary(*ledger.count(), earlier, speed, ledger.failures(_SHOWN_FAILURES))


def _read(ledger: Ledger, needs_prompts: bool) -> None:
    with tqdm(desc="Reading", unit="row", delay=1, leave=False, disable=None) as bar:
        for count in ledger.read_source():
            bar.update(count)
    source, wanted = ledger.source, wanted_columns(needs_prompts)
    if not ledger.rows:
        what = "pictures, recordings or PDFs, and no videos" if source.kind == "files" else "rows"
        raise InputError(f"{source.location} has no {what}")
    has_wanted = any(is_asked(name, wanted) for name in ledger.columns)
    if source.kind not in ("files", "openai") and not has_wanted:
        [cause] = ledger.failures(1) or [f"it has no column named {' or '.join(wanted)}"]
        raise InputError(f"{source.location}: {cause}")


def _leaving_adapters_to_rows(task: Task, ledger: Ledger, spec: PipelineSpec) -> Task:
    """Where a column names them, a blank cell asks the base."""
    if any(is_asked(name, [ADAPTER]) for name in ledger.columns):
        return replace(task, options={k: v for k, v in task.options.items() if k != ADAPTER})
    if spec.adapter_names and ADAPTER not in task.options and ledger.source.kind != "openai":
        logger.warning(
            "no adapter is used: name one with `--adapter NAME`, or in a column `adapter`"
        )
    return task


def _job(spec: PipelineSpec, options: EngineOptions, task: Task, ledger: Ledger) -> Job:
    files = [spec.tokenizer, *(spec.folder / name for name in _PROMPT_FILES)]
    files += [spec.folder / "video_preprocessor_config.json"] * ledger.has_videos
    texts = [hashlib.sha256(f.read_bytes()).hexdigest() for f in files if f and is_file(f)]
    model = short_hash(fingerprint(spec, options), texts, sorted(spec.stated_generation.items()))
    shared = {"prompt": task.prompt, "language": task.language, "max_context": options.max_context}
    settings = {name: value for name, value in (shared | task.options).items() if value is not None}
    return Job(model, settings, ledger.items, task.steers_speech)


def _outcomes(
    ledger: Ledger, spec: PipelineSpec, batch: Batch, task: Task
) -> Generator[tuple[str, Outcome]]:
    if sum(ledger.count()) == ledger.rows:
        return
    if batch.engine.in_process:
        yield from answer_in_process(ledger, spec, batch.engine, task)
        return
    from greenroom.batch.engines.on_ray import answer_on_ray

    # Named by the output, so that the next run replaces the one that a kill left.
    spool = home() / "batches" / f"{short_hash(str(batch.output))}.arrow"
    yield from answer_on_ray(ledger, spec, batch.engine, task, spool)


def _answer(ledger: Ledger, progress: Progress, outcomes: Generator[tuple[str, Outcome]]) -> float:
    """Gives the tokens per second."""
    (done, failed), outages = ledger.count(), 0
    with (
        closing(outcomes),
        closing(Journal(progress.folder)) as journal,
        closing(Meter(ledger.rows, done + failed, failed)) as meter,
    ):
        for key, outcome in outcomes:
            journal.add(key, ledger.settle(key, outcome) or "", outcome)
            meter.add(outcome)
            outages = outages + 1 if outcome.is_outage else 0
            if outages >= _MAX_OUTAGES:
                raise UnavailableError(f"{outcome.error}; the same command goes on from here")
    if missing := ledger.rows - sum(ledger.count()):
        cause = f"{missing:,} rows were damaged on their way to the model"
        raise UnavailableError(f"{cause}; the same command goes on from here")
    return meter.tokens_per_second


def _write(file: IO[bytes], form: Format, ledger: Ledger, task: Task) -> None:
    if ledger.source.kind == "openai":
        write_responses(file, ledger.entries())
    else:
        writer = TableWriter(ledger.source, ledger.columns, task.columns)
        writer.write(file, form, ledger.entries())
