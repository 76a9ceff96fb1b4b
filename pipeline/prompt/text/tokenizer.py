"""Tokenising so that only the template can add control tokens.

Before a user's text goes into the template, `guard` breaks each special token in it with a
noncharacter. What still reads as a special token afterwards is the template's own.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.room import Room
from greenroom.pipeline.prompt.text.unicode import well_formed
from greenroom.pipeline.prompt.text.vocabulary import compile_tokenizer

_GUARD = "\ufdd0"
_ESCAPED_GUARD = r"\ufdd0"  # as it comes out of a template that prints a dict, or ASCII JSON

# The library needs some 40 bytes for each byte of a text, and a compiled tokenizer keeps them.
_SLICE_BYTES = 1 << 16
_MAX_SHARED_BYTES = 2 << 20  # a longer text gets a compiled tokenizer of its own
_TOKENS_A_CUT = 32  # the most that cutting a text in two adds to its count

# Byte-level BPE spells a printable byte as itself, and the others from U+0100 on. `tokenizers`
# decodes only to text, and llguidance would stall the caller while it indexes the vocabulary.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def untypable(word: str) -> str:
    """A marker that no guarded text has, for a family that has no special token to serve as one."""
    return f"{_GUARD}{_GUARD}{word}{_GUARD}{_GUARD}"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.compiled = compile_tokenizer(path)
        added = self.compiled.added_tokens.items()
        self.added = {token.content: number for number, token in added}
        self._special = {token.content: number for number, token in added if token.special}
        self.special_ids = frozenset(self._special.values())
        self._spellings: dict[int, bytes] = {}
        self._pattern = re.compile(f"({_any_of(self._special)})")
        self._broken = {token: _GUARD.join(token) for token in self._special}
        self._prefixes = tuple({t[:n] for t in self._special for n in range(1, len(t))})

    def special_token(self, number: int | None) -> str | None:
        return next((token for token, own in self._special.items() if own == number), None)

    def special_tokens_in(self, text: str) -> set[str]:
        return set(self._pattern.findall(text))

    @cached_property
    def bos(self) -> list[int]:
        """What the tokenizer puts around any text."""
        return self.encode("", with_bos=True)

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
        value = self._pattern.sub(lambda token: self._broken[token[0]], well_formed(value))
        value = value.replace(_ESCAPED_GUARD, _GUARD.join(_ESCAPED_GUARD))
        # The start of a special token could be completed by whatever the template puts next.
        body = value.rstrip()
        return body + _GUARD + value[len(body) :] if body.endswith(self._prefixes) else value

    def encode_guarded(self, text: str, *, with_bos: bool = False) -> list[int]:
        text = text.replace(_ESCAPED_GUARD, _GUARD)
        plain, parts = text.replace(_GUARD, ""), self._pattern.split(text)
        if parts[1::2] == self._pattern.findall(plain):
            return self.encode(plain, as_text=False, with_bos=with_bos)
        return self._join([part.replace(_GUARD, "") for part in parts], with_bos)

    def encode_templated(
        self, text: str, placeholders: Collection[int], *, with_bos: bool = True
    ) -> list[int]:
        """For a caller who is the template. `placeholders` stay text, and there is one BOS."""
        others = [token for token, number in self._special.items() if number not in placeholders]
        if self.special_tokens_in(text).issubset(others):
            ids = self.encode(text, as_text=False, with_bos=with_bos)
        else:
            ids = self._join(re.split(f"({_any_of(others)})", text), with_bos)
        return ids[1:] if with_bos and self.bos and ids[:2] == self.bos[:1] * 2 else ids

    def encode(self, text: str, *, as_text: bool = True, with_bos: bool = False) -> list[int]:
        """With `as_text`, special tokens are spelt out like any other words."""
        text, compiled = well_formed(text), self.compiled
        if len(text.encode()) > _MAX_SHARED_BYTES:
            compiled = compile_tokenizer(self._path, shared=False)
        return compiled.encode(text, add_special_tokens=with_bos, encode_special_tokens=as_text).ids

    def within(self, room: Room, encode: Callable[[str], list[int]], text: str) -> list[int]:
        """`encode(text)`, unless counting it slice by slice shows that it cannot fit."""
        if len(text) > _slice_length(text, 0):
            count, start, counted = 0, 0, self._without_swallowed_space(text)
            while start < len(counted):
                end = start + _slice_length(counted, start)
                count, start = count + len(encode(counted[start:end])) - _TOKENS_A_CUT, end
                room.check(count, is_partial=True)
        return encode(text)

    def _without_swallowed_space(self, text: str) -> str:
        """Some tokens take in all the white space beside them, which a slice cannot know."""
        tokens = self.compiled.added_tokens.values()
        if before := [token.content for token in tokens if token.lstrip]:
            text = re.sub(rf"(?<!\s)\s{{16,}}+(?={_any_of(before)})", "", text)
        if after := [token.content for token in tokens if token.rstrip]:
            text = re.sub(rf"({_any_of(after)})\s{{16,}}", r"\1", text)
        return text

    def _join(self, parts: list[str], with_bos: bool) -> list[int]:
        """Texts and special tokens, by turns."""
        ids = self.encode(parts[0], with_bos=with_bos)
        for token, words in zip(parts[1::2], parts[2::2], strict=True):
            ids += [self._special[token], *self.encode(words)]
        return ids


def _slice_length(text: str, start: int) -> int:
    return _SLICE_BYTES if text[start : start + _SLICE_BYTES].isascii() else _SLICE_BYTES // 4


def _any_of(tokens: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
