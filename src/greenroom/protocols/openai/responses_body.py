"""The body of a request to /v1/responses."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from greenroom.pipeline.prompt.messages import Message
from greenroom.protocols.chat.media import Link
from greenroom.protocols.chat.request import (
    FEW_PARTS_IN_ALL,
    MESSAGES,
    PARTS,
    ChatRequest,
    Effort,
    TemplateKwargs,
    TokenCount,
    effort_variables,
    in_turns,
    past_call,
    plainest,
    text_part,
)
from greenroom.protocols.chat.tools import MAX_TOOLS, Function, FunctionName, Toolbox
from greenroom.protocols.errors import ApiError, Json
from greenroom.protocols.openai.chat_body import (
    OPENAI_IGNORED,
    Detail,
    NamedSchema,
    RefusalPart,
    role_for_template,
)
from greenroom.protocols.parameters import Closed, Part, invalid, unsupported
from greenroom.protocols.sampling import SamplingBody

_KEPT_BY_OPENAI = ("previous_response_id", "conversation", "prompt")


class InputText(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class InputImage(Part):
    type: Literal["input_image"]
    image_url: str
    detail: Detail | None = None


_Part = Annotated[InputText | RefusalPart | InputImage, Field(discriminator="type")]
Content = str | Annotated[list[_Part], PARTS]


class MessageItem(Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Part):
    content: Annotated[list[InputText], PARTS] | None = None
    summary: Annotated[list[InputText], PARTS] | None = None


class CallItem(Part):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class OutputItem(Part):
    call_id: str
    output: Content


def _type_of(item: object) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[OutputItem, Tag("function_call_output")],
    Discriminator(_type_of),
]


class _OfFunction(Part):
    type: Literal["function"]


class FunctionTool(Function, _OfFunction):
    defer_loading: Literal[False] | None = None


class Namespace(FunctionName):
    type: Literal["namespace"]
    description: str | None = None
    tools: list[FunctionTool] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def functions(self) -> Iterator[Function]:
        """Templates know no namespaces, so the first function has this one's description too."""
        for number, tool in enumerate(self.tools):
            texts = (None if number else self.description, tool.description)
            description = "\n\n".join(filter(None, texts)) or None
            name = _qualified(self.name, tool.name)
            yield tool.model_copy(update={"name": name, "description": description})


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


Tool = Annotated[FunctionTool | Namespace, Field(discriminator="type")]


class NamedFunction(FunctionName, _OfFunction):
    pass


class AllowedFunctions(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(min_length=1, max_length=MAX_TOOLS)


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextConfig(Closed):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Closed):
    effort: Effort | None = None
    summary: str | None = Field(default=None, description="None is made: the thoughts come whole.")
    generate_summary: str | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(SamplingBody):
    ignored = (
        SamplingBody.ignored
        | OPENAI_IGNORED
        | {"stream_options", "max_tool_calls", "client_metadata"}
    )
    neutral = {"background": False, "truncation": "disabled", "top_logprobs": 0}  # noqa: RUF012

    input: Annotated[str | Annotated[list[Item], MESSAGES], FEW_PARTS_IN_ALL]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    include: list[Literal["reasoning.encrypted_content"]] = Field(default=[], fail_fast=True)
    metadata: dict[str, str] = Field(default={}, max_length=16, description="Only given back.")
    chat_template_kwargs: TemplateKwargs = Field(default={})

    @classmethod
    def refusal_of(cls, name: str) -> ApiError:
        if name in _KEPT_BY_OPENAI:
            return unsupported(
                name, "nothing is stored, so send the whole conversation as input: it"
            )
        return super().refusal_of(name)

    def request(self) -> ChatRequest:
        effort = self.reasoning.effort
        options = self.options(self._schema()) | {
            "max_tokens": self.max_output_tokens,
            "template_options": effort_variables(effort) | self.chat_template_kwargs,
        }
        return ChatRequest(
            messages=in_turns(self._messages()),
            options=options,
            toolbox=self._toolbox(),
        )

    def namespaced(self) -> dict[str, Json]:
        """What the client calls each function of a namespace, by the name that the model knows."""
        return {
            _qualified(space.name, tool.name): {"namespace": space.name, "name": tool.name}
            for space in self.tools
            if isinstance(space, Namespace)
            for tool in space.tools
        }

    def _messages(self) -> Iterator[Message]:
        if self.instructions:
            yield {"role": "system", "content": self.instructions}
        if isinstance(self.input, str):
            yield {"role": "user", "content": self.input}
        else:
            yield from (_message(item, f"input[{n}]") for n, item in enumerate(self.input))

    def _schema(self) -> Json | None:
        wanted = self.text.format or TextFormat(type="text")
        if (wanted.type == "json_schema") != ("definition" in wanted.model_fields_set):
            raise invalid(
                "text.format.schema", "it goes with the type json_schema, and only with that"
            )
        return {"json_schema": wanted.definition, "json_object": {"type": "object"}}.get(
            wanted.type
        )

    def _toolbox(self) -> Toolbox:
        choice, is_parallel = self.tool_choice, self.parallel_tool_calls
        groups = (
            tool.functions() if isinstance(tool, Namespace) else [tool] for tool in self.tools
        )
        functions = [function for group in groups for function in group]
        if isinstance(choice, NamedFunction):
            return Toolbox(functions, "required", [choice.name], is_parallel=False)
        if isinstance(choice, AllowedFunctions):
            return Toolbox(functions, choice.mode, [f.name for f in choice.tools], is_parallel)
        return Toolbox(functions, choice, is_parallel=is_parallel)


def _message(item: Item, param: str) -> Message:
    if isinstance(item, MessageItem):
        content = _content(item.content, f"{param}.content")
        return {"role": role_for_template(item.role), "content": content}
    if isinstance(item, OutputItem):
        content = _content(item.output, f"{param}.output")
        return {"role": "tool", "tool_call_id": item.call_id, "content": content}
    if isinstance(item, CallItem):
        call = past_call(item.call_id, _qualified(item.namespace, item.name), item.arguments)
        return {"role": "assistant", "tool_calls": [call]}
    thoughts = "\n\n".join(part.text for part in item.content or item.summary or ())
    return {"role": "assistant", "reasoning": thoughts}


def _content(given: Content, param: str) -> str | list[Json]:
    if isinstance(given, str):
        return given
    return plainest([_part(part, f"{param}[{n}]") for n, part in enumerate(given)])


def _part(part: _Part, param: str) -> Json:
    if isinstance(part, InputImage):
        return Link(part.image_url, param, is_low=part.detail == "low").part("image")
    return text_part(part.text if isinstance(part, InputText) else part.refusal)
