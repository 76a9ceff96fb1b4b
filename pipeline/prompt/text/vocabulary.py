"""A package's tokens: those of its tokenizer.json, and those that only the files beside it list."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, CompiledTokenizer, Tokenizer

from greenroom.pipeline.errors import GreenroomError, ModelError, one_line
from greenroom.pipeline.files import (
    MAX_TOKENIZER_BYTES,
    read_mapping,
    read_settings,
    read_text,
)

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_config(folder: Path) -> dict[str, Any]:
    return read_settings(folder, "special_tokens_map.json") | read_settings(
        folder, "tokenizer_config.json"
    )


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, which templates use as variables."""
    extra = config.get("extra_special_tokens")
    named = config | extra if isinstance(extra, dict) else config
    texts = {name: _content(value) for name, value in named.items() if name.endswith("_token")}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def compile_tokenizer(path: Path, *, shared: bool = True) -> CompiledTokenizer:
    text = read_text(path, limit=MAX_TOKENIZER_BYTES)
    try:
        return (_compile_once if shared else _compile)(text, *_listed(path.parent))
    except GreenroomError:
        raise
    except Exception as error:  # the library raises bare Exceptions too
        raise ModelError(f"{path} is not a tokenizer: {one_line(error)}") from None


def whole_tokenizer_json(path: Path, vocab_size: int) -> str:
    """For a library that reads nothing else: with every added token that the model can give."""
    added = compile_tokenizer(path).added_tokens
    entries = [
        {"id": number, "content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS}
        for number, token in added.items()
        if number < vocab_size
    ]
    return json.dumps(read_mapping(path, limit=MAX_TOKENIZER_BYTES) | {"added_tokens": entries})


def _compile(
    text: str, listed: tuple[AddedToken, ...], fallbacks: tuple[AddedToken, ...]
) -> CompiledTokenizer:
    editable = Tokenizer.from_str(text)
    editable.padding = editable.truncation = None
    editable.add_tokens(listed)
    compiled = editable.compile()
    known = {token.content for token in compiled.added_tokens.values()}
    missing = [token for token in fallbacks if token.content not in known]
    return editable.compile() if editable.add_tokens(missing) else compiled


# A request is checked before the driver starts, and this is most of that.
_compile_once = lru_cache(maxsize=1)(_compile)


def _listed(folder: Path) -> tuple[tuple[AddedToken, ...], tuple[AddedToken, ...]]:
    """In transformers' order: tokens that overrule tokenizer.json, and those for where it lacks."""
    config = read_config(folder)
    named = named_tokens(config)
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special = [named.get(role) for role in ROLES] + list(named.values())
    special += map(_content, extra) if isinstance(extra, list) else ()

    def token(content: str, **flags: bool) -> AddedToken:
        return AddedToken(content, **flags | ({"special": True} if content in special else {}))

    entries: dict[str, Any] = config.get("added_tokens_decoder") or {}
    listed = [
        token(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})
        for entry in map(entries.__getitem__, sorted(entries, key=int))
    ]
    numbers = {} if entries else read_settings(folder, "added_tokens.json")
    others = [*sorted(numbers, key=numbers.__getitem__), *filter(None, special)]
    return tuple(listed), tuple(map(token, dict.fromkeys(others)))


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
