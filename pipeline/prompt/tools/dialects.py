"""The ways in which models write tool calls. A model's chat template tells which is its own."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import takewhile

from greenroom.pipeline.prompt.text.thinking.channels import CHANNEL
from greenroom.pipeline.prompt.tools import notations
from greenroom.pipeline.prompt.tools.notations import Schemas, ToolCall

# Gives the calls in the text between an opening and its closing, or raises ValueError.
Notation = Callable[[str, Schemas, bool], Iterator[ToolCall]]


def _json_objects(calls: list[ToolCall]) -> list[str]:
    return [f"\n{json.dumps(asdict(call), ensure_ascii=False)}\n" for call in calls]


def _json_list(calls: list[ToolCall]) -> list[str]:
    return [json.dumps(list(map(asdict, calls)), ensure_ascii=False)]


def _python_list(calls: list[ToolCall]) -> list[str]:
    def argument(name: str, value: object) -> str:
        return (
            f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
        )

    each = (
        f"{c.name}({', '.join(map(argument, c.arguments, c.arguments.values()))})" for c in calls
    )
    return [f"[{', '.join(each)}]"]


@dataclass(frozen=True)
class Dialect:
    opening: str | None  # None: the calls are the whole answer
    closing: str | None = None  # None: they run to the answer's end
    notation: Notation | None = None  # beside JSON, which is read in every dialect
    inner_markers: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    id_length: int | None = None  # if its template insists on one
    spell: Callable[[list[ToolCall]], list[str]] = _json_list  # what follows each opening
    has_channels: bool = False  # the markers are what `Harmony.reader` makes of the model's own

    @property
    def markers(self) -> list[str]:
        return [*filter(None, (self.opening, self.closing)), *self.inner_markers]

    def parse(self, text: str, schemas: Schemas) -> list[ToolCall] | None:
        """None unless all of it is calls, of functions that there are."""
        for notation in filter(None, (notations.json_calls, self.notation)):
            with suppress(ValueError, RecursionError):
                calls = list(notation(text.strip(), schemas, False))
                if calls and all(call.name in schemas for call in calls):
                    return calls
        return None

    def draft(self, text: str, schemas: Schemas) -> list[ToolCall]:
        """The calls that a text under way has begun. The last one's arguments may go on."""
        calls: list[ToolCall] = []
        for notation in filter(None, (notations.json_calls, self.notation)):
            with suppress(ValueError, RecursionError):
                for call in () if calls else notation(text.strip(), schemas, True):
                    calls.append(call)  # those before a failure count
        return list(takewhile(lambda call: call.name in schemas, calls))

    def write(self, calls: list[ToolCall]) -> str:
        """For a template that leaves this to its caller."""
        opening, closing = self.opening or "", self.closing or ""
        return "\n".join(opening + text + closing for text in self.spell(calls))


BARE = Dialect(None, arguments_key="parameters")
TAGGED = Dialect("<tool_call>", "</tool_call>", notations.xml_calls, spell=_json_objects)
_MARKED = [
    Dialect("<|tool_call>", "<tool_call|>", notations.gemma_calls, (notations.GEMMA_QUOTE,)),
    TAGGED,
    Dialect("[TOOL_CALLS]", None, notations.mistral_calls, ("[ARGS]", "[CALL_ID]"), id_length=9),
    Dialect("<|tool_call|>", "<|/tool_call|>"),
    Dialect("<|tool_call_start|>", "<|tool_call_end|>", notations.python_calls, spell=_python_list),
]
_HARMONY = Dialect(TAGGED.opening, TAGGED.closing, has_channels=True)


def dialect_of(template: str, added_tokens: Collection[str] = ()) -> Dialect:
    """Some templates offer tools and never write a call. The tokenizer then has the opening."""
    if CHANNEL in template:
        return _HARMONY
    places = (template, added_tokens)
    return next((d for place in places for d in _MARKED if str(d.opening) in place), BARE)
