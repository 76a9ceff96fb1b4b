"""From a stream of tokens to a stream of text: whole characters, and nothing of a stop string."""

from collections.abc import Collection, Sequence

from greenroom.pipeline.prompt.text.thinking.base import ThoughtReader
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.text.unicode import without_start_of


class Detokenizer:
    """`hidden` tokens add nothing. Text that `continues` other text keeps its leading space,
    which some tokenizers drop at the start. With a `reader`, the text is without the thoughts,
    in which no stop string counts. Nor does one among the first `min_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        hidden: Collection[int] = (),
        includes_stop: bool = False,
        continues: bool = False,
        reader: ThoughtReader | None = None,
        min_tokens: int = 0,
    ) -> None:
        self.stopped_by: str | None = None
        self.thought_tokens = 0  # with their markers
        self._compiled = tokenizer.compiled
        self._plain_word = tokenizer.plain_word
        self._hidden = hidden
        self._includes_stop = includes_stop
        self._stream = self._compiled.decode_stream(
            self._plain_word if continues else None, skip_special_tokens=False
        )
        self._reader = reader
        self._unstoppable = min_tokens
        self._stop = stop
        self._undecoded: list[int] = []  # tokens that so far end inside a character
        self._held = ""  # text that may turn out to start a stop string

    @property
    def has_stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token: int) -> str:
        """The text that is now certain."""
        self._unstoppable -= 1
        if (reader := self._reader) is None:
            return self._release(self._decode(token))
        was_thinking, marker = reader.is_thinking, reader.markers.get(token)
        text = self._release(reader.mark(marker) if marker else reader.read(self._decode(token)))
        self.thought_tokens += was_thinking or reader.is_thinking
        if marker in self._stop and self._unstoppable < 0:
            self.stopped_by = marker
        return text

    def take_thoughts(self) -> str:
        """Those that have become certain since the last call."""
        return self._reader.take_thoughts() if self._reader else ""

    def finish(self) -> str:
        """All that was held back."""
        if self.has_stopped:
            return ""
        text = self._compiled.decode(self._undecoded, skip_special_tokens=False)
        if self._reader:
            text = self._reader.read(text) + self._reader.finish()
        return self._release(text) + self._held

    def _decode(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._undecoded.append(token)
        try:
            text = self._stream.step(token)
        except ValueError:  # with byte fallback, a stray byte spoils the characters before it
            self._stream = self._compiled.decode_stream(self._plain_word, skip_special_tokens=False)
            text = self._stream.step(self._undecoded)
        if not text:
            return ""
        self._undecoded.clear()
        return text

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        stops = self._stop if self._unstoppable < 0 else ()
        if matches := [(text.index(stop), len(stop)) for stop in stops if stop in text]:
            start, length = min(matches)
            self.stopped_by, self._held = text[start : start + length], ""
            return text[: start + length if self._includes_stop else start]
        cut = min((len(without_start_of(stop, text)) for stop in self._stop), default=len(text))
        self._held = text[cut:]
        return text[:cut]
