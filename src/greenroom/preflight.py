"""What can be known about a request before it is sent."""

from collections.abc import Mapping
from typing import Any

from greenroom.pipe import Pipeline
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.prompt.room import Room, is_too_long
from greenroom.pipeline.request import Conversation, build_request


def check_request(
    spec: PipelineSpec,
    options: EngineOptions,
    prompt: Conversation | None,
    given: Mapping[str, Any],
) -> None:
    """Raise what can be known to be wrong with a request before any actor starts."""
    builder, context = PromptBuilder(spec), min(spec.context, options.max_context or spec.context)
    builder.room = Room(context, context)
    builder.room.check(len(build_request(spec, builder, prompt, given).prompt.input_ids))


def leaves_room(pipe: Pipeline, prompt: Conversation, given: Mapping[str, Any]) -> bool:
    """Whether a whole answer is likely to fit after the prompt."""
    spec, builder = pipe._driver.spec, pipe._driver.builder
    try:
        request = build_request(spec, builder, prompt, given)
    except InputError as error:
        if is_too_long(error):
            return False
        raise
    answer = builder.room.for_answer(request.choices[0].max_tokens)
    return len(request.prompt.input_ids) + answer <= builder.room.tokens
