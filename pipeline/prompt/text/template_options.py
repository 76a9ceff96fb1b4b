"""What a caller tells a chat template beside the messages: `apply_chat_template`'s keywords."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from greenroom.pipeline.errors import InputError

_NOT_VARIABLES = ("messages", "conversation", "tools", "chat_template")


@dataclass(frozen=True)
class TemplateOptions:
    variables: Mapping[str, Any] = field(default_factory=dict)
    opens_turn: bool = True  # the prompt ends with the start of the assistant's
    continues: bool = False  # the answer is more of the last message

    @staticmethod
    def of(given: object) -> "TemplateOptions":
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise InputError("template_options must be a dict, keyed by the template's variables")
        if name := next((name for name in _NOT_VARIABLES if name in given), None):
            raise InputError(f"{name} cannot be set among a template's options")
        variables = dict(given)
        continues = variables.pop("continue_final_message", False)
        opens_turn = variables.pop("add_generation_prompt", not continues)
        if not (isinstance(continues, bool) and isinstance(opens_turn, bool)):
            raise InputError("continue_final_message and add_generation_prompt are true or false")
        if continues and opens_turn:
            raise InputError("continue_final_message and add_generation_prompt exclude each other")
        return TemplateOptions(variables, opens_turn, continues)
