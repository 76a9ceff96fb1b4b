"""A model's chat template, rendered as transformers renders it, in a sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.files import read_mapping_if_present, read_text


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks text for training, and prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
        try:
            self._template = environment.from_string(source, special_tokens | helpers)
        except jinja2.TemplateError as error:
            raise ModelError(f"the chat template is broken: {one_line(error)}") from None

    @staticmethod
    def find(folder: Path) -> "ChatTemplate | None":
        config = read_mapping_if_present(folder / "special_tokens_map.json")
        config |= read_mapping_if_present(folder / "tokenizer_config.json")
        config |= read_mapping_if_present(folder / "chat_template.json")
        source = config.get("chat_template")
        if (path := folder / "chat_template.jinja").is_file():
            source = read_text(path)
        if isinstance(source, list):
            source = next((t["template"] for t in source if t["name"] == "default"), None)
        tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, dict | str)
        }
        return ChatTemplate(source, tokens) if source else None

    def render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template refused the messages: {one_line(error)}") from None
