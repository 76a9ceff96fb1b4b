"""What `tools` and `tool_choice` mean for a request's prompt, its grammar and its answers."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from greenroom.pipeline.prompt.text.templates import ChatTemplates
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.tools.calls import CallReader
from greenroom.pipeline.prompt.tools.dialects import BARE
from greenroom.pipeline.prompt.tools.grammar import arguments_schema, calls_only, calls_or_answer
from greenroom.pipeline.prompt.tools.prompt import dialect_for
from greenroom.pipeline.schemas.schema import Schema
from greenroom.protocols.errors import Json
from greenroom.protocols.parameters import Part, invalid

MAX_TOOLS = 128

_NO_ARGUMENTS = {"type": "object", "properties": {}}


class FunctionName(Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


@dataclass(frozen=True)
class Toolbox:
    functions: Sequence[Function]
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # of those that may be called, if not all
    is_parallel: bool = True

    def callable(self) -> list[Function]:
        if (count := len(self.functions)) > MAX_TOOLS:
            raise invalid("tools", f"there are {count} functions; the limit is {MAX_TOOLS}")
        functions = {function.name: function for function in self.functions}
        if len(functions) < len(self.functions):
            raise invalid("tools", "two of them have the same name")
        names = [] if self.mode == "none" else self.names or list(functions)
        if missing := [name for name in names if name not in functions]:
            raise invalid("tool_choice", f"{missing[0][:128]} is not among the tools")
        if self.mode == "required" and not names:
            raise invalid("tool_choice", "a call is required, but there are no tools")
        return [functions[name] for name in names]


class ToolUse:
    """`options` are the request's others, as `generate` takes them."""

    def __init__(
        self, toolbox: Toolbox, options: Json, templates: ChatTemplates, tokenizer: Tokenizer
    ) -> None:
        self._offered = toolbox.functions
        self._answer: Json | None = options.get("json_schema")
        self._tokenizer = tokenizer
        self._functions, self._is_required = toolbox.callable(), toolbox.mode == "required"
        self._schemas = {f.name: f.parameters or _NO_ARGUMENTS for f in self._functions}
        self.template = templates.chosen(has_tools=bool(self._functions))
        self._dialect = dialect_for(self.template, tokenizer)
        self._is_parallel = toolbox.is_parallel
        if self._functions and options.keys() & {"regex", "grammar"}:
            raise invalid("tools", "they cannot be called under a regex or a grammar")

    @property
    def markers(self) -> list[int]:
        added = self._tokenizer.added
        return [added[m] for m in self._dialect.markers if m in added and self._functions]

    def options(self) -> Json:
        """With `tool_choice: none` the model is not told of the tools, lest it call one."""
        if not self._functions:
            return {}
        own = set(Function.model_fields)
        functions = (each.model_dump(include=own, exclude_none=True) for each in self._offered)
        tools = [{"type": "function", "function": function} for function in functions]
        return {"tools": tools, "json_schema": None, "grammar": self._grammar()}

    def _grammar(self) -> str | None:
        """It holds calls to their schemas, and an answer to its own."""
        schemas, parallel = self._schemas, self._is_parallel
        if self._is_required:
            return calls_only(schemas, parallel=parallel)
        if not self._holds_calls:
            return None
        added = self._tokenizer.added
        return calls_or_answer(schemas, self._answer, self._dialect, added, parallel=parallel)

    def checker(self) -> Callable[[str], None] | None:
        """For what the grammar of the calls cannot enforce."""
        if not self._holds_calls:
            return None
        arguments = {name: arguments_schema(schema) for name, schema in self._schemas.items()}
        wanted = None if self._is_required else self._answer
        answer = None if wanted is None else Schema.of(wanted)

        def check(text: str) -> None:
            reader = self.reader()
            parts = reader.read(text, is_last=True) if reader else []
            calls = [part for part in parts if not isinstance(part, str)]
            for call in calls:
                arguments[call.name].check(call.arguments, f"the call of {call.name}")
            if answer and not calls:
                answer.check_text(text)

        return check

    @property
    def _holds_calls(self) -> bool:
        is_strict = any(function.strict for function in self._functions)
        has_format = self._answer is not None
        return bool(self._functions) and (self._is_required or is_strict or has_format)

    def reader(self) -> CallReader | None:
        if not self._functions:
            return None
        dialect = BARE if self._is_required else self._dialect
        return CallReader(dialect, self._schemas, parallel=self._is_parallel)

    def new_id(self) -> str:
        length = self._dialect.id_length
        return secrets.token_hex(length)[:length] if length else f"call_{secrets.token_hex(12)}"
