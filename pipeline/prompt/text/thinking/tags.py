"""A thought between two tags, at the start of an answer: `<think>Hm.</think>Yes.`"""

import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.text.thinking.base import (
    ANY_TOKENS,
    Thinking,
    ThoughtReader,
    ThoughtStage,
    as_rule,
    names_token,
    tokens_but,
)
from greenroom.pipeline.prompt.text.unicode import without_start_of


class Tags(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # follows the opening, as text


_KNOWN = [
    Tags("<think>", "</think>"),
    Tags("<|channel>", "<channel|>", "thought"),
    Tags("[THINK]", "[/THINK]"),
]
_GAP = r"/\n{1,2}/?"


class Tagged(Thinking):
    """Where the tags are tokens, only those count: a thought may quote them in other tokens."""

    def __init__(self, tags: Tags, template: str, added: Mapping[str, int]) -> None:
        self._tags = tags
        self._ids = {tag: added[tag] for tag in tags[:2]} if added.keys() >= {*tags[:2]} else {}
        self.closing = tags.closing
        self.is_expected = any(s in template for s in (*tags[:2], "enable_thinking"))

    @staticmethod
    def of(template: str, added: Mapping[str, int]) -> "Tagged | None":
        written = [tags for tags in _KNOWN if tags.opening in template or tags.closing in template]
        tokens = [tags for tags in _KNOWN if tags.opening in added and tags.closing in added]
        return next((Tagged(tags, template, added) for tags in written + tokens), None)

    def stage(self, prompt: str, begun: str) -> ThoughtStage:
        opening, closing, label = self._tags
        if begun:
            is_open = begun.lstrip().startswith(opening) and closing not in begun
            return ThoughtStage.OPEN if is_open else ThoughtStage.OVER
        end = prompt.rstrip() if self.is_expected else ""
        if end.endswith(opening + label):
            return ThoughtStage.OPEN
        return ThoughtStage.OVER if end.endswith(closing) else ThoughtStage.AHEAD

    def reader(self, stage: ThoughtStage) -> ThoughtReader | None:
        if stage is ThoughtStage.OVER:
            return None
        return _TagReader(self._tags, self._ids, is_open=stage is ThoughtStage.OPEN)

    def grammar(
        self, answer: str | None, stage: ThoughtStage, budget: int | None, ends: Collection[int]
    ) -> str | None:
        has_no_thought = stage is ThoughtStage.OVER or (
            stage is ThoughtStage.AHEAD and budget == 0 and answer
        )
        if has_no_thought or (answer and self._is_about_thoughts(answer)):
            return answer
        if not self._ids:
            return self._spelt_out(answer, stage, budget)
        opening, closing = self._ids.values()
        thought = f"{tokens_but({opening, closing, *ends}, budget)} <[{closing}]>"
        if answer is None and stage is ThoughtStage.OPEN:
            return f"start: {thought} {ANY_TOKENS}"
        if answer is None:
            thinks = "" if budget == 0 else f"<[{opening}]> {thought} | "
            return f"start: ({thinks}<[^{opening}]>) {ANY_TOKENS}"
        return _joined(f"<[{opening}]>", thought, stage, answer)

    def _spelt_out(self, answer: str | None, stage: ThoughtStage, budget: int | None) -> str:
        if answer is None or budget is not None:
            raise InputError("this model's thinking cannot be limited, as no token ends it")
        opening, closing = map(json.dumps, self._tags[:2])
        return f"{_joined(opening, 'thought', stage, answer)}\nthought[lazy]: /(?s:.*)/ {closing}"

    def _is_about_thoughts(self, grammar: str) -> bool:
        return bool(self._ids) and names_token(grammar, self.closing, self._ids[self.closing])


def _joined(opening: str, thought: str, stage: ThoughtStage, answer: str) -> str:
    before = f"{thought} {_GAP}" if stage is ThoughtStage.OPEN else f"({opening} {thought} {_GAP})?"
    return f"start: {before} answer\n{as_rule('answer', answer)}"


class _TagReader(ThoughtReader):
    """The line breaks around a thought belong to neither part. Later tags are only text."""

    def __init__(self, tags: Tags, ids: Mapping[str, int], *, is_open: bool) -> None:
        super().__init__()
        self._tags = tags
        self._ids = ids
        self._held = ""
        self._label = ""  # still to come
        self._is_after_tag = is_open
        self.is_thinking = is_open
        self._expect(tags.closing if is_open else tags.opening)

    def read(self, text: str) -> str:
        self._held += text
        if self.is_thinking:
            return self._think()
        if self._next_tag is None:
            return self._release(len(self._held))
        start, opening = self._held.lstrip(), "" if self._ids else self._tags.opening
        if opening and start.startswith(opening):
            return self.mark(opening) + self.read(start.removeprefix(opening))
        if opening.startswith(start):
            return ""
        self._expect(None)
        return self._release(len(self._held))

    def mark(self, marker: str) -> str:
        if self.is_thinking:
            self.finish()
        self.is_thinking = marker == self._tags.opening
        self._expect(self._tags.closing if self.is_thinking else None)
        self._held, self._is_after_tag = "", True
        self._label = self._tags.label if self.is_thinking else ""
        return ""

    def finish(self) -> str:
        if not self.is_thinking:
            return self._release(len(self._held))
        self._thoughts += self._release(len(self._held.rstrip("\n")))
        return ""

    def _think(self) -> str:
        if self._label:
            if self._label.startswith(self._held) and self._held != self._label:
                return ""
            self._held, self._label = self._held.removeprefix(self._label), ""
        closing = "" if self._ids else self._tags.closing
        if closing and closing in self._held:
            self._held, _, answer = self._held.partition(closing)
            return self.mark(closing) + self.read(answer)
        self._thoughts += self._release(len(without_start_of(closing, self._held).rstrip("\n")))
        return ""

    def _expect(self, tag: str | None) -> None:
        self._next_tag = tag
        self.markers = {self._ids[tag]: tag} if tag and self._ids else {}

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        text = text.lstrip("\n") if self._is_after_tag else text
        self._is_after_tag &= not text
        return text
