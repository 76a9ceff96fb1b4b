"""The chosen back end beside plain ONNX Runtime, both fed the tokens that the latter chooses."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.backends.ort.session import OrtSession
from greenroom.pipeline.backends.seams import (
    ComponentSession,
    Engine,
    PipelineDecoderComponent,
)
from greenroom.pipeline.backends.select import open_decoder, open_session
from greenroom.pipeline.backends.track import Track, longest_track
from greenroom.pipeline.decode.inputs import (
    LocalSource,
    SequenceInputs,
    components_to_run,
    join_parts,
    routed_outputs,
)
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spans import around
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.builder import Prompt
from greenroom.pipeline.prompt.room import Room
from greenroom.pipeline.verify.plain import PlainDecoder

Sessions = Mapping[str, ComponentSession]

# By precision: a step's largest KL divergence, and the largest lead that rounding may overturn.
_TOLERANCES = {"f32": (1e-4, 0.01), "auto": (0.02, 0.25), "int8": (0.05, 0.5), "int4": (2.0, 4.0)}


@dataclass(frozen=True)
class Comparison:
    engine: Engine
    steps: int
    agreements: int  # steps with the same likeliest token
    mean_kl: float
    max_kl: float
    captured_steps: int
    capture_changed: bool | None  # None if nothing was captured
    problems: list[str]


def compare(spec: PipelineSpec, options: EngineOptions, prompt: Prompt, steps: int) -> Comparison:
    others = [component for component in spec.order if component is not spec.decoder]
    decoder = open_decoder(spec, options).component
    room = longest_track(decoder)
    Room(decoder.limits.context, room).check(len(prompt.input_ids))
    steps = min(steps, room - len(prompt.input_ids))

    plain = {c.name: OrtSession(Graph(c.path), threads=options.thread_count) for c in spec.order}
    tokens, expected = _reference(spec, plain, prompt, steps)
    del plain
    chosen = {c.name: open_session(spec, c, options).component for c in others}
    inputs = _inputs(spec, chosen, prompt)
    if not decoder.embeds_tokens:
        inputs.generated = [LocalSource(spec, chosen)(token, inputs.held) for token in tokens[:-1]]
    found, captured = _follow(decoder, prompt.input_ids, tokens, inputs)
    capture_changed = None
    if captured:
        del decoder
        decoder = open_decoder(spec, options.model_copy(update={"capture": False})).component
        eager, _ = _follow(decoder, prompt.input_ids, tokens, inputs)
        capture_changed = bool((eager.argmax(axis=1) != found.argmax(axis=1)).any())

    kl = np.array(list(map(_divergence, expected, found)))
    overturned_lead = expected.max(axis=1) - expected[np.arange(steps), found.argmax(axis=1)]
    tolerance = _TOLERANCES[options.for_component(spec.decoder_name).precision]
    is_coarser = options.kv_precision == "int8"
    max_kl, max_lead = max(tolerance, _TOLERANCES["int8"]) if is_coarser else tolerance
    should_capture = decoder.engine.backend == "native" and options.capture and steps > 1
    checks = {
        f"a step's KL divergence is above {max_kl}": not kl.max() <= max_kl,
        f"a token that leads by more than {max_lead} lost": overturned_lead.max() > max_lead,
        "capture changed a token": capture_changed,
        "native captured nothing": should_capture and not captured,
    }
    return Comparison(
        engine=decoder.engine,
        steps=steps,
        agreements=int((found.argmax(axis=1) == expected.argmax(axis=1)).sum()),
        mean_kl=float(kl.mean()),
        max_kl=float(kl.max()),
        captured_steps=captured,
        capture_changed=capture_changed,
        problems=[problem for problem, is_present in checks.items() if is_present],
    )


def _inputs(spec: PipelineSpec, sessions: Sessions, prompt: Prompt) -> SequenceInputs:
    """What the driver does for a prompt, with no actors."""
    parts = (
        routed_outputs(spec, media.encoder, sessions[media.encoder.name].run(feeds))
        for media in prompt.media
        for feeds in media.feeds()
    )
    known = join_parts(spec, parts) | prompt.tensors
    for component in components_to_run(spec, prompt):
        outputs = sessions[component.name].run(spec.feeds(component, prompt.embedded_ids, known))
        known |= routed_outputs(spec, component, outputs)
    return SequenceInputs(spec, known, prompt.input_ids, prompt.positions)


def _reference(
    spec: PipelineSpec, sessions: Mapping[str, OrtSession], prompt: Prompt, steps: int
) -> tuple[list[int], Array]:
    inputs, embed = _inputs(spec, sessions, prompt), LocalSource(spec, sessions)
    tokens, logits = list(prompt.input_ids), []
    decoder, start = PlainDecoder(spec, sessions[spec.decoder_name]), 0
    for _ in range(steps):
        if not spec.io.kv and not spec.io.state:  # it remembers nothing
            decoder, start = PlainDecoder(spec, sessions[spec.decoder_name]), 0
        logits.append(decoder.step(tokens[start:], inputs.extras(start, len(tokens))))
        allowed = logits[-1].copy()
        allowed[list(spec.placeholders.values())] = -np.inf
        start = len(tokens)
        tokens.append(int(allowed.argmax()))
        inputs.generated.append(embed(tokens[-1], inputs.held))
    return tokens[len(prompt.input_ids) :], np.stack(logits)


def _follow(
    decoder: PipelineDecoderComponent, prompt: list[int], answer: list[int], inputs: SequenceInputs
) -> tuple[Array, int]:
    """The logits before each token of the answer, and how many steps were captured."""
    tokens = prompt + answer
    track = Track(decoder, 0, len(tokens) - 1)
    splits = (around(inputs.spans, cut) for cut in range(0, len(prompt), decoder.limits.chunk))
    ends = {end for span in splits for end in (span.start, span.stop)}
    cuts = sorted({*ends, *range(len(prompt), len(tokens))})
    logits, captured = [], 0
    for start, end in pairwise(cuts):
        first = start if decoder.use_kv else 0
        outcome = decoder.step([track.chunk(tokens, first, end, inputs.extras(first, end))])
        captured += outcome.was_captured and start >= len(prompt)
        logits.append(decoder.logits()[-1])
    return np.stack(logits[-len(answer) :]), captured


def _divergence(expected: Array, found: Array) -> float:
    p, q = (row - np.logaddexp.reduce(row) for row in (expected.astype(float), found.astype(float)))
    possible = p > -np.inf
    return float(np.maximum(0, np.exp(p[possible]) @ (p[possible] - q[possible])))
