"""A schema put into terms that llguidance knows. It allows all that the original does.

The closer it stays, the less often a finished answer fails its check.
"""

import re
from itertools import permutations
from typing import Any

Json = dict[str, Any]

# The keywords that llguidance reads whose values are schemas, and those that hold them by name.
_NESTING = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINING = ("anyOf", "oneOf", "allOf")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")

_MOST_MEMBERS = 4  # of a set whose every order is spelt out
_SPARE_CHARS = 1 << 16  # for all that is spelt out in one schema
_ATOM = r"\\.|\[(?:\\.|[^\]\\])*+\]?"
# Other escapes and classes are matched only to be stepped over.
_ASSERTION = re.compile(rf"\(\?<?[=!](?:{_ATOM}|[^()\\\[])*+\)|\\[bB]|({_ATOM})", re.S)
_IRREGULAR = re.compile(rf"(\(\?<?[=!]|\\[1-9bBk])|{_ATOM}", re.S)


def loosened(schema: Json) -> Any:
    return _Loosening(schema).of(schema)


class _Loosening:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._spare = _SPARE_CHARS

    def of(self, given: Any) -> Any:
        if isinstance(given, list):
            return list(map(self.of, given))
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):
            return False
        schema = given | {k: self.of(given[k]) for k in (*_NESTING, *_COMBINING) if k in given}
        for key in _NAMING:
            if isinstance(named := given.get(key), dict):
                schema[key] = {name: self.of(each) for name, each in named.items()}
        _loosen_patterns(schema)
        self._spell_keys(schema)
        self._spell_sets(schema)
        return schema

    def _spell_keys(self, schema: Json) -> None:
        if schema.keys() & {"properties", "patternProperties"}:
            return
        names = self._resolved(schema.get("propertyNames"))
        values = schema.get("additionalProperties", True)
        choices, pattern = names.get("enum"), names.get("pattern")
        if isinstance(choices, list) and self._affords(len(choices), values):
            keys = dict.fromkeys(map(str, choices), values)
            schema |= {"properties": keys, "additionalProperties": False}
        elif isinstance(pattern, str) and _is_regular(pattern):
            schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}

    def _spell_sets(self, schema: Json) -> None:
        members = self._resolved(schema.get("items")).get("enum")
        is_set = schema.get("uniqueItems") is True and schema.get("type") == "array"
        if not (is_set and isinstance(members, list)) or schema.keys() & {"enum", "prefixItems"}:
            return
        schema.setdefault("maxItems", len(members))
        if len(members) <= _MOST_MEMBERS:
            orders = [[*o] for size in range(len(members) + 1) for o in permutations(members, size)]
            if self._affords(len(orders), members):
                schema["enum"] = orders

    def _affords(self, copies: int, value: object) -> bool:
        if self._spare > 0:
            self._spare -= copies * len(str(value))
        return self._spare > 0

    def _resolved(self, schema: Any) -> Json:
        """pydantic keeps an enum among the definitions."""
        match schema:
            case {"$ref": str(reference)} if reference.startswith("#/"):
                schema = self._root
                for step in reference.split("/")[1:]:
                    schema = schema.get(step) if isinstance(schema, dict) else None
        return schema if isinstance(schema, dict) else {}


def _is_regular(pattern: str) -> bool:
    return not any(match[1] for match in _IRREGULAR.finditer(pattern))


def _loosen_patterns(schema: Json) -> None:
    """llguidance knows no look-around, and no patterns of keys that overlap."""
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = pattern = _ASSERTION.sub(r"\1", pattern)
        if not _is_regular(pattern):
            del schema["pattern"]
    if isinstance(keys := schema.get("patternProperties"), dict):
        if len(keys) > 1 or not all(map(_is_regular, keys)):
            del schema["patternProperties"]
            schema.pop("additionalProperties", None)
