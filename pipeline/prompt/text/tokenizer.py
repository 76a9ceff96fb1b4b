"""Tokenising so that only the template can add control tokens.

Before a user's text goes into the template, `guard` breaks each special token in it with a
noncharacter. What still reads as a special token afterwards is the template's own.
"""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import tokenizers

from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.files import MAX_TOKENIZER_BYTES, read_text

_GUARD = "\ufdd0"
_ESCAPED_GUARD = r"\ufdd0"  # as it comes out of a template that prints a dict, or ASCII JSON

# Byte-level BPE spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


@lru_cache(maxsize=1)  # a request is checked before the driver starts, and this is most of that
def _compile(text: str) -> tokenizers.CompiledTokenizer:
    editable = tokenizers.Tokenizer.from_str(text)
    editable.padding = editable.truncation = None
    return editable.compile()


class Tokenizer:
    def __init__(self, path: Path) -> None:
        text = read_text(path, limit=MAX_TOKENIZER_BYTES)
        try:
            self.compiled = _compile(text)
        except Exception as error:  # the library raises bare Exceptions too
            raise ModelError(f"{path} is not a tokenizer: {one_line(error)}") from None
        added = self.compiled.added_tokens.items()
        self.added = {token.content: number for number, token in added}
        self._special = {token.content: number for number, token in added if token.special}
        self.special_ids = frozenset(self._special.values())
        self._spellings: dict[int, bytes] = {}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._prefixes = tuple({t[:n] for t in self._special for n in range(1, len(t))})

    def special_token(self, number: int | None) -> str | None:
        return next((token for token, own in self._special.items() if own == number), None)

    @cached_property
    def plain_word(self) -> list[int]:
        """Tokens to decode others after, so that those are not at the start of a text."""
        return self.encode("a")

    def spelling(self, token: int) -> bytes:
        """What it adds to a text, which may be part of a character."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def _spell(self, token: int) -> bytes:
        name = self.compiled.id_to_token(token)
        if name is None:  # a model's vocabulary may be padded
            return b""
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        before, after = (
            self.compiled.decode(self.plain_word + more, skip_special_tokens=False)
            for more in ([], [token])
        )
        if "\ufffd" in after and _BYTES.keys() >= set(name):
            return bytes(_BYTES[symbol] for symbol in name)
        return after[len(before) :].encode()

    def guard(self, value: Any) -> Any:
        """`value`, with every string in it made safe to put into a template."""
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        if not isinstance(value, str):
            return value
        if _GUARD in value:
            raise InputError("the text holds U+FDD0, which Unicode reserves for internal use")
        value = self._pattern.sub(lambda token: _GUARD.join(token[0]), value)
        value = value.replace(_ESCAPED_GUARD, _GUARD.join(_ESCAPED_GUARD))
        # The start of a special token could be completed by whatever the template puts next.
        body = value.rstrip()
        return body + _GUARD + value[len(body) :] if body.endswith(self._prefixes) else value

    def encode_guarded(self, text: str, *, with_bos: bool = False) -> list[int]:
        text = text.replace(_ESCAPED_GUARD, _GUARD)
        plain, parts = text.replace(_GUARD, ""), self._pattern.split(text)
        if parts[1::2] == self._pattern.findall(plain):
            return self.encode(plain, as_text=False, with_bos=with_bos)
        ids = self.encode(parts[0].replace(_GUARD, ""), with_bos=with_bos)
        for token, words in zip(parts[1::2], parts[2::2], strict=True):
            ids += [self._special[token], *self.encode(words.replace(_GUARD, ""))]
        return ids

    def encode(self, text: str, *, as_text: bool = True, with_bos: bool = False) -> list[int]:
        """With `as_text`, special tokens are spelt out like any other words."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error.reason}") from None
        encoding = self.compiled.encode(
            text, add_special_tokens=with_bos, encode_special_tokens=as_text
        )
        return list(map(int, encoding.ids))
