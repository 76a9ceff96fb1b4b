"""What a request's constraint and its budget mean for a model that thinks."""

from collections.abc import Callable, Collection

from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.prompt.text.template_options import TemplateOptions
from greenroom.pipeline.prompt.text.thinking.base import Thinking, ThoughtStage


def with_thoughts(
    grammar: str | None,
    budget: int | None,
    builder: PromptBuilder,
    stage: ThoughtStage,
    template: TemplateOptions,
    ends: Collection[int],
) -> str | None:
    """The caller's grammar binds only what follows the thinking, and the budget only that."""
    if budget is not None and budget >= builder.room.tokens:
        budget = None
    is_off = template.variables.get("enable_thinking") is False
    # A template's own switch is trusted, unless a constraint could push the model into a thought.
    if is_off and (grammar or not builder.templates.read("enable_thinking")):
        budget = 0
    may_think = builder.thinks or stage is ThoughtStage.OPEN
    if builder.thinking is None or not may_think or (grammar, budget) == (None, None):
        return grammar
    return builder.thinking.grammar(grammar, stage, budget, ends)


def past_thoughts(thinking: Thinking, check: Callable[[str], None]) -> Callable[[str], None]:
    """The same check, for a text that still has its thoughts."""
    return lambda text: check(text.split(thinking.closing, 1)[-1])
