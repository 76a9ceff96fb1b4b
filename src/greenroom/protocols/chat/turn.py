"""One answer as a series of blocks, and the events that every protocol writes its stream from."""

import json
import string
from dataclasses import dataclass
from typing import Literal, NamedTuple

from greenroom.pipeline.prompt.tools.calls import CallReader
from greenroom.pipeline.prompt.tools.notations import ToolCall
from greenroom.pipeline.results import Piece, Result, Tally
from greenroom.protocols.chat.tools import ToolUse

Kind = Literal["reasoning", "text", "call"]

_SCALAR_CHARACTERS = string.ascii_letters + string.digits + "+-."


@dataclass(eq=False)
class Block:
    kind: Kind
    number: int
    text: str = ""  # of a call, its arguments as JSON
    name: str = ""
    call_id: str = ""
    is_whole: bool = True  # a stream may have begun a call that the model never finishes


class Event(NamedTuple):
    """One block is open at a time."""

    kind: Literal["open", "grow", "close"]
    block: Block
    text: str = ""  # that it has grown by


class Turn:
    """With `shows_drafts`, a call's block opens once its name is known, not once it is whole."""

    def __init__(self, tools: ToolUse, *, shows_drafts: bool) -> None:
        self.blocks: list[Block] = []
        self.tally = Tally()
        self.result: Result | None = None
        self._tools = tools
        self._reader = tools.reader()
        self._shows_drafts = shows_drafts
        self._drafted: list[Block] = []  # the calls that the reader has yet to give out
        self._events: list[Event] = []

    @property
    def ending(self) -> Literal["stop", "length", "tool_calls"] | None:
        reason = self.result.finish_reason if self.result else None
        has_called = any(block.kind == "call" and block.is_whole for block in self.blocks)
        return "tool_calls" if has_called and reason == "stop" else reason

    def text_of(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def take(self, piece: Piece) -> list[Event]:
        self.tally, self.result, self._events = piece.tally, piece.result, []
        self._write("reasoning", piece.reasoning)
        if self._reader:
            self._read(self._reader, piece)
        else:
            self._write("text", piece.text)
        if piece.result:
            self._close()
        return self._events

    def _read(self, reader: CallReader, piece: Piece) -> None:
        self._write_parts(reader.read(piece.text))
        if self._shows_drafts and piece.text and self.ending in (None, "length"):
            self._write_drafts(reader.drafts())
        if piece.result:
            # The text of a call that was cut off has gone out already, as a call.
            is_cut = self._drafted and self.ending == "length" and not reader.has_passed_closing
            rest = reader.read("", is_last=True)
            self._write_parts([part for part in rest if not (is_cut and isinstance(part, str))])

    def _write_parts(self, parts: list[str | ToolCall]) -> None:
        for part in parts:
            if isinstance(part, str):
                self._drafted.clear()  # they have turned out to be this text
                self._write("text", part)
            else:
                self._write_call(part)

    def _write(self, kind: Kind, text: str) -> None:
        if text:
            goes_on = self.blocks and self.blocks[-1].kind == kind
            self._grow(self.blocks[-1] if goes_on else self._open(kind), text)

    def _write_call(self, call: ToolCall) -> None:
        arguments, block = _spelt(call), self._drafted.pop(0) if self._drafted else None
        if block is None or not self._can_become(block, call.name, arguments):
            block = self._open("call", call.name)
        self._grow(block, arguments[len(block.text) :])
        block.is_whole = True

    def _write_drafts(self, drafts: list[ToolCall]) -> None:
        """All but the last are whole."""
        for number, draft in enumerate(drafts):
            is_whole = number < len(drafts) - 1
            arguments = _spelt(draft) if is_whole else _settled(_spelt(draft))
            if number == len(self._drafted):
                self._drafted.append(self._open("call", draft.name))
            if not self._can_become(block := self._drafted[number], draft.name, arguments):
                return
            self._grow(block, arguments[len(block.text) :])
            block.is_whole = is_whole

    def _can_become(self, block: Block, name: str, arguments: str) -> bool:
        """What has gone out cannot be taken back, as when the model writes a key twice."""
        is_open = block is self.blocks[-1]
        fits = arguments.startswith(block.text) if is_open else arguments == block.text
        return fits and block.name == name

    def _open(self, kind: Kind, name: str = "") -> Block:
        self._close()
        call_id = self._tools.new_id() if name else ""
        self.blocks.append(block := Block(kind, len(self.blocks), name=name, call_id=call_id))
        self._events.append(Event("open", block))
        return block

    def _grow(self, block: Block, text: str) -> None:
        if text:
            block.text += text
            self._events.append(Event("grow", block, text))

    def _close(self) -> None:
        self._events += [Event("close", block) for block in self.blocks[-1:]]


def _spelt(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def _settled(arguments: str) -> str:
    """The start that stays, however the last value goes on: a string grows, but 1 may be 1e3."""
    start = arguments.rstrip("]}")
    return start[:-1] if start.endswith('"') else start.rstrip(_SCALAR_CHARACTERS)
