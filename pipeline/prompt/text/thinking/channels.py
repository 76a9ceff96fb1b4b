"""Harmony, in which an answer is a series of messages, each on a channel of its own.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

Its text is what is meant for the user, and the analysis is its thinking. A message to a function
comes out as a call between `<tool_call>` tags, like other models'.
"""

import re
from collections.abc import Collection, Mapping

from greenroom.pipeline.prompt.text.thinking.base import (
    ANY_TOKENS,
    Thinking,
    ThoughtReader,
    ThoughtStage,
    as_rule,
    names_token,
    tokens_but,
)

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END, CALL, RETURN = "<|message|>", "<|end|>", "<|call|>", "<|return|>"
FINAL = f"{CHANNEL}final{MESSAGE}"

_RECIPIENT = re.compile(r" to=(?:functions\.)?([\w.-]+)")
_ADDRESSED = " to="  # the one way for a header to begin without a marker


class Harmony(Thinking):
    closing = FINAL

    def __init__(self, added: Mapping[str, int]) -> None:
        names = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
        self._ids = {name: added[name] for name in names if name in added}

    @staticmethod
    def of(template: str, added: Mapping[str, int]) -> "Harmony | None":
        is_spoken = CHANNEL in template and added.keys() >= {START, CHANNEL, MESSAGE, END}
        return Harmony(added) if is_spoken else None

    def stage(self, prompt: str, begun: str) -> ThoughtStage:
        return ThoughtStage.OVER if begun or prompt.endswith(FINAL) else ThoughtStage.AHEAD

    def reader(self, stage: ThoughtStage) -> ThoughtReader:
        markers = {number: name for name, number in self._ids.items()}
        return _ChannelReader(markers, is_in_body=stage is ThoughtStage.OVER)

    def grammar(
        self, answer: str | None, stage: ThoughtStage, budget: int | None, ends: Collection[int]
    ) -> str | None:
        """One that names no channel is for the final one."""
        if stage is ThoughtStage.OVER:
            return answer
        start, channel, message, end = (
            f"<[{self._ids[n]}]>" for n in (START, CHANNEL, MESSAGE, END)
        )

        def aside(name: str, most: int | None) -> str:
            body = tokens_but({*self._ids.values(), *ends}, most)
            return f'({channel} "{name}" {message} {body} {end} {start} "assistant")'

        analysis = aside("analysis", budget) + ("*" if budget is None else "?")
        before = "" if budget == 0 else analysis
        if answer is None:
            return f'start: {before} ({channel} ("final" | "commentary") | " to") {ANY_TOKENS}'
        has_header = names_token(answer, CHANNEL, self._ids[CHANNEL])
        header = f"{aside('commentary', None)}*" if has_header else f'{channel} "final" {message}'
        return f"start: {before} {header} answer\n{as_rule('answer', answer)}"


class _ChannelReader(ThoughtReader):
    """An answer without any header is shown as it is."""

    def __init__(self, markers: Mapping[int, str], *, is_in_body: bool) -> None:
        super().__init__()
        self.markers = markers
        self._header = None if is_in_body else ""  # None within a message's body
        self._is_marked = False  # the header is surely one
        self._has_spoken = self._has_thought = False
        self._closing = ""

    def read(self, text: str) -> str:
        if self._header is not None:
            self._header += text
            if self._is_marked or _ADDRESSED.startswith(self._header[: len(_ADDRESSED)]):
                return ""
            text, self._header = self._header, None
        if self.is_thinking:
            self._thoughts += text
            self._has_thought |= bool(text)
            return ""
        self._has_spoken |= bool(text)
        return text

    def mark(self, marker: str) -> str:
        closing, self._closing, self._is_marked = self._closing, "", True
        if marker == MESSAGE:
            header, self._header = self._header or "", None
            return closing + self._open(header)
        self.is_thinking = False
        is_within = marker in (CHANNEL, CONSTRAIN)
        self._header = f"{self._header or ''} " if is_within else ""
        return closing

    def finish(self) -> str:
        return self._closing if self._is_marked else self._header or ""

    def _open(self, header: str) -> str:
        recipient = _RECIPIENT.search(header)
        self.is_thinking = not recipient and "analysis" in header.split()
        self._thoughts += "\n\n" * (self.is_thinking and self._has_thought)
        gap = "\n\n" if self._has_spoken and not self.is_thinking else ""
        if not recipient:
            return gap
        self._closing = "}</tool_call>"
        return f'{gap}<tool_call>{{"name": "{recipient[1]}", "arguments": '
