"""Prompts that ask a code model for the text between a prefix and a suffix."""

from dataclasses import dataclass

from greenroom.pipeline.prompt.text.tokenizer import Tokenizer

# Before the prefix, before the suffix, and before the answer.
_SPELLINGS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    tuple(f"<\uff5cfim▁{place}\uff5c>" for place in ("begin", "hole", "end")),
]
# A chat model ends the middle with one of these, and not with its end of turn.
_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "▁<EOT>",
)


@dataclass(frozen=True)
class Infill:
    tokenizer: Tokenizer
    markers: list[int]
    ends: list[int]

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Infill | None":
        added = tokenizer.added
        names = next((names for names in _SPELLINGS if added.keys() >= set(names)), None)
        if names is None:
            return None
        ends = [added[name] for name in _ENDS if name in added]
        return Infill(tokenizer, [added[name] for name in names], ends)

    def prompt(self, prefix: list[int], suffix: list[int]) -> list[int]:
        bos, (first, second, third) = self.tokenizer.bos, self.markers
        before = prefix[len(bos) :] if prefix[: len(bos)] == bos else prefix
        return [*bos, first, *before, second, *suffix, third]
