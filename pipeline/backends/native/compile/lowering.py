"""A package's decoder, and the components that feed it on every step, as one plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from greenroom.kernels import plan
from greenroom.kernels.plan import Constant, Op, Plan, Rows, reads
from greenroom.pipeline.backends.native.compile.fusion import fuse
from greenroom.pipeline.backends.native.compile.rules.node import Tape
from greenroom.pipeline.backends.native.compile.values import (
    MAX_EXACT_INTEGER,
    Past,
    PerToken,
    Probed,
    Value,
    probes_for,
)
from greenroom.pipeline.backends.native.compile.walk import Lowering, per_token_input
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Component, PipelineSpec

# The names of a decoder plan's own inputs and outputs. Routed inputs go by their ports.
TOKENS, POSITIONS, AXES = "<tokens>", "<positions>", "<positions on several axes>"
LOGITS, DRAWN = "<logits>", "<drawn>"

_INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class DecoderPlan:
    plan: Plan
    embeds_tokens: bool
    axes_port: str | None = None  # where a chunk's extras have the values of AXES
    # For each of the plan's frames: its tensor's shape, whose last axis but one counts the frames.
    frame_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


def lower_decoder(
    spec: PipelineSpec, *, with_embedding: bool, quantising: bool = False
) -> DecoderPlan:
    """With `with_embedding`, the every-step components join the plan if they can be lowered."""
    decoder, io = spec.decoder, spec.io
    if spec.vocab_size > MAX_EXACT_INTEGER:
        raise DeclinedError(f"vocabularies go up to {MAX_EXACT_INTEGER:,} tokens")
    tokens, positions = PerToken.new((), _INT64), PerToken.new((), _INT64)
    routed = {p: per_token_input(p, decoder.inputs[p]) for p in spec.per_token_inputs(decoder)}
    inputs = {TOKENS: tokens, POSITIONS: positions, **routed}
    if spec.position_axes > 1:
        inputs[AXES] = PerToken.new((), _INT64, lead=(spec.position_axes, 1))
    shapes = _frame_shapes(spec)
    frames = {
        port: PerToken.new(shape[-1:], decoder.inputs[port].dtype, lead=shape[:-2])
        for port, shape in shapes.items()
    }
    counts = {frames[port].rows.buffer: shape[-2] for port, shape in shapes.items()}
    tape = Tape(probes_for(spec.context), positions, counts)

    values: dict[str, Value] = {**_carried_inputs(spec), **routed, **frames}
    if decoder.token_input:
        values[decoder.token_input] = tokens
    if io.positions:
        values[io.positions] = inputs.get(AXES, positions)
    if io.mask:
        dtype = decoder.inputs[io.mask].dtype
        values[io.mask] = Probed(tuple(np.ones((1, probe.total), dtype) for probe in tape.probes))
    logits = Lowering(Graph(decoder.path), values, tape).outputs([io.logits])[io.logits].rows
    if logits.width != spec.vocab_size or logits.buffer in tape.frames:
        raise DeclinedError(f"it does not compute {spec.vocab_size} logits for each token")

    stored = [op.out for op in tape.ops if isinstance(op, plan.AppendKV) and op.cache.length]
    ops = [_adapt(op, spec) for op in fuse(tape.ops, [logits, *stored], quantising=quantising)]
    prime, ops = _split_off(ops, [value.rows for value in frames.values()])
    drawn = Rows.new(1)
    ops.append(plan.Sample(logits, tuple(spec.placeholders.values()), drawn))
    # Once no row depends on another, most rows can stop.
    mixing = (i for i, op in enumerate(ops) if isinstance(op, plan.Attend | plan.Recurrent))
    head_start = max(mixing, default=-1) + 1

    embed = _lower_embedding(spec, tokens, routed) if with_embedding and routed else None
    result = Plan(
        inputs={name: value.rows for name, value in inputs.items()},
        outputs={LOGITS: logits, DRAWN: drawn},
        frames={name: value.rows for name, value in frames.items()},
        prime=tuple(prime),
        embed=tuple(embed or ()),
        body=tuple(ops[:head_start]),
        head=tuple(ops[head_start:]),
    )
    return DecoderPlan(result, embed is not None, io.positions if AXES in inputs else None, shapes)


def _carried_inputs(spec: PipelineSpec) -> dict[str, Past]:
    ports, io, pasts = spec.decoder.inputs, spec.io, {}
    for past, present in io.kv.items():
        _, heads, _, size = ports[past].shape or ()
        pasts[past] = Past(present, (heads, None, size or io.head_size))
    for past, present in io.state.items():
        pasts[past] = Past(present, (ports[past].shape or ())[1:])
    return pasts


def _frame_shapes(spec: PipelineSpec) -> dict[str, tuple[int, ...]]:
    """The decoder's inputs that last a whole request: an encoder's output, or cross KV."""
    shapes = {}
    for name, port in spec.decoder.inputs.items():
        if (endpoint := spec.decoder.endpoint(name)) in spec.held_inputs:
            source = spec.port(spec.edges.get(endpoint, ""), output=True) or port
            both = zip(port.shape or (), source.shape or port.shape or (), strict=True)
            sizes = [ours or theirs or 0 for ours, theirs in both][1:]
            if len(sizes) < 2 or not all(sizes):
                raise DeclinedError(f"the input {name!r} is {port}, not a fixed number of frames")
            shapes[name] = (1, *sizes)
    if len({shape[-2] for shape in shapes.values()}) > 1:
        raise DeclinedError("its cross inputs differ in length")
    return shapes


def _split_off(ops: Sequence[Op], sources: Sequence[Rows]) -> tuple[list[Op], list[Op]]:
    """The operations whose rows derive from `sources`, and the others."""
    derived = {rows.buffer for rows in sources}
    for op in ops:
        if any(rows.buffer in derived for rows in reads(op)):
            derived.add(op.out.buffer)
    own = [op for op in ops if op.out.buffer in derived]
    if any(isinstance(op, plan.Attend | plan.Recurrent) for op in own):
        raise DeclinedError("it runs a layer over the encoder's frames")
    return own, [op for op in ops if op.out.buffer not in derived]


def _adapt(op: Op, spec: PipelineSpec) -> Op:
    if isinstance(op, plan.CumSum):
        raise DeclinedError("a CumSum over tokens would need state between steps")
    if isinstance(op, plan.Attend) and spec.io.window and not op.cache.length:
        return replace(op, window=spec.io.window, sinks=spec.io.sinks)
    return op


def _lower_embedding(
    spec: PipelineSpec, tokens: PerToken, routed: Mapping[str, PerToken]
) -> list[Op] | None:
    """Operations that fill the decoder's routed inputs for a generated token."""
    if spec.held_inputs:
        return None
    ops: list[Op] = []
    computed: dict[str, PerToken] = {}
    try:
        for component in spec.step_components:
            lowering = Lowering(
                Graph(component.path), _step_inputs(spec, component, tokens, computed)
            )
            outputs = lowering.outputs(component.outputs)
            computed |= {component.endpoint(port): value for port, value in outputs.items()}
            ops += lowering.tape.ops
        sources = {port: computed[spec.edges[spec.decoder.endpoint(port)]].rows for port in routed}
        copies = [plan.Map("copy", (sources[port],), value.rows) for port, value in routed.items()]
    except (DeclinedError, plan.PlanError):
        return None
    return [*fuse(ops, list(sources.values())), *copies]


def _step_inputs(
    spec: PipelineSpec, component: Component, tokens: PerToken, computed: Mapping[str, PerToken]
) -> dict[str, Value]:
    values: dict[str, Value] = {component.token_input: tokens} if component.token_input else {}
    for port in spec.data_inputs(component):
        endpoint = component.endpoint(port)
        source = computed.get(spec.edges.get(endpoint, ""))
        values[port] = source or Constant(f"absent {endpoint}", spec.resolve(endpoint, {}))
    return values
