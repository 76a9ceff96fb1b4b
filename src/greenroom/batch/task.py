"""What all the rows of a batch share."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from greenroom.batch.storage import Location
from greenroom.batch.write.columns import AnswerColumns
from greenroom.pipeline.decode.sampling.grammar import Constraints
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor
from greenroom.pipeline.request import build_request
from greenroom.pipeline.speech.model import SpeechModel
from greenroom.pipeline.speech.options import SpeechOptions

logger = logging.getLogger(__name__)

_PER_ROW = ("images", "videos", "audio", "input_ids", "tensors", "n", "logprobs", "prompt_logprobs")


@dataclass(frozen=True, kw_only=True)
class Task:
    model: str = ""  # its name, for OpenAI's format
    base: Location  # what the rows' paths are relative to
    prompt: str | None  # for rows that have none
    language: str | None
    options: dict[str, Any]
    is_typed: bool  # the fields of an answer go to Arrow
    steers_speech: bool = True  # prompts and the temperature apply to recordings
    preprocessor: Preprocessor | None = None
    thinks: bool = False  # the model or an adapter may, as `checked` finds

    @property
    def schema(self) -> Mapping[str, Any] | None:
        return self.options.get("json_schema")

    @property
    def columns(self) -> AnswerColumns:
        speech = self.speech() if self._for_speech else None
        return AnswerColumns(self.schema, speech, thinks=self.thinks)

    def speech(self, prompt: object = None) -> SpeechOptions:
        """For a row with this prompt of its own."""
        options = {n: v for n, v in self.options.items() if n in SpeechOptions.model_fields}
        steering = {"prompt": prompt or self.prompt}
        if not self.steers_speech:
            steering = {"prompt": None, "temperature": None}
        return SpeechOptions.of(options | steering | {"language": self.language})

    @property
    def _for_speech(self) -> list[str]:
        """The options that only a model that transcribes can take."""
        given = {*self.options, *(["language"] if self.language is not None else [])}
        return sorted(given & SpeechOptions.model_fields.keys() - {"temperature"})

    def checked(self, spec: PipelineSpec) -> "Task":
        """A mistake that every row would meet is raised once, before any actor starts."""
        if name := next((name for name in _PER_ROW if name in self.options), None):
            raise InputError(f"{name} is not an option of a batch")
        if not isinstance(self.prompt, str | None):
            raise InputError("the prompt must be a string; chat messages go in a column")
        if self.preprocessor is not None and not callable(self.preprocessor):
            raise InputError("preprocessor must be a function")
        if (schema := self.schema) is not None and _is_not_a_schema(schema):
            raise InputError("json_schema is empty, or in OpenAI's wrapper; give the schema itself")
        if transcribes(spec):
            self._check_for_speech(spec)
            return self
        if names := self._for_speech:
            raise InputError(f"{names[0]} is for a model that transcribes, and this one does not")
        builder = PromptBuilder(spec)
        request = build_request(spec, builder, self.prompt or "?", self.options)
        if grammar := request.choices[0].grammar:
            Constraints(spec).start(grammar)
        thinks = any(builder.for_adapter(each).thinking for each in (None, *spec.adapters))
        return replace(self, thinks=thinks)

    def _check_for_speech(self, spec: PipelineSpec) -> None:
        SpeechModel(spec).brief(self.speech())
        if self.options.keys() & {"json_schema", "regex", "grammar"}:
            raise InputError("this model transcribes, so its text cannot be constrained")
        if not self.steers_speech:
            logger.warning("as when this batch began, prompts and temperature have no effect")
        if unused := [name for name in self.options if name not in SpeechOptions.model_fields]:
            logger.warning("this model transcribes, and makes no use of %s", ", ".join(unused))


def _is_not_a_schema(schema: object) -> bool:
    """Either would allow any JSON at all."""
    return isinstance(schema, Mapping) and (
        not schema or bool({"schema", "json_schema"} & {*schema})
    )


def transcribes(spec: PipelineSpec) -> bool:
    """Its decoder attends to the audio encoder, where a chat model has sound in its prompt."""
    encoders = {component.name for component in spec.order if component.modality == "audio"}
    feeds_decoder = not encoders.isdisjoint(spec.feeders(spec.decoder_name))
    return feeds_decoder and "audio" not in spec.placeholders
