"""The service's Prometheus metrics."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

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

_SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]
_FRESH_STATS_SECONDS = 1  # a replica that takes longer is reported as it last was


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"greenroom_{name}", text, labels, registry=self._registry)

        def seconds(name: str, text: str) -> Histogram:
            buckets = [round(bound, 4) for bound in _SECONDS]
            return Histogram(f"greenroom_{name}", text, registry=self._registry, buckets=buckets)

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

    async def watch(self, pieces: AsyncGenerator[Piece]) -> AsyncGenerator[Piece]:
        arrival, latest = time.perf_counter(), dict[int, float]()
        async with aclosing(pieces):
            async for piece in pieces:
                if count := len(piece.tokens):
                    now = time.perf_counter()
                    if piece.index not in latest:
                        self._first_token.observe(now - arrival)
                    else:
                        for _ in range(count):
                            self._between.observe((now - latest[piece.index]) / count)
                    latest[piece.index] = now
                    self._generated_tokens.inc(count)
                if piece.result:
                    self._count(piece.result)
                yield piece

    def count_response(self, route: str, status: int, trace: Trace) -> None:
        self._requests.labels(route, status).inc()
        self._failovers.inc(trace.failovers)
        for stage, seconds in trace.seconds.items():
            self._stages.labels(stage).inc(seconds)

    async def text(self, driver: Driver) -> bytes:
        members = [member for pool in driver.pools.values() for member in pool.members]
        checks = [asyncio.wait_for(member.check(), _FRESH_STATS_SECONDS) for member in members]
        await asyncio.gather(*checks, return_exceptions=True)
        return generate_latest(self._registry) + generate_latest(_State(driver))

    def _count(self, result: Result) -> None:
        self._prompt_tokens.inc(len(result.input_ids))
        self._cached_tokens.inc(result.cached_tokens)
        self._steps.labels("captured").inc(result.captured_steps)
        self._steps.labels("eager").inc(result.eager_steps)
        self._drafted_tokens.inc(result.drafted_tokens)
        self._accepted_tokens.inc(result.accepted_tokens)


class _State(Collector):
    """How the driver and its replicas stand at this moment."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def collect(self) -> Iterator[Metric]:
        driver, encodings = self._driver, self._driver.encodings
        yield GaugeMetricFamily("greenroom_requests_under_way", "In any stage.", driver.requests)
        media = _counter("media", "Pictures and sounds, by whether they were cached.", "cache")
        media.add_metric(["hit"], encodings.hits)
        media.add_metric(["miss"], encodings.misses)
        yield media
        yield from self._replicas()
        yield from self._decoders()

    def _replicas(self) -> Iterator[Metric]:
        labels = ("component", "replica", "backend", "device")
        ready = _gauge("replica_ready", "1 for each replica that takes work.", *labels)
        losses = _counter("replicas_lost", "Dead or stuck.", "component")
        for name, pool in self._driver.pools.items():
            losses.add_metric([name], pool.losses)
            for member in pool.members:
                engine = member.description["backend"], member.description["device"]
                ready.add_metric([name, member.name, *engine], 1)
        yield from (ready, losses)

    def _decoders(self) -> Iterator[Metric]:
        sequences = _gauge("sequences", "Running, or waiting in the queue.", "replica", "state")
        pages = _gauge("kv_pages", "Held by sequences, cached or free.", "replica", "state")
        preemptions = _counter("preemptions", "Sequences that gave up their pages.", "replica")
        for member in self._driver.pools[self._driver.spec.decoder_name].members:
            stats = member.stats
            held, cached = stats["pages_held"], stats["pages_cached"]
            for state in ("running", "waiting"):
                sequences.add_metric([member.name, state], stats[state])
            pages.add_metric([member.name, "held"], held)
            pages.add_metric([member.name, "cached"], cached)
            pages.add_metric([member.name, "free"], stats["pages_free"])
            preemptions.add_metric([member.name], stats["preemptions"])
        yield from (sequences, pages, preemptions)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"greenroom_{name}", text, labels=labels)


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"greenroom_{name}", text, labels=labels)
