"""From a stream of tokens to a stream of text: whole characters, and nothing of a stop string."""

from collections.abc import Collection, Sequence

from greenroom.pipeline.prompt.text.tokenizer import Tokenizer


class Detokenizer:
    """`hidden` tokens add nothing. Text that `continues` other text keeps its leading space,
    which some tokenizers drop at the start.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        hidden: Collection[int] = (),
        includes_stop: bool = False,
        continues: bool = False,
    ) -> None:
        self.has_stopped = False
        self._compiled = tokenizer.compiled
        self._hidden = hidden
        self._includes_stop = includes_stop
        self._stream = self._compiled.decode_stream(
            tokenizer.plain_word if continues else None, skip_special_tokens=False
        )
        self._stop = stop
        self._undecoded: list[int] = []  # tokens that so far end inside a character
        self._held = ""  # text that may turn out to start a stop string

    def push(self, token: int) -> str:
        """The text that is now certain."""
        if token in self._hidden:
            return ""
        self._undecoded.append(token)
        text = self._stream.step(token)
        if not text:
            return ""
        self._undecoded.clear()
        return self._release(text)

    def finish(self) -> str:
        """All that was held back."""
        if self.has_stopped:
            return ""
        text = self._release(self._compiled.decode(self._undecoded, skip_special_tokens=False))
        return text + self._held

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        if matches := [(text.index(stop), len(stop)) for stop in self._stop if stop in text]:
            self.has_stopped, self._held = True, ""
            start, length = min(matches)
            return text[: start + length if self._includes_stop else start]
        earliest = len(text) - max(map(len, self._stop), default=0) + 1
        starts = range(max(0, earliest), len(text))
        cut = next(
            (i for i in starts if any(s.startswith(text[i:]) for s in self._stop)), len(text)
        )
        self._held = text[cut:]
        return text[:cut]
