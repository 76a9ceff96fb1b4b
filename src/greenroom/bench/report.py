"""What `greenroom bench` finds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from greenroom.bench import memory, workloads
from greenroom.bench.ceilings import Ceilings
from greenroom.bench.workloads import Stopwatch
from greenroom.pipe import Pipeline
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.preflight import check_request, leaves_room

_QUESTION = "What is in this picture?"


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    ceiling: float | None = None  # for a time, the least that it could be

    @property
    def share(self) -> float | None:
        if self.ceiling is None:
            return None
        return self.ceiling / self.value if self.unit == "ms" else self.value / self.ceiling


@dataclass(frozen=True)
class Report:
    engine: str
    machine: str
    figures: list[Figure]


def measure(spec: PipelineSpec, options: EngineOptions, image: Path | None, rounds: int) -> Report:
    if spec.held_inputs:
        raise InputError("bench needs a model that can go on from text alone; this one cannot")
    if image:
        check_request(spec, options, _QUESTION, {"images": [image]})
    context = min(spec.context, options.max_context or spec.context)
    named = (workloads.PREFILL, workloads.DECODE, workloads.DEEP_DECODE, workloads.STREAMS)
    works = list(dict.fromkeys(work.within(context) for work in named))
    first = workloads.FIRST_TOKEN.within(context)

    def typical(once: Callable[[], float]) -> float:
        return median(once() for _ in range(rounds))

    with Pipeline(spec, options.model_copy(update={"speculate": "off"})) as pipe:
        stopwatch = Stopwatch(pipe, spec)
        warm = pipe.generate(input_ids=[0], max_tokens=2, ignore_eos=True)
        speeds = {w: typical(partial(stopwatch.tokens_per_second, w)) for w in (*works, first)}
        picture = image and typical(
            lambda: pipe.generate(_QUESTION, images=[image], max_tokens=1).first_token_s
        )
        peaks = memory.peak_bytes()

    # Afterwards, so that the scanned memory is no part of the peaks.
    is_here = warm.device == "cpu" and not options.address
    ceilings = Ceilings.measure(spec, options) if is_here else None
    best = {work: ceilings.tokens_per_second(work) for work in speeds} if ceilings else {}
    figures = [Figure(str(work), speeds[work], "tokens/s", best.get(work)) for work in works]
    wait, least = (
        1e3 * first.prompt / speeds[first],
        1e3 * first.prompt / best[first] if best else None,
    )
    figures.append(Figure(f"first token after {first.prompt}", wait, "ms", least))
    if picture:
        figures.append(Figure("first token about the picture", 1e3 * picture, "ms"))
    if spec.tokenizer and options.speculate != "off":
        figures += _speculation(spec, options, context, rounds)
    installed = psutil.virtual_memory().total / 1e6
    figures += [
        Figure(f"peak memory, {n}", size / 1e6, "MB", installed) for n, size in peaks.items()
    ]
    engine = f"{warm.backend} on {warm.device}, {options.precision}, {options.thread_count} threads"
    return Report(engine, _describe(ceilings), figures)


def _speculation(
    spec: PipelineSpec, options: EngineOptions, context: int, rounds: int
) -> list[Figure]:
    """The other speeds are without it: random prompts make models repeat themselves."""
    figures, tokens = [], workloads.DECODE.within(context).answer
    with Pipeline(spec, options) as pipe:
        for name, prompt in workloads.TEXTS.items():
            if leaves_room(pipe, prompt, {}):
                ask = partial(pipe.generate, prompt, max_tokens=tokens, temperature=0)
                results = sorted((ask() for _ in range(rounds)), key=lambda r: r.decode_tok_s)
                result = results[rounds // 2]
                figures += [
                    Figure(f"{name}, with speculation", result.decode_tok_s, "tokens/s"),
                    Figure(f"{name}: drafted", result.drafted_tokens, "tokens"),
                    Figure(f"{name}: accepted", result.accepted_tokens, "tokens"),
                ]
    return figures


def _describe(ceilings: Ceilings | None) -> str:
    if ceilings is None:
        return "Speeds have ceilings only on this machine's CPU, for a decoder that native runs."
    return (
        f"This machine reads {ceilings.bandwidth / 1e9:.1f} GB/s, and does "
        f"{ceilings.arithmetic / 1e9:,.0f} GOP/s in {ceilings.bits} bits."
    )
