"""Showing a stream in a terminal: the answer on standard output, all else on standard error."""

import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, TextIO

import typer

if TYPE_CHECKING:
    from greenroom.pipeline.results import Piece, Result

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(pieces: Iterable["Piece"], *, print_text: bool = True) -> list["Result"]:
    from tqdm import tqdm

    results: dict[int, Result] = {}
    bar, open_line = None, None
    with ExitStack() as encoding:
        try:
            for piece in pieces:
                if piece.progress:
                    done, total = piece.progress
                    if bar is None:  # disable=None: only on a terminal
                        bar = tqdm(
                            desc="Encoding", total=total, unit="tile", leave=False, disable=None
                        )
                        encoding.enter_context(bar)
                    bar.update(done - bar.n)
                    continue
                encoding.close()
                for text, file in ((piece.reasoning, sys.stderr), (piece.text, sys.stdout)):
                    if print_text and text:
                        if open_line not in (None, file):
                            print(file=open_line, flush=True)
                        _print_part(text, file)
                        open_line = file
                if piece.result:
                    results[piece.index] = piece.result
        finally:
            if open_line:
                print(file=open_line, flush=True)
    return [results[index] for index in sorted(results)]


def _print_part(text: str, file: TextIO) -> None:
    """A terminal shows both streams, so there a thought is dim."""
    shown, is_dim = printable(text, file), file is sys.stderr and file.isatty()
    print(typer.style(shown, dim=True) if is_dim else shown, end="", file=file, flush=True)


def printable(text: str, file: TextIO | None = None) -> str:
    """A model's text must not be able to drive the terminal, nor to break an old encoding."""
    file = file or sys.stdout
    if file.isatty():
        text = _CONTROL_CHARACTERS.sub("", text)
    encoding = file.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def print_problem(message: str) -> None:
    """On one line, whatever it quotes."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    print(f"greenroom: {line}", file=sys.stderr)


def print_summary(result: "Result") -> None:
    facts = [
        f"{result.backend} on {result.device}",
        f"{result.captured_steps} captured steps",
        *([f"{result.cached_tokens} cached tokens"] if result.cached_tokens else []),
        f"first token in {result.first_token_s:.2f} s",
        f"{result.decode_tok_s:.1f} tokens/s",
    ]
    print(f"[{', '.join(facts)}]", file=sys.stderr)
