"""The body of a line in OpenAI's batch format, on its way to the model and back."""

import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from greenroom.batch.outcome import Outcome
from greenroom.batch.rows import ADAPTER
from greenroom.batch.task import Task
from greenroom.batch.write.columns import parse_answer
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.text.unicode import well_formed
from greenroom.protocols.endpoints import CHAT

Json = dict[str, Any]

_CHAT_ONLY = ("json_schema", "detail", "max_pixels", "fps", "template_options")


def check_task(task: Task) -> None:
    if task.prompt or task.options.get("keep_special_tokens"):
        raise InputError("OpenAI's format takes neither --prompt nor --keep-special-tokens")


def completed(url: str, body: Json, task: Task, adapters: Sequence[str] = ()) -> Json:
    """The batch's model answers, and its options fill in what the body leaves unsaid."""
    defaults = {name: value for name, value in task.options.items() if name not in _CHAT_ONLY}
    model = defaults.pop(ADAPTER, task.model)
    if adapters and body.get("model"):  # only then can a wrong name give a wrong answer
        model, known = body["model"], [task.model, PurePath(task.model).name, *adapters]
        if model not in known:
            names = ", ".join(map(repr, dict.fromkeys(known)))
            raise InputError(f"there is no model {model!r:.200}; this batch has {names}")
    if url == CHAT:
        defaults |= {name: task.options.get(name) for name in ("max_pixels", "fps")}
    if task.schema is not None:
        schema = {"name": "answer", "schema": task.schema}
        defaults["response_format"] = {"type": "json_schema", "json_schema": schema}
    body = json.loads(well_formed(json.dumps(body, ensure_ascii=False)))  # as the server reads it
    given = {name: value for name, value in body.items() if value is not None}
    if detail := task.options.get("detail"):
        given = _with_detail(given, detail)
    if url == CHAT and (variables := task.options.get("template_options")):
        given = _with_template_options(given, variables)
    return defaults | given | {"model": model}


def outcome_of(body: Json, status: int, response: Json) -> Outcome:
    if status != 200:
        message = response["error"]["message"]
        return Outcome(status=status, body=response, error=message, is_outage=status in (429, 503))
    choices, error = response["choices"], None
    try:
        if body.get("response_format", {}).get("type", "text") != "text":
            for choice in choices:
                if not choice["message"].get("tool_calls"):
                    parse_answer(choice["message"]["content"], choice["finish_reason"])
    except InputError as cut_short:
        error = str(cut_short)
    return Outcome(
        status=status,
        body=response,
        error=error,
        finish_reason=choices[0]["finish_reason"],
        tokens=response["usage"]["completion_tokens"],
    )


def _with_template_options(body: Json, variables: Json) -> Json:
    """But not those that the body sets by a parameter, as these would win over that."""
    own = body.get("chat_template_kwargs", {})
    said = {*body, "enable_thinking"} if "reasoning_effort" in body else body
    unsaid = {name: value for name, value in variables.items() if name not in said}
    return body | {"chat_template_kwargs": unsaid | own} if isinstance(own, dict) else body


def _with_detail(value: Any, detail: str) -> Any:
    match value:
        case {"type": "image_url" | "video_url" as kind} if kind in value:
            link = value[kind] if isinstance(value[kind], dict) else {"url": value[kind]}
            return value | {kind: {"detail": detail} | link}
        case {"messages": list(messages)}:
            return value | {"messages": [_with_detail(each, detail) for each in messages]}
        case {"content": list(parts)}:
            return value | {"content": [_with_detail(each, detail) for each in parts]}
    return value
