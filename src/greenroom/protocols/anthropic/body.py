"""The bodies of requests to /v1/messages and /v1/messages/count_tokens."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from greenroom.pipeline.prompt.messages import Message
from greenroom.protocols.anthropic.blocks import (
    InputMessage,
    TextBlock,
    content_of,
    for_template,
    tool_changes,
)
from greenroom.protocols.chat.request import (
    FEW_PARTS_IN_ALL,
    MESSAGES,
    PARTS,
    ChatRequest,
    Effort,
    TemplateKwargs,
    TokenCount,
    in_turns,
)
from greenroom.protocols.chat.tools import Function, FunctionName, Toolbox
from greenroom.protocols.errors import Json
from greenroom.protocols.parameters import Closed, Stops, invalid
from greenroom.protocols.sampling import SamplingBody

MAX_DECLARED_TOOLS = 1024  # with those that are deferred

# Claude Code's first block is for Anthropic's accounts. It varies, so no prefix would be found.
_BILLING = re.compile(r"x-anthropic-billing-header:.*\n?")


class CustomTool(FunctionName):
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    input_examples: None = None
    defer_loading: bool | None = None

    def function(self) -> Function:
        shared = self.model_dump(include={"name", "description", "strict"})
        return Function(**shared, parameters=self.input_schema)


class ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Closed):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Closed):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Closed):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(SamplingBody):
    ignored = SamplingBody.ignored | {
        *("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics")
    }
    neutral = {  # noqa: RUF012
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    }

    messages: Annotated[list[InputMessage], MESSAGES, FEW_PARTS_IN_ALL]
    system: str | Annotated[list[TextBlock], PARTS] = ""
    max_tokens: TokenCount | None = None
    stop_sequences: Stops = Field(default=[])
    tools: list[CustomTool] = Field(default=[], max_length=MAX_DECLARED_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(default=None, description="The older spelling.")
    chat_template_kwargs: TemplateKwargs = Field(default={})

    def request(self) -> ChatRequest:
        messages = in_turns(self._messages())
        if not messages:
            raise invalid("messages", "none of them has any content")
        thinking, effort = self.thinking, self.output_config.effort
        variables: Json = {"enable_thinking": thinking.type != "disabled"} if thinking else {}
        variables |= {"reasoning_effort": effort} if effort else {}
        variables["continue_final_message"] = continues = self.messages[-1].role == "assistant"
        wanted = self.output_config.format or self.output_format
        if wanted and continues:
            raise invalid("output_config.format", "it cannot bind an answer that has been begun")
        options = self.options(wanted.definition if wanted else None) | {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "thinking_budget": thinking.budget_tokens if thinking else None,
            "template_options": variables | self.chat_template_kwargs,
        }
        return ChatRequest(messages=messages, options=options, toolbox=self._toolbox())

    def _messages(self) -> Iterator[Message]:
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not _BILLING.fullmatch(block.text)]
        if system:
            yield {"role": "system", "content": content_of(system, "system")}
        for number, message in enumerate(self.messages):
            yield from for_template(message, f"messages[{number}].content")

    def _toolbox(self) -> Toolbox:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise invalid("tool_choice.name", "it goes with the type tool, and only with that")
        offers = dict(change for message in self.messages for change in tool_changes(message))
        return Toolbox(
            [t.function() for t in self.tools if offers.get(t.name, not t.defer_loading)],
            "required" if choice.type in ("any", "tool") else choice.type,
            None if choice.name is None else [choice.name],
            is_parallel=not choice.disable_parallel_tool_use and choice.name is None,
        )


class MessagesBody(CountBody):
    max_tokens: TokenCount
