"""OUTPUT.progress/, from which a batch goes on after a kill.

job.json       the format's version, the model, the settings, and hashes of the outputs written
job.copy.json  the same, since no row can be kept without it
part-*.jsonl   a line for each answered row

Each of these records has a checksum, except in format 1.
Every file is replaced whole and never appended to, so that object stores serve as disks do.
"""

import hashlib
import json
import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import IO, Any

from filelock import FileLock, Timeout

from greenroom.batch.outcome import Outcome
from greenroom.batch.resume.ledger import Ledger
from greenroom.batch.resume.seal import parsed, sealed, unsealed
from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError

logger = logging.getLogger(__name__)

VERSION = 2
_UNSEALED_VERSION = 1
SAVE_SECONDS = 1.0  # some stores allow one write a second to a name
_PART_BYTES = 1 << 20
_MAX_FILE_BYTES = 2 << 30
_OF_ONE_RUN = ("started", "is_outage")  # the fields of an outcome that are not saved


@dataclass(frozen=True)
class Job:
    """What results must share to stand in one output. Each row's key adds its own content."""

    model: str
    settings: dict[str, Any]
    items: int
    steers_speech: bool = True  # see `Task`


class Progress:
    def __init__(self, output: Location) -> None:
        self.output = output
        self.folder = output.parent / f"{output.name}.progress"
        self._job_files = self.folder / "job.json", self.folder / "job.copy.json"
        self._state: dict[str, Any] = {}
        self._tag = "local" if output.is_local else secrets.token_hex(4)  # see _locked

    @property
    def has_begun(self) -> bool:
        return bool(self._state)

    @property
    def steers_speech(self) -> bool:
        """A job that does not say so answered its rows before prompts applied to recordings."""
        return not (self.has_begun and self._parts()) or bool(self._state.get("steers_speech"))

    def check_ownership(self) -> None:
        """Neither the output nor the folder may be anyone else's."""
        self._state = self._read_state()
        if self.output.exists() and (
            self.output.is_folder() or _digest(self.output) not in self._state.get("outputs", ())
        ):
            cause = "has changed since this batch wrote it" if self._state else "already exists"
            raise InputError(f"{self.output} {cause}; move it away, or choose another output")

    @contextmanager
    def resumed(self, job: Job, ledger: Ledger) -> Iterator[None]:
        """Settles the rows that earlier runs answered, and keeps other runs out."""
        self.folder.make_folder()
        with self._locked():
            self.check_ownership()
            if parts := self._parts():
                self._check_job(job)
            for part in parts:
                self._restore(part, ledger)
            self._save_state(**asdict(job))
            yield

    def publish(self, write: Callable[[IO[bytes]], None]) -> None:
        """The output appears whole. Its hash is saved first, so a kill cannot make it foreign."""
        partial = self.folder / f".output-{self._tag}.partial"
        with partial.writing() as file:
            write(file)
        self.check_ownership()  # hours may have passed
        self._save_state(outputs=sorted({*self._state.get("outputs", ()), _digest(partial)}))
        partial.move_to(self.output)

    def _read_state(self) -> dict[str, Any]:
        if not self.folder.exists():
            return {}
        if self.folder.is_folder() and all(
            info.base_name.startswith(".") for info in self.folder.children()
        ):
            return {}
        main, copy = (
            parsed(f.read(_MAX_FILE_BYTES)) if f.exists() else {} for f in self._job_files
        )
        if isinstance(version := main.get("greenroom_batch"), int) and version > VERSION:
            formats = f"has format {version}, and this greenroom reads up to format {VERSION}"
            raise InputError(f"{self.folder} {formats}")
        if state := unsealed(copy) or unsealed(main, needs_seal=version != _UNSEALED_VERSION):
            return state
        cause = "it holds no batch's job.json, or only a damaged one"
        raise InputError(f"{self.folder} is in the way: {cause}")

    def _save_state(self, **changes: Any) -> None:
        self._state |= {"greenroom_batch": VERSION} | changes
        for file in reversed(self._job_files):  # the copy is read first, so it is never the older
            file.write_atomically(json.dumps(sealed(self._state), indent=2).encode())

    def _check_job(self, job: Job) -> None:
        if self._state.get("model") != job.model:
            raise self._refusal("another model or precision")
        then, now = self._state.get("settings", {}), json.loads(json.dumps(job.settings))
        for name in sorted(then.keys() | now.keys()):
            if then.get(name) != now.get(name):
                was = json.dumps(then[name])[:80] if name in then else "not given"
                raise self._refusal(f"other settings ({name} was {was})")
        if (items := self._state.get("items")) != job.items:
            raise self._refusal(f"another input (it had {items} rows or files, not {job.items})")

    def _restore(self, part: Location, ledger: Ledger) -> None:
        """It leaves the part with a checksum on every line, and without those that are damaged."""
        needs_seal = self._state.get("greenroom_batch") != _UNSEALED_VERSION
        content, kept = part.read(_MAX_FILE_BYTES), []
        for line in content.splitlines():
            try:
                record = unsealed(parsed(line), needs_seal=needs_seal)
                key, place = str(record.pop("key")), record.pop("place")
                outcome = Outcome(**record)
            except (TypeError, KeyError):
                logger.warning("%s has a damaged line; its row is done again", part)
                continue
            if not ledger.settle(key, outcome) and not outcome.error:
                raise self._refusal(f"another input ({place}, or a file that it names, differs)")
            kept.append(_line(key, place, outcome))
        if (mended := b"".join(kept)) != content:
            part.write_atomically(mended)

    def _refusal(self, whose: str) -> InputError:
        ways = "undo the change, choose another output, or delete that folder and the output"
        return InputError(f"{self.folder} holds results of {whose}; {ways}")

    def _parts(self) -> list[Location]:
        names = sorted(info.base_name for info in self.folder.children())
        return [self.folder / name for name in names if name.startswith("part-")]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A store has no locks. Two runs there do the work twice, and still write each row once."""
        with ExitStack() as stack:
            try:
                if self.folder.is_local:
                    stack.enter_context(FileLock((self.folder / ".lock").path, timeout=0))
            except Timeout:
                raise InputError(f"another batch is writing {self.output} now") from None
            yield


class Journal:
    """Saves answers on a thread of its own, so that each is durable within about a second."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._run = secrets.token_hex(4)
        self._number, self._part = 0, b""
        self._unsaved: list[bytes] = []
        self._failure: Exception | None = None
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_saving, name="greenroom-journal")
        self._thread.start()

    def add(self, key: str, place: str, outcome: Outcome) -> None:
        """What the model never answered is not saved, so the next run tries it again."""
        if self._failure:
            raise self._failure
        if outcome.finish_reason:
            self._unsaved.append(_line(key, place, outcome))

    def close(self) -> None:
        self._is_closing.set()
        self._thread.join()
        if self._failure:
            raise self._failure

    def _keep_saving(self) -> None:
        try:
            while not self._is_closing.wait(SAVE_SECONDS):
                self._save()
            self._save()
        except Exception as error:
            self._failure = error

    def _save(self) -> None:
        if not (count := len(self._unsaved)):
            return
        if len(self._part) >= _PART_BYTES:
            self._number, self._part = self._number + 1, b""
        self._part += b"".join(self._unsaved[:count])
        del self._unsaved[:count]
        (self._folder / f"part-{self._run}-{self._number:05}.jsonl").write_atomically(self._part)


def _line(key: str, place: str, outcome: Outcome) -> bytes:
    saved = {k: v for k, v in vars(outcome).items() if v is not None and k not in _OF_ONE_RUN}
    return json.dumps(sealed({"key": key, "place": place} | saved)).encode() + b"\n"


def _digest(location: Location) -> str:
    digest = hashlib.sha256()
    with location.reading() as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
