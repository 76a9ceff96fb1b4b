"""The examples on a page of the manual, and a reader who follows them.

A block of `sh` or `python` is an example. Comments on the lines just above a block say more:

    <!-- not run: REASON -->  it needs what the tests lack, such as a GPU
    <!-- on Ray -->           it runs as written; to save Ray's start, the others run in process
    <!-- typed: LINE -->      a line of its standard input
    <!-- prints: REGEX -->    its output has this, in any letter case
    <!-- fails -->            it is a mistake, which a command answers with exit code 2
    <!-- file: NAME -->       the block, in any language, is saved under that name

A block of `text` that is the next after an example, under the same heading, shows part of its
output. There, `…` stands for anything, and spaces and line breaks are all alike.
"""

import io
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

from markdown_it import MarkdownIt

import greenroom
from support.clusters import free_port

_PATIENCE_SECONDS = 600
_NOTE = re.compile(r"<!-- (not run|on Ray|typed|prints|fails|file)(?:: (.+))? -->")
_SERVES = re.compile(r"^(\w+=\S+ )*greenroom serve ", re.MULTILINE)

# Flags that come later win, so an example's own are obeyed.
_PRELUDE = """\
set -euo pipefail
curl() { command curl --disable --noproxy '*' --fail --show-error --no-progress-meter "$@"; }
greenroom() {
    case $1 in
        serve) exec greenroom serve --port "$PORT" $WITHOUT_RAY "${@:2}" ;;
        run | chat | transcribe | batch | verify | bench)
            command greenroom "$1" $WITHOUT_RAY "${@:2}" ;;
        *) command greenroom "$@" ;;
    esac
}
"""


@dataclass
class Block:
    place: str
    language: str
    code: str
    notes: dict[str, list[str]]
    patterns: list[str] = field(default_factory=list)  # that its output must match

    @property
    def is_example(self):
        return self.language in ("sh", "python") and "file" not in self.notes

    @property
    def runs(self):
        return self.is_example and "not run" not in self.notes


def blocks_of(page):
    blocks, notes, example = [], {}, None
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type == "html_block" and (note := _NOTE.fullmatch(token.content.strip())):
            notes.setdefault(note[1], []).append(note[2])
        elif token.type == "fence":
            block = Block(f"{page.name}:{token.map[0] + 1}", token.info, token.content, notes)
            block.patterns += (f"(?i){pattern}" for pattern in notes.get("prints", ()))
            if example and block.language == "text" and not notes:
                example.patterns.append(_pattern_of(block.code))
            blocks.append(block)
            notes, example = {}, block if block.is_example else None
        else:
            assert not notes, f"{page.name}: {notes} is not just above a block"
            example = None if token.type == "heading_open" else example
    return blocks


def _pattern_of(shown):
    parts = (r"\s+".join(map(re.escape, part.split())) for part in shown.split("…"))
    return "(?s)" + ".*".join(parts)


class Reader(ExitStack):
    """Works in the current folder. Each `sh` block has a new shell; Python's names last.

    A block that ends in `greenroom serve` goes on until the next such block, on a port that is
    free. That port takes the place of 8000 in the examples after it.
    """

    def __init__(self):
        super().__init__()
        self._names = {"__name__": "__main__"}
        self._server = self.enter_context(ExitStack())
        self._port = None
        self.callback(self._close_pipelines)

    def follow(self, block):
        for name in block.notes.get("file", ()):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(block.code, encoding="utf-8")
        if not block.runs:
            return
        if block.language == "python":
            output = self._execute(block)
        else:
            output = self._serve(block) if _SERVES.search(block.code) else self._run(block)
        print(f"--- {block.place}\n{output}")
        for pattern in block.patterns:
            assert re.search(pattern, output), f"{block.place} does not print {pattern}"

    def _execute(self, block):
        load = partial(greenroom.load, in_process="on Ray" not in block.notes)
        output = io.StringIO()
        with patch("greenroom.load", load), redirect_stdout(output), redirect_stderr(output):
            exec(compile(self._code_of(block), block.place, "exec"), self._names)
        return output.getvalue()

    def _close_pipelines(self):
        for value in self._names.values():
            if isinstance(value, greenroom.Pipeline):
                value.close()

    def _run(self, block):
        typed = "".join(f"{line}\n" for line in block.notes.get("typed", ()))
        with ExitStack() as stack:
            shell = self._start(block, stack, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            output, _ = shell.communicate(typed, _PATIENCE_SECONDS)
        expected = 2 if "fails" in block.notes else 0
        assert shell.returncode == expected, f"{block.place} exits {shell.returncode}: {output}"
        return output

    def _serve(self, block):
        self._server.close()
        self._port, log = free_port(), Path(".server.log")
        with log.open("w") as file:
            shell = self._start(block, self._server, stdin=subprocess.DEVNULL, stdout=file)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not re.search(r"^Serving .* at http.*\n", output := log.read_text(), re.MULTILINE):
            is_starting = shell.poll() is None and time.monotonic() < deadline
            assert is_starting, f"{block.place} does not serve: {log.read_text()}"
            time.sleep(0.1)
        return output.replace(f":{self._port}", ":8000")

    def _start(self, block, stack, **streams):
        environment = {k: v for k, v in os.environ.items() if k != "GREENROOM_API_KEY"} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PORT": str(self._port),
            "WITHOUT_RAY": "" if "on Ray" in block.notes else "--in-process",
        }
        shell = subprocess.Popen(
            ["bash", "-c", _PRELUDE + self._code_of(block)],
            env=environment,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            process_group=0,
            **streams,
        )
        stack.callback(_end, shell)
        return shell

    def _code_of(self, block):
        assert self._port or ":8000" not in block.code, f"{block.place} has no server to call"
        return re.sub(r"(?:(?<=:)|(?<=--port ))8000\b", str(self._port), block.code)


def _end(shell):
    """A server is given time to stop its Ray; then whatever the block has left is killed."""
    try:
        shell.terminate()
        shell.wait(_PATIENCE_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
