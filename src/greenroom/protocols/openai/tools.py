"""What `tools` and `tool_choice` mean for a request's prompt, its grammar and its answers."""

import json
import secrets
from collections.abc import Callable

from greenroom.pipeline.prompt.text.template import ChatTemplates
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.tools.calls import CallReader
from greenroom.pipeline.prompt.tools.dialects import BARE
from greenroom.pipeline.prompt.tools.grammar import arguments_schema, calls_only, calls_or_answer
from greenroom.pipeline.prompt.tools.notations import ToolCall
from greenroom.pipeline.prompt.tools.prompt import dialect_for
from greenroom.pipeline.schemas.schema import Schema
from greenroom.protocols.errors import Json
from greenroom.protocols.openai.chat_body import AllowedToolsChoice, ChatBody, Function, NamedTool
from greenroom.protocols.parameters import invalid

_NO_ARGUMENTS = {"type": "object", "properties": {}}


class ToolUse:
    def __init__(self, body: ChatBody, templates: ChatTemplates, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._functions, self._is_required = _callable(body)
        self._schemas = {f.name: f.parameters or _NO_ARGUMENTS for f in self._functions}
        template = templates.chosen(has_tools=bool(self._functions))
        self._dialect = dialect_for(template, tokenizer)
        self._is_parallel = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
        if self._functions and (body.regex, body.grammar) != (None, None):
            raise invalid("tools", "they cannot be called under a regex or a grammar")

    @property
    def markers(self) -> list[int]:
        added = self._tokenizer.added
        return [added[m] for m in self._dialect.markers if m in added and self._functions]

    def offered(self) -> list[Json] | None:
        """With `tool_choice: none` the model is not told of the tools, lest it call one."""
        if not self._functions:
            return None
        return [tool.model_dump(exclude_none=True) for tool in self._body.tools]

    def constraint(self) -> Json:
        """The option that holds an answer to its format, and calls to their schemas."""
        answer, schemas = self._body.answer_schema(), self._schemas
        if self._is_required:
            return {"grammar": calls_only(schemas, parallel=self._is_parallel)}
        if not self._holds_calls:
            return {"json_schema": answer}
        grammar = calls_or_answer(
            schemas, answer, self._dialect, self._tokenizer.added, parallel=self._is_parallel
        )
        return {"grammar": grammar}

    def checker(self) -> Callable[[str], None] | None:
        """For what the grammar of the calls cannot enforce."""
        if not self._holds_calls:
            return None
        arguments = {name: arguments_schema(schema) for name, schema in self._schemas.items()}
        wanted = None if self._is_required else self._body.answer_schema()
        answer = None if wanted is None else Schema.of(wanted)

        def check(text: str) -> None:
            reader = self.reader()
            calls = reader.read(text, is_last=True)[1] if reader else []
            for call in calls:
                arguments[call.name].check(call.arguments, f"the call of {call.name}")
            if answer and not calls:
                answer.check_text(text)

        return check

    @property
    def _holds_calls(self) -> bool:
        is_strict = any(function.strict for function in self._functions)
        has_format = self._body.answer_schema() is not None
        return bool(self._functions) and (self._is_required or is_strict or has_format)

    def reader(self) -> CallReader | None:
        if not self._functions:
            return None
        dialect = BARE if self._is_required else self._dialect
        return CallReader(dialect, self._schemas, parallel=self._is_parallel)

    def describe(self, call: ToolCall) -> Json:
        length = self._dialect.id_length
        call_id = secrets.token_hex(length)[:length] if length else f"call_{secrets.token_hex(12)}"
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"id": call_id, "type": "function", "function": function}


def _callable(body: ChatBody) -> tuple[list[Function], bool]:
    """The functions that the model may call, and whether it must."""
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise invalid("tools", "two of them have the same name")
    choice = body.tool_choice
    mode: str
    if isinstance(choice, NamedTool):
        names, mode = [choice.function.name], "required"
    elif isinstance(choice, AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        mode = choice.allowed_tools.mode
    else:
        names, mode = [] if choice == "none" else list(functions), choice
    if missing := [name for name in names if name not in functions]:
        raise invalid("tool_choice", f"{missing[0]} is not among the tools")
    if mode == "required" and not names:
        raise invalid("tool_choice", "a call is required, but there are no tools")
    return [functions[name] for name in names], mode == "required"
