"""Keys that a manifest's format does not have, which are most likely typing mistakes."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from greenroom.pipeline.package.settings import Section


def unknown_keys(content: dict[str, Any], schema: type[Section]) -> Iterator[str]:
    """A line about each, before validation: a mistyped key may be why another one is missing."""
    visited: set[int] = set()  # YAML's aliases can repeat a section, or nest it in itself

    def visit(value: Any, annotation: Any, path: str) -> Iterator[str]:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is list and isinstance(value, list):
            for index, item in enumerate(value):
                yield from visit(item, arguments[0], f"{path}{index}.")
        elif origin is dict and isinstance(value, dict):
            for key, item in value.items():
                yield from visit(item, arguments[1], f"{path}{key}.")
        elif isinstance(value, dict) and id(value) not in visited:
            for option in (annotation,) if origin is None else arguments:
                if isinstance(option, type) and issubclass(option, Section):
                    visited.add(id(value))
                    yield from visit_section(value, option, path)

    def visit_section(value: dict[Any, Any], section: type[Section], path: str) -> Iterator[str]:
        fields = {f.alias or name: f.annotation for name, f in section.model_fields.items()}
        known = [*fields, *section.unread.split()]
        for key, item in value.items():
            if key in fields:
                yield from visit(item, fields[key], f"{path}{key}.")
            elif key not in known:
                nearest = get_close_matches(str(key).lower(), known, n=1)
                hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
                yield f"the unknown key {path + str(key)!r} is ignored{hint}"

    return visit(content, schema, "")
