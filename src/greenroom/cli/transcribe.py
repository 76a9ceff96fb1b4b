"""`greenroom transcribe`."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast, get_args

import typer

from greenroom.cli.display import printable
from greenroom.cli.flags import Model, option, with_groups
from greenroom.cli.groups import ENGINE, SPEECH
from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.speech import subtitles

if TYPE_CHECKING:
    from greenroom.pipeline.speech.options import SpeechOptions
    from greenroom.pipeline.speech.transcript import TranscriptPiece

Format = Literal["text", "json", "srt", "vtt"]


@with_groups(speech=SPEECH, engine=ENGINE)
def transcribe(
    model: Model,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Audio or video, of any length.")],
    form: Annotated[
        Format | None, option("Default: as `--output` ends, or text.", "--format")
    ] = None,
    output: Annotated[Path | None, option("Write to this new file.")] = None,
    timestamps: Annotated[bool | None, option("Time each segment.")] = None,
    prompt: Annotated[str | None, option("Names and terms, spelt as they should be.")] = None,
    temperature: Annotated[
        float | None, option("Of the first try at a window. Default: 0.")
    ] = None,
    *,
    speech: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Write down what is said in a recording."""
    from greenroom.opening import open_package
    from greenroom.pipe import Pipeline
    from greenroom.pipeline.options import EngineOptions
    from greenroom.pipeline.prompt.media.audio.source import Sound
    from greenroom.pipeline.speech.model import SpeechModel
    from greenroom.pipeline.speech.options import SpeechOptions

    form = form or _format_of(output)
    speech |= {"prompt": prompt, "temperature": temperature, "timestamps": timestamps}
    speech["subtitles"] = form in get_args(subtitles.Subtitles)
    asked, options = SpeechOptions.of(speech), EngineOptions.resolve(**engine)
    if timestamps is False and (asked.subtitles or asked.word_timestamps):
        needy = form if asked.subtitles else "--word-timestamps"
        raise InputError(f"{needy} needs timestamps, so leave out --no-timestamps")
    sound = Sound.of(file).on_track(asked.track)
    sound.check()  # a mistake should have to wait neither for a download nor for Ray
    with _writer(output) as write:
        spec = open_package(model, options)
        SpeechModel(spec).brief(asked)
        with Pipeline(spec, options) as pipe:
            pieces = pipe.stream_transcript(sound, **speech)
            for text in _render(_with_progress(pieces), form, asked):
                write(text)


def _format_of(output: Path | None) -> Format:
    suffix = output.suffix.lower().removeprefix(".") if output else ""
    return cast(Format, suffix) if suffix in get_args(Format) else "text"


def _render(
    pieces: Iterable["TranscriptPiece"], form: Format, asked: "SpeechOptions"
) -> Iterator[str]:
    segments = (each for piece in pieces for each in piece.segments if subtitles.line(each.text))
    if form == "json":
        yield from (json.dumps(asdict(piece.result)) + "\n" for piece in pieces if piece.result)
    elif form == "text":
        for segment in segments:
            yield from subtitles.text_lines(segment, is_timed=asked.timestamps)
    else:
        yield from subtitles.written(subtitles.cues_of(segments), form)


def _with_progress(pieces: Iterable["TranscriptPiece"]) -> Iterator["TranscriptPiece"]:
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} s, {remaining} left"
    # disable=None: only on a terminal
    with tqdm(desc="Transcribing", bar_format=layout, leave=False, disable=None) as bar:
        for piece in pieces:
            bar.clear()
            yield piece
            heard, total = piece.progress
            bar.n, bar.total = round(heard), total and round(max(heard, total))
            bar.refresh()
    if result := piece.result:
        heard_as = f"language {result.language}" if result.segments else "no speech"
        print(f"[{result.duration:.1f} s of audio, {heard_as}]", file=sys.stderr)


@contextmanager
def _writer(output: Path | None) -> Iterator[Callable[[str], None]]:
    """A file keeps what was written before a failure, unless that is nothing."""
    if output is None:
        yield lambda text: print(printable(text), end="", flush=True)
        return

    def write(text: str) -> None:
        try:
            with output.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"cannot write {output}: {one_line(error)}") from error

    try:
        output.touch(exist_ok=False)
    except OSError as error:
        raise InputError(f"cannot create {output}: {one_line(error)}") from error
    try:
        yield write
    except BaseException:
        if output.exists() and not output.stat().st_size:
            output.unlink()
        raise
