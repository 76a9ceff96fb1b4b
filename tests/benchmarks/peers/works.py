"""The models, and the work that each is given: less for the larger, so that a run stays short."""

from dataclasses import dataclass

from greenroom.bench.workloads import Workload

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TITLES = {
    "decode": "Decode",
    "deep": "Decode after 1,024",
    "prefill": "Prefill of 512",
    "streams": "Eight streams",
    "photo": "Photo and 48 tokens",
}


def smollm(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@dataclass(frozen=True)
class TextModel:
    size: str
    answer: int  # tokens
    warm_up: int  # the most tokens of the prompt that goes before each piece of work
    flash_attention: tuple[str, ...]  # the settings that llama.cpp tries

    def work(self, name):
        return {
            "decode": Workload(16, self.answer),
            "deep": Workload(1024, self.answer),
            "prefill": Workload(512),
            "streams": Workload(self.answer // 8, self.answer, streams=8),
        }[name]


TEXT_MODELS = {
    "135M": TextModel("135M", answer=64, warm_up=512, flash_attention=("on", "off")),
    # Attention is 2% of its prefill's arithmetic.
    "1.7B": TextModel("1.7B", answer=24, warm_up=16, flash_attention=("auto",)),
}
