"""Finding a package's chat templates, in its files or in its tokenizer's config."""

from functools import cached_property
from pathlib import Path
from typing import Any

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.files import file_within, is_file, read_settings, read_text
from greenroom.pipeline.prompt.text.template import ChatTemplate
from greenroom.pipeline.prompt.text.vocabulary import named_tokens, read_config

_FILES = [
    ("default", "chat_template.jinja"),
    *((name, f"additional_chat_templates/{name}.jinja") for name in ("default", "tool_use")),
]


class ChatTemplates:
    """A package's templates. As in transformers, a chat with tools takes `tool_use` if it can."""

    def __init__(self, folder: Path, base: "ChatTemplates | None" = None) -> None:
        """An adapter's folder takes what it lacks from its `base`."""
        config = read_config(folder) | read_settings(folder, "chat_template.json")
        self.tokens: dict[str, str] = (base.tokens if base else {}) | named_tokens(config)
        self.end_token = self.tokens.get("eos_token")
        own = _sources(folder, config.get("chat_template"))
        self._sources: dict[str, str] = own or (base._sources if base else {})
        source = self._sources.get("default")
        self.default = ChatTemplate(source, self.tokens) if source else None

    def read(self, variable: str) -> bool:
        return any(variable in source for source in self._sources.values())

    def chosen(self, *, has_tools: bool) -> ChatTemplate | None:
        if has_tools and "tool_use" in self._sources:
            return self._for_tools
        if self._sources and self.default is None:
            names = ", ".join(self._sources)
            raise InputError(f"this model has no default chat template, only {names}")
        return self.default

    @cached_property
    def _for_tools(self) -> ChatTemplate:
        return ChatTemplate(self._sources["tool_use"], self.tokens, needs_tools=True)


def _sources(folder: Path, configured: Any) -> dict[str, str]:
    """By name. Files take the place of what a config holds."""
    if isinstance(configured, list):
        entries = (entry for entry in configured if isinstance(entry, dict))
        configured = {str(entry.get("name")): entry.get("template") for entry in entries}
    named = configured if isinstance(configured, dict) else {"default": configured}
    files = {
        name: read_text(file_within(folder, file))
        for name, file in _FILES
        if is_file(folder / file)
    }
    if files:
        named = {"default": named.get("default")} | files
    sources = {name: source for name, source in named.items() if source}
    if not all(isinstance(source, str) for source in sources.values()):
        raise ModelError(f"{folder}: the chat template is not text")
    return sources
