"""Harmony, in which an answer is a series of messages, each on a channel of its own.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

Its text is what is meant for the user, without the analysis. A message to a function comes out
as a call between `<tool_call>` tags, like other models'.
"""

import re
from collections.abc import Mapping

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END, CALL, RETURN = "<|message|>", "<|end|>", "<|call|>", "<|return|>"
FINAL = f"{CHANNEL}final{MESSAGE}"

_RECIPIENT = re.compile(r" to=(?:functions\.)?([\w.-]+)")
_ADDRESSED = " to="  # the one way for a header to begin without a marker


def channel_markers(template: str, added: Mapping[str, int]) -> dict[int, str]:
    """By id. Empty unless the model speaks harmony."""
    if CHANNEL not in template or not added.keys() >= {START, CHANNEL, MESSAGE, END}:
        return {}
    names = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
    return {added[name]: name for name in names if name in added}


class ChannelReader:
    """Each method returns the text to show. An answer without any header is shown as it is."""

    def __init__(self) -> None:
        self._header: str | None = ""  # None within a message's body
        self._is_marked = False  # the header is surely one
        self._is_thought = False
        self._has_spoken = False
        self._closing = ""

    def read(self, text: str) -> str:
        if self._header is not None:
            self._header += text
            if self._is_marked or _ADDRESSED.startswith(self._header[: len(_ADDRESSED)]):
                return ""
            text, self._header = self._header, None
        if self._is_thought:
            return ""
        self._has_spoken |= bool(text)
        return text

    def mark(self, marker: str) -> str:
        closing, self._closing, self._is_marked = self._closing, "", True
        if marker == MESSAGE:
            header, self._header = self._header or "", None
            return closing + self._open(header)
        is_within = marker in (CHANNEL, CONSTRAIN)
        self._header = f"{self._header or ''} " if is_within else ""
        return closing

    def finish(self) -> str:
        return self._closing if self._is_marked else self._header or ""

    def _open(self, header: str) -> str:
        recipient = _RECIPIENT.search(header)
        self._is_thought = not recipient and "analysis" in header.split()
        gap = "\n\n" if self._has_spoken and not self._is_thought else ""
        if not recipient:
            return gap
        self._closing = "}</tool_call>"
        return f'{gap}<tool_call>{{"name": "{recipient[1]}", "arguments": '
