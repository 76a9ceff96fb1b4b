"""A model's chat template, rendered as transformers renders it, in a sandbox."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.prompt.messages import Message, Tools, thoughts_of
from greenroom.pipeline.prompt.text.template_options import TemplateOptions
from greenroom.pipeline.prompt.text.tokenizer import untypable

_PROBE = "greenroom-probe"
_CUT = untypable("cut")
_NO_OPTIONS = TemplateOptions()
_QUESTION = {"role": "user", "content": "?"}
_CALL_ID = "a1b2c3d4e"  # Mistral's templates insist on this length
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks text for training, and prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _one_tool(name: str) -> Tools:
    function = {"name": name, "description": "", "parameters": _NO_PARAMETERS}
    return [{"type": "function", "function": function}]


def _calling(*names: str) -> Message:
    functions = ({"name": name, "arguments": {}} for name in names)
    calls = [{"id": _CALL_ID, "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "tool_calls": calls}


def _with_thoughts(message: Message) -> Message:
    """Templates know them by several names."""
    if (thoughts := thoughts_of(message)) is None:
        return message
    return {"thinking": thoughts} | message | {"reasoning_content": thoughts}


def _with_cut(message: Message) -> Message:
    """The space after the mark tells whether the template trims the text."""
    content = message.get("content") or ""
    if message.get("tool_calls") or (isinstance(content, list) and content[-1]["type"] != "text"):
        raise InputError("to be continued, the last message must end with a text")
    if isinstance(content, str):
        return message | {"content": f"{content}{_CUT} "}
    last = content[-1] | {"text": f"{content[-1]['text']}{_CUT} "}
    return message | {"content": [*content[:-1], last]}


def _described(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = tool.get("function")
    if not isinstance(function, Mapping) or "description" in function:
        return tool
    return {**tool, "function": {**function, "description": ""}}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """Some templates read a message's content as a string, some as a list of parts, and some
    either way. None says which, so each is tried out.
    """

    def __init__(
        self, source: str, special_tokens: dict[str, str], *, needs_tools: bool = False
    ) -> None:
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
        self._probe_tools = _one_tool("f") if needs_tools else None
        self._reads_strings = _PROBE in self._probe(_PROBE)
        listed = self._probe([{"type": "text", "text": _PROBE, "unread": _PROBE}])
        self._reads_parts = listed.count(_PROBE) == 1  # twice, if it prints the list itself

    @cached_property
    def reads_tools(self) -> bool:
        return bool(self._shown([_QUESTION], _one_tool(_PROBE)))

    @cached_property
    def reads_system_tools(self) -> bool:
        """Whether it takes the tools as JSON in the system message, as Phi-4-mini's does."""
        return bool(self._shown([{"role": "system", "content": "", "tools": _PROBE}, _QUESTION]))

    @cached_property
    def reads_later_system(self) -> bool:
        """Many refuse or drop a system message that is not the first message."""
        chat = [
            {"role": "system", "content": "!"},
            _QUESTION,
            {"role": "system", "content": _PROBE},
        ]
        return bool(self._shown(chat, self._probe_tools))

    @cached_property
    def calls_a_turn(self) -> int | None:
        """How many of a turn's calls it writes: 0, 1, or None for all. It may refuse more."""
        one, two = (
            self._shown([_QUESTION, _calling(*names)], self._probe_tools)
            for names in ([_PROBE], ["f", _PROBE])
        )
        if one is None:
            return None if self.reads_tools else 0
        return None if two else min(one, 1)

    def frames(self) -> str:
        """What it writes around the turns of a chat, up to the last question."""
        roles = ["system", "user", "assistant", "user"]
        for known in (roles, roles[1:]):
            with suppress(InputError):
                text = self.render([{"role": role, "content": _PROBE} for role in known])
                return text.rpartition(_PROBE)[0]
        return ""

    def render(
        self,
        messages: list[Message],
        markers: Mapping[str, str] | None = None,
        tools: Tools | None = None,
        options: TemplateOptions = _NO_OPTIONS,
    ) -> str:
        """A picture or sound comes out as its modality's marker, whatever the template knows."""
        if options.continues:
            marked = [*messages[:-1], _with_cut(messages[-1])]
            whole = self.render(marked, markers, tools, replace(options, continues=False))
            text, cut, rest = whole.rpartition(_CUT)
            if not cut:
                raise InputError("the last message cannot be continued: the template drops it")
            return text if rest.startswith(" ") else text.rstrip()
        unknown = {
            modality: marker
            for modality, marker in (markers or {}).items()
            if not (self._reads_parts and marker in self._probe([{"type": modality}]))
        }
        messages = [self._readable(_with_thoughts(message), unknown) for message in messages]
        try:
            return self._render(messages, tools, options)
        except InputError:
            # Many templates can only add strings, and these two may be missing.
            filled = [{"content": ""} | m for m in messages]
            described = tools and list(map(_described, tools))
            if (filled, described) == (messages, tools):
                raise
            return self._render(filled, described, options)

    def _readable(self, message: Message, markers: Mapping[str, str]) -> Message:
        """Unchanged, if the template can read it as it is."""
        content = message.get("content")
        if isinstance(content, list):
            parts = [
                {"type": "text", "text": markers[part["type"]]} if part["type"] in markers else part
                for part in content
            ]
            is_text = all(part["type"] == "text" for part in parts)
            if not self._reads_parts or (is_text and message["role"] in self._roles_of_strings):
                return message | {"content": "".join(part["text"] for part in parts)}
            return message | {"content": parts}
        if self._reads_parts and not self._reads_strings:
            return message | {"content": [{"type": "text", "text": content or ""}]}
        return message

    @cached_property
    def _roles_of_strings(self) -> set[str]:
        """Those whose parts it would print as a list, or cut short, though it reads a user's."""
        parts = [{"type": "text", "text": _PROBE, "unread": _PROBE}] * 2
        chats: dict[str, Callable[[Message], list[Message]]] = {
            "system": lambda turn: [turn, _QUESTION],
            "assistant": lambda turn: [_QUESTION, turn, _QUESTION],
            "tool": lambda turn: [_QUESTION, {"content": ""} | _calling("f"), turn],
        }
        turn = {"content": parts, "tool_call_id": _CALL_ID}
        counts = {r: self._try(chat(turn | {"role": r})).count(_PROBE) for r, chat in chats.items()}
        return {role for role, count in counts.items() if count != 2 and self._reads_strings}

    def _shown(self, messages: list[Message], tools: Tools | None = None) -> int | None:
        """How often the probe comes out. None if the template refuses."""
        try:
            return self.render(messages, tools=tools).count(_PROBE)
        except InputError:
            return None

    def _probe(self, content: object) -> str:
        return self._try([{"role": "user", "content": content}])

    def _try(self, messages: list[Message]) -> str:
        try:
            return self._render(messages, self._probe_tools)
        except InputError:
            return ""

    def _render(
        self, messages: list[Message], tools: object, options: TemplateOptions = _NO_OPTIONS
    ) -> str:
        own = {"messages": messages, "tools": tools, "add_generation_prompt": options.opens_turn}
        try:
            return self._template.render({"documents": None, **options.variables, **own})
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template refused the messages: {one_line(error)}") from None
