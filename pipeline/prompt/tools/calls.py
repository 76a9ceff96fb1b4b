"""Parting an answer into its text and its tool calls, as it streams."""

from collections.abc import Iterator, Sequence

from greenroom.pipeline.prompt.text.unicode import without_start_of
from greenroom.pipeline.prompt.tools.dialects import Dialect
from greenroom.pipeline.prompt.tools.notations import Schemas, ToolCall

# Without their white space.
_BARE_STARTS = ('{"name":', '[{"name":', '{"type":"function"')


class CallReader:
    """A call is given out once it is whole, and what only looked like one is given out as text.

    The result does not depend on how the answer was cut into pieces.
    """

    def __init__(self, dialect: Dialect, schemas: Schemas, *, parallel: bool = True) -> None:
        self._dialect = dialect
        self._schemas = schemas
        self._parallel = parallel
        self._held = ""
        self._has_called = False
        self._has_spoken = False

    def read(self, piece: str, *, is_last: bool = False) -> list[str | ToolCall]:
        """The texts and the calls that are now certain, in the order in which they were written."""
        self._held += piece
        opening, parts = self._dialect.opening, list[str | ToolCall]()
        for part in self._marked(opening, is_last) if opening else self._bare(is_last):
            is_call = isinstance(part, ToolCall)
            if part and (self._parallel or not (is_call and self._has_called)):
                parts.append(part)
            self._has_called |= is_call
        return parts

    @property
    def has_passed_closing(self) -> bool:
        """Whether more than one unfinished call is held back."""
        closing = self._dialect.closing
        return closing is not None and closing in self._held

    def drafts(self) -> list[ToolCall]:
        """The calls that are under way, as far as they go. They may yet turn out to be text."""
        opening = self._dialect.opening
        text = self._held.partition(opening)[2] if opening else self._held
        calls = self._dialect.draft(text, self._schemas) if text else []
        return calls if self._parallel else calls[: not self._has_called]

    def _bare(self, is_last: bool) -> Sequence[str | ToolCall]:
        start = "".join(self._held.split())
        may_call = any(start[: len(known)] == known[: len(start)] for known in _BARE_STARTS)
        if may_call and not self._has_spoken:
            if not is_last:
                return []
            if calls := self._dialect.parse(self._held, self._schemas):
                return calls
        self._has_spoken = True
        return [self._release(len(self._held))]

    def _marked(self, opening: str, is_last: bool) -> Iterator[str | ToolCall]:
        """White space is held back too, as that before a call or after the last is not text."""
        while (start := self._held.find(opening)) >= 0:
            yield self._release(len(self._held[:start].rstrip()))
            inside = self._held.index(opening) + len(opening)
            if calls := self._calls_from(inside, is_last):
                yield from calls
            elif is_last:
                yield self._release(inside)
            else:
                return

        if not is_last:
            yield self._release(len(without_start_of(opening, self._held).rstrip()))
        elif not (self._has_called and self._held.isspace()):
            yield self._held

    def _calls_from(self, inside: int, is_last: bool) -> list[ToolCall] | None:
        """A closing may stand in one of a call's strings, and models may leave out the last."""
        held, closing, end = self._held, self._dialect.closing, inside - 1
        while closing and (end := held.find(closing, end + 1)) >= 0:
            if calls := self._dialect.parse(held[inside:end], self._schemas):
                self._release(end + len(closing))
                return calls
        if is_last and (calls := self._dialect.parse(held[inside:], self._schemas)):
            self._release(len(held))
            return calls
        return None

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        return text
