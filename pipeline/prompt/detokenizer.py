"""From a stream of tokens to a stream of text: whole characters, and nothing of a stop string."""

from collections.abc import Sequence

from greenroom.pipeline.prompt.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], *, keep_special: bool) -> None:
        self.has_stopped = False
        self._compiled = tokenizer.compiled
        self._skip_special = not keep_special
        self._stream = self._compiled.decode_stream(skip_special_tokens=self._skip_special)
        self._stop = stop
        self._undecoded: list[int] = []  # tokens that so far end inside a character
        self._held = ""  # text that may turn out to start a stop string

    def push(self, token: int) -> str:
        """The text that is now certain."""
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
        text = self._release(self._compiled.decode(self._undecoded, self._skip_special))
        return text + self._held

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        if matches := [text.index(stop) for stop in self._stop if stop in text]:
            self.has_stopped, self._held = True, ""
            return text[: min(matches)]
        earliest = len(text) - max(map(len, self._stop), default=0) + 1
        starts = range(max(0, earliest), len(text))
        cut = next(
            (i for i in starts if any(s.startswith(text[i:]) for s in self._stop)), len(text)
        )
        self._held = text[cut:]
        return text[:cut]
