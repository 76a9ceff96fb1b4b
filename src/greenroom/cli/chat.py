"""`greenroom chat`. The whole conversation is sent each turn; the caches make the old part free."""

import io
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from greenroom.cli.display import print_problem, print_summary, show
from greenroom.cli.flags import Model, with_groups
from greenroom.cli.groups import ANSWER, ENGINE, MEDIA, chosen_adapter
from greenroom.cli.inputs import read_media, read_pictures, read_video
from greenroom.pipeline.errors import InputError

if TYPE_CHECKING:
    from greenroom.pipe import Pipeline

HELP = """\
/image FILE  add a picture or a PDF to your next message; FILE 1-3,7 chooses pages
/video FILE  add a video
/undo        take back the files not yet sent, or else the last turn
/reset       start again
/exit        leave (or Ctrl-D); Ctrl-C stops an answer"""
_WITH_PAGES = re.compile(r"(.*?\S)(?:\s+(?:--pages[ =])?(\d[\d\s,\u2013-]*))?")


@with_groups(media=MEDIA, answer=ANSWER, engine=ENGINE)
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    *,
    media: dict[str, Any],
    answer: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Hold a conversation, with pictures, documents and videos.

    It knows `/image FILE [PAGES]`, `/video FILE`, `/undo`, `/reset` and `/exit`. When the context
    is full, the oldest turns are dropped.
    """
    from greenroom.opening import open_package
    from greenroom.pipe import Pipeline
    from greenroom.pipeline.options import EngineOptions
    from greenroom.preflight import check_request

    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)

    answer["adapter"] = chosen_adapter(engine)
    options = EngineOptions.resolve(**engine)
    spec = open_package(model, options)
    check = partial(check_request, spec, options, "Hello")
    attached = read_media(**media)
    check(answer | attached)
    with Pipeline(spec, options) as pipe:
        conversation = Conversation(pipe, system, answer, check)
        conversation.add("image", attached["images"])
        conversation.add("video", attached["videos"])
        had_mistakes = _converse(conversation)
    raise typer.Exit(2 if had_mistakes and not sys.stdin.isatty() else 0)


def _converse(conversation: "Conversation") -> bool:
    """Until the input ends. Tells whether any line was refused."""
    had_mistakes = False
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_interactive := sys.stdin.isatty():
        print(HELP, file=sys.stderr)
    while True:
        try:
            line = input("> " if is_interactive else "").strip()
            if line in ("/exit", "/quit"):
                return had_mistakes
            conversation.handle(line)
        except EOFError:
            return had_mistakes
        except InputError as error:
            print_problem(str(error))
            had_mistakes = True
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            print("\n[stopped; Ctrl-D leaves]", file=sys.stderr)


def _file_and_pages(text: str) -> tuple[Path, str | None]:
    pages = None
    with suppress(ValueError, OSError, RuntimeError):
        if not Path(text).expanduser().exists() and (match := _WITH_PAGES.fullmatch(text)):
            text, pages = match.groups()
        if not Path(text).expanduser().exists():  # a dropped file arrives quoted or escaped
            [text] = shlex.split(text)
    return Path(text), pages


class Conversation:
    """`check` raises what would be wrong with a request that had those options."""

    def __init__(
        self,
        pipe: "Pipeline",
        system: str | None,
        options: dict[str, Any],
        check: Callable[[dict[str, Any]], None],
    ) -> None:
        self._pipe = pipe
        self._options = options
        self._check = check
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []
        self._attached: list[dict[str, Any]] = []

    def handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command in ("/image", "/video"):
            self._attach(command[1:], argument.strip())
        elif line == "/undo":
            self._turns = self._turns if self._attached else self._turns[:-2]
            self._attached = []
        elif line == "/reset":
            self._turns, self._attached = [], []
        elif command.startswith("/") and command[1:].isalpha():
            print(HELP, file=sys.stderr)
        elif line:
            self._ask(line)

    def add(self, modality: str, contents: Sequence[object]) -> None:
        self._attached += ({"type": modality, modality: content} for content in contents)

    def _attach(self, modality: str, name: str) -> None:
        if not name:
            raise InputError(f"/{modality} needs a file")
        path, pages = _file_and_pages(name)
        if modality == "video" and pages:
            raise InputError("a video has no pages")
        contents = read_pictures([path], pages) if modality == "image" else [read_video(path)]
        self._check(self._options | {f"{modality}s": contents})
        self.add(modality, contents)

    def _ask(self, text: str) -> None:
        question = {"role": "user", "content": [*self._attached, {"type": "text", "text": text}]}
        kept = self._turns_that_fit(question)
        messages = [*self._opening, *kept, question]
        with closing(self._pipe.stream(messages, **self._options)) as pieces:
            [result] = show(pieces)
        if count := (len(self._turns) - len(kept)) // 2:
            oldest = "turn was" if count == 1 else f"{count} turns were"
            print(f"[the context is full, so the oldest {oldest} dropped]", file=sys.stderr)
        print_summary(result)
        self._attached = []
        # The template puts back the space that the model's answer starts with.
        self._turns = [*kept, question, {"role": "assistant", "content": result.text.strip()}]

    def _turns_that_fit(self, question: dict[str, Any]) -> list[dict[str, Any]]:
        """The latest, of which each is a question and its answer."""
        from greenroom.preflight import leaves_room

        for start in range(0, len(self._turns), 2):
            kept = self._turns[start:]
            if leaves_room(self._pipe, [*self._opening, *kept, question], self._options):
                return kept
        return []
