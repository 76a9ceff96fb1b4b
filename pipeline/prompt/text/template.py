"""A model's chat template, rendered as transformers renders it, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.files import is_file, read_text
from greenroom.pipeline.package.graph import file_within
from greenroom.pipeline.package.layouts.completion import read_settings
from greenroom.pipeline.prompt.messages import Message

_PROBE = "greenroom-probe"
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}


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
    """Some templates read a message's content as a string, some as a list of parts, and some
    either way. None says which, so each is tried out.
    """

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

        self.source = source
        self._reads_strings = _PROBE in self._probe(_PROBE)
        listed = self._probe([{"type": "text", "text": _PROBE, "unread": _PROBE}])
        self._reads_parts = listed.count(_PROBE) == 1  # twice, if it prints the list itself

    @cached_property
    def reads_tools(self) -> bool:
        function = {"name": _PROBE, "description": "", "parameters": _NO_PARAMETERS}
        tools = [{"type": "function", "function": function}]
        try:
            return _PROBE in self.render([{"role": "user", "content": "?"}], tools=tools)
        except InputError:
            return False

    @staticmethod
    def find(folder: Path) -> "ChatTemplate | None":
        config = read_settings(folder, "special_tokens_map.json")
        config |= read_settings(folder, "tokenizer_config.json")
        config |= read_settings(folder, "chat_template.json")
        source = config.get("chat_template")
        if is_file(folder / "chat_template.jinja"):
            source = read_text(file_within(folder, "chat_template.jinja"))
        if isinstance(source, list):
            named = (t for t in source if isinstance(t, dict) and t.get("name") == "default")
            source = next(named, {}).get("template")
        if source and not isinstance(source, str):
            raise ModelError(f"{folder}: the chat template is not text")
        return ChatTemplate(source, _named_tokens(config)) if source else None

    def render(
        self,
        messages: list[Message],
        markers: Mapping[str, str] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> str:
        """A picture or sound comes out as its modality's marker, whatever the template knows."""
        unknown = {
            modality: marker
            for modality, marker in (markers or {}).items()
            if not (self._reads_parts and marker in self._probe([{"type": modality}]))
        }
        messages = [self._readable(message, unknown) for message in messages]
        try:
            return self._render(messages, tools)
        except InputError:
            # A turn of tool calls has no content, and many templates can only add strings.
            filled = [{"content": ""} | m for m in messages]
            if filled == messages:
                raise
            return self._render(filled, tools)

    def _readable(self, message: Message, markers: Mapping[str, str]) -> Message:
        """Unchanged, if the template can read it as it is."""
        content = message.get("content")
        if isinstance(content, list):
            parts = [
                {"type": "text", "text": markers[part["type"]]} if part["type"] in markers else part
                for part in content
            ]
            joined = parts if self._reads_parts else "".join(part["text"] for part in parts)
            return message | {"content": joined}
        if self._reads_parts and not self._reads_strings:
            return message | {"content": [{"type": "text", "text": content or ""}]}
        return message

    def _probe(self, content: object) -> str:
        try:
            return self._render([{"role": "user", "content": content}], None)
        except InputError:
            return ""

    def _render(self, messages: list[Message], tools: object) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=tools, documents=None
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template refused the messages: {one_line(error)}") from None


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, which templates use as variables."""
    extra = config.get("extra_special_tokens")
    named = config | extra if isinstance(extra, dict) else config
    texts = {n: v.get("content") if isinstance(v, dict) else v for n, v in named.items()}
    return {n: text for n, text in texts.items() if n.endswith("_token") and isinstance(text, str)}
