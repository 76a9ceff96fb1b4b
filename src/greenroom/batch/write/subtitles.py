"""OUTPUT.subtitles/: a file for each recording, in folders like the input's."""

import logging
import posixpath
from collections import Counter

from greenroom.batch.read.folder import KINDS
from greenroom.batch.read.inputs import Source
from greenroom.batch.resume.ledger import Ledger
from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.speech.subtitles import Subtitles, written
from greenroom.pipeline.speech.transcript import Cue

logger = logging.getLogger(__name__)


class SubtitleFolder:
    def __init__(self, output: Location, form: Subtitles) -> None:
        self._folder = output.parent / f"{output.name}.subtitles"
        self._form = form

    def check(self, source: Source, *, is_resumed: bool) -> None:
        if source.kind != "files":
            raise InputError("--subtitles names its files after the recordings, so give a folder")
        if self._folder.exists() and not (is_resumed and self._folder.is_folder()):
            raise InputError(
                f"{self._folder} already exists; move it away, or choose another output"
            )

    def write(self, ledger: Ledger) -> None:
        """A file that is there stays as it is, since somebody may have corrected it."""
        names = (entry.columns["file"] for entry in ledger.entries())
        stems = Counter(_stem(name).casefold() for name in names if _is_recording(name))
        for _, columns, outcome in ledger.entries():
            if outcome.segments is None:
                continue
            # Players look for talk.srt beside talk.mp4, but talk.mp3 may want that name too.
            stem = _stem(name := columns["file"])
            file = self._folder / f"{stem if stems[stem.casefold()] == 1 else name}.{self._form}"
            cues = (Cue(**cue) for segment in outcome.segments for cue in segment["cues"])
            content = "".join(written(sorted(cues, key=lambda cue: cue.start), self._form)).encode()
            if not file.exists():
                file.parent.make_folder()
                file.write_atomically(content)
            elif file.info().size != len(content) or file.read(len(content)) != content:
                logger.warning("%s has changed since it was written, and is left as it is", file)


def _is_recording(name: str) -> bool:
    return KINDS[posixpath.splitext(name)[1].lower()] in ("audio", "video")


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]
