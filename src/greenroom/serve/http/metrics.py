"""The service's Prometheus metrics. Each is labelled with its model."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.trace import Trace
from greenroom.pipeline.results import Piece, Result
from greenroom.serve.http.catalog import ServedModel

_SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]
_FRESH_STATS_SECONDS = 1  # a replica that takes longer is reported as it last was

_Metric = TypeVar("_Metric", Counter, Histogram)


class Metrics:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._models = models
        self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            metric = Counter(f"greenroom_{name}", text, ["model", *labels], registry=self._registry)
            return metric if labels else from_zero(metric)

        def seconds(name: str, text: str) -> Histogram:
            name, buckets = f"greenroom_{name}", [round(bound, 4) for bound in _SECONDS]
            metric = Histogram(name, text, ["model"], registry=self._registry, buckets=buckets)
            return from_zero(metric)

        def from_zero(metric: _Metric) -> _Metric:
            for model in models:
                metric.labels(model.name)
            return metric

        self._first_token = seconds("time_to_first_token_seconds", "From a request's arrival.")
        self._between = seconds("time_between_tokens_seconds", "Averaged over each streamed piece.")
        self._requests = counter("requests", "Answered, or left (499).", "route", "status")
        self._stages = counter("stage_seconds", "Time that requests spent in each stage.", "stage")
        self._failovers = counter("failovers", "Times that a request went on elsewhere.")
        self._prompt_tokens = counter("prompt_tokens", "Of finished answers.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens found in a prefix cache.")
        self._generated_tokens = counter("generated_tokens", "Of all answers.")
        self._steps = counter("decode_steps", "Of finished answers: captured or eager.", "kind")
        self._drafted_tokens = counter("drafted_tokens", "Guesses checked, in finished answers.")
        self._accepted_tokens = counter("accepted_tokens", "Those of them that spared a step.")

    async def watch(self, model: str, pieces: AsyncGenerator[Piece]) -> AsyncGenerator[Piece]:
        arrival, latest = time.perf_counter(), dict[int, float]()
        between, generated = self._between.labels(model), self._generated_tokens.labels(model)
        async with aclosing(pieces):
            async for piece in pieces:
                if count := len(piece.tokens):
                    now = time.perf_counter()
                    if piece.index not in latest:
                        self._first_token.labels(model).observe(now - arrival)
                    else:
                        for _ in range(count):
                            between.observe((now - latest[piece.index]) / count)
                    latest[piece.index] = now
                    generated.inc(count)
                if piece.result:
                    self._count(model, piece.result)
                yield piece

    def count_response(self, route: str, status: int, trace: Trace) -> None:
        self._requests.labels(trace.model, route, status).inc()
        self._failovers.labels(trace.model).inc(trace.failovers)
        for stage, seconds in trace.seconds.items():
            self._stages.labels(trace.model, stage).inc(seconds)

    async def text(self) -> bytes:
        state = _State(self._models)
        pools = [pool for driver in state.drivers.values() for pool in driver.pools.values()]
        members = [member for pool in pools for member in pool.members]
        checks = [asyncio.wait_for(member.check(), _FRESH_STATS_SECONDS) for member in members]
        await asyncio.gather(*checks, return_exceptions=True)
        return generate_latest(self._registry) + generate_latest(state)

    def _count(self, model: str, result: Result) -> None:
        self._prompt_tokens.labels(model).inc(len(result.input_ids))
        self._cached_tokens.labels(model).inc(result.cached_tokens)
        self._steps.labels(model, "captured").inc(result.captured_steps)
        self._steps.labels(model, "eager").inc(result.eager_steps)
        self._drafted_tokens.labels(model).inc(result.drafted_tokens)
        self._accepted_tokens.labels(model).inc(result.accepted_tokens)


class _State(Collector):
    """How the models and their replicas stand at this moment."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = models
        self.drivers: dict[str, Driver] = {one.name: one.driver for one in models if one.driver}

    def collect(self) -> Iterator[Metric]:
        ready = _gauge("model_ready", "0 while it is loading or recovering, or if it failed.")
        for one in self._models:
            ready.add_metric([one.name], one.status == "ready")
        requests = _gauge("requests_under_way", "In any stage.")
        media = _counter("media", "Pictures and sounds, by whether they were cached.", "cache")
        for model, driver in self.drivers.items():
            requests.add_metric([model], driver.requests)
            media.add_metric([model, "hit"], driver.encodings.hits)
            media.add_metric([model, "miss"], driver.encodings.misses)
        yield from (ready, requests, media, *self._replicas(), *self._decoders())

    def _replicas(self) -> Iterator[Metric]:
        labels = ("component", "replica", "backend", "device")
        ready = _gauge("replica_ready", "1 for each replica that takes work.", *labels)
        losses = _counter("replicas_lost", "Dead or stuck.", "component")
        for model, driver in self.drivers.items():
            for name, pool in driver.pools.items():
                losses.add_metric([model, name], pool.losses)
                for member in pool.members:
                    engine = member.description["backend"], member.description["device"]
                    ready.add_metric([model, name, member.name, *engine], 1)
        yield from (ready, losses)

    def _decoders(self) -> Iterator[Metric]:
        sequences = _gauge("sequences", "Running, or waiting in the queue.", "replica", "state")
        pages = _gauge("kv_pages", "Held by sequences, cached or free.", "replica", "state")
        preemptions = _counter("preemptions", "Sequences that gave up their pages.", "replica")
        for model, driver in self.drivers.items():
            for member in driver.pools[driver.spec.decoder_name].members:
                for state in ("running", "waiting"):
                    sequences.add_metric([model, member.name, state], member.stats[state])
                for state in ("held", "cached", "free"):
                    pages.add_metric([model, member.name, state], member.stats[f"pages_{state}"])
                preemptions.add_metric([model, member.name], member.stats["preemptions"])
        yield from (sequences, pages, preemptions)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"greenroom_{name}", text, labels=["model", *labels])


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"greenroom_{name}", text, labels=["model", *labels])
