"""From a stream of tokens to a stream of text: whole characters, and nothing of a stop string."""

from collections.abc import Collection, Mapping, Sequence

from greenroom.pipeline.prompt.text.channels import ChannelReader
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer


class Detokenizer:
    """`hidden` tokens add nothing. Text that `continues` other text keeps its leading space,
    which some tokenizers drop at the start. With `channel_markers`, the text is that of the
    answer's channels.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        hidden: Collection[int] = (),
        includes_stop: bool = False,
        continues: bool = False,
        channel_markers: Mapping[int, str] | None = None,
    ) -> None:
        self.has_stopped = False
        self._compiled = tokenizer.compiled
        self._plain_word = tokenizer.plain_word
        self._hidden = hidden
        self._includes_stop = includes_stop
        self._stream = self._compiled.decode_stream(
            self._plain_word if continues else None, skip_special_tokens=False
        )
        self._markers = channel_markers or {}
        self._channels = ChannelReader() if channel_markers else None
        self._stop = stop
        self._undecoded: list[int] = []  # tokens that so far end inside a character
        self._held = ""  # text that may turn out to start a stop string

    def push(self, token: int) -> str:
        """The text that is now certain."""
        if self._channels and token in self._markers:
            return self._release(self._channels.mark(self._markers[token]))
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
        return self._release(self._channels.read(text) if self._channels else text)

    def finish(self) -> str:
        """All that was held back."""
        if self.has_stopped:
            return ""
        text = self._compiled.decode(self._undecoded, skip_special_tokens=False)
        if self._channels:
            text = self._channels.read(text) + self._channels.finish()
        return self._release(text) + self._held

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
