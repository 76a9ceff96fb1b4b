"""How flags are declared: one at a time, or as a group that a command receives as one dict."""

import functools
import json
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, NamedTuple

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a folder.")]


class Flag(NamedTuple):
    kind: Any
    help: str
    spelling: str | None = None  # by default, its name with dashes


Group = dict[str, Flag]


def option(text: str, *spellings: str, panel: str | None = None, **more: Any) -> Any:
    """A flag whose default is None, so its help says what that stands for."""
    return typer.Option(*spellings, help=text, rich_help_panel=panel, show_default=False, **more)


def with_groups(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace each named parameter of a command by its group's flags, and pass them as a dict."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def collect(**given: Any) -> None:
            grouped = {name: {f: given.pop(f) for f in group} for name, group in groups.items()}
            command(**given, **grouped)

        own = [p for p in signature(command).parameters.values() if p.name not in groups]
        flags = [
            _parameter(name, *flag, panel=title.capitalize())
            for title, group in groups.items()
            for name, flag in group.items()
        ]
        collect.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
        collect.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
        return collect

    return decorate


def _parameter(name: str, kind: Any, text: str, spelling: str | None, panel: str) -> Parameter:
    spelling = spelling or f"--{name.replace('_', '-')}"
    more = {"parser": _json_object, "metavar": "JSON"} if kind is dict else {}
    annotation = Annotated[kind | None, option(text, spelling, panel=panel, **more)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise typer.BadParameter('it must be a JSON object, such as {"enable_thinking": false}')
