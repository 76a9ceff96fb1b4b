"""A package's decoder, and the components that feed it on every step, as one plan."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from greenroom.kernels import plan
from greenroom.kernels.draw import PICK_WIDTH
from greenroom.kernels.plan import Constant, Op, Plan, Rows, reads, redirect
from greenroom.pipeline.backends.native.compile.compiler import compile
from greenroom.pipeline.backends.native.compile.rules.node import Tape
from greenroom.pipeline.backends.native.compile.values import (
    MAX_EXACT_INTEGER,
    Past,
    PerToken,
    Probed,
    Value,
    probes_for,
)
from greenroom.pipeline.backends.native.compile.walk import per_token_input
from greenroom.pipeline.backends.native.compile.weights.adapters import adapted
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Component, PipelineSpec

# The names of a decoder plan's own inputs and outputs. Routed inputs go by their ports.
AXES, LOGITS, PICKS = "<positions on several axes>", "<logits>", "<picks>"
IS_LONG = "<whether the sequence is long>"
HIDDEN, GIVEN_HIDDEN = "<final rows>", "<final rows that it goes on from>"

_INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class DecoderPlan:
    plan: Plan
    embeds_tokens: bool
    context: int  # as far as its tables of positions reach
    axes_port: str | None = None  # where a chunk's extras have the values of AXES
    # For each of the plan's frames: its tensor's shape, whose last axis but one counts the frames.
    frame_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    last_keys_port: str | None = None  # where a chunk's extras have the last key of each row
    is_long_port: str | None = None  # and the values of IS_LONG
    hidden_port: str | None = None  # and of GIVEN_HIDDEN. Then only wanted rows give HIDDEN
    queries: Sequence[str] = ()  # the outputs that an alignment needs, by their names in the graph


def lower_decoder(
    spec: PipelineSpec,
    *,
    with_embedding: bool,
    quantising: bool = False,
    with_hidden: bool = False,
    lender: Component | None = None,
) -> DecoderPlan:
    """With `with_embedding`, the every-step components join the plan if they can be lowered.

    With `with_hidden` it gives its final rows too. It shares the weights that a `lender` also has.
    """
    decoder, io = spec.decoder, spec.io
    if spec.vocab_size > MAX_EXACT_INTEGER:
        raise DeclinedError(f"vocabularies go up to {MAX_EXACT_INTEGER:,} tokens")
    tokens, positions = PerToken.new((), _INT64), PerToken.new((), _INT64)
    routed = {p: per_token_input(p, decoder.inputs[p]) for p in spec.per_token_inputs(decoder)}
    axes = (
        PerToken.new((), _INT64, lead=(spec.position_axes, 1)) if spec.position_axes > 1 else None
    )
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
        values[io.positions] = axes or positions
    own_inputs = {AXES: axes.rows} if axes else {}
    if io.is_long:
        values[io.is_long] = is_long = PerToken.new((), np.dtype(bool))
        own_inputs[IS_LONG] = is_long.rows
    if port := io.hidden_input:
        values[port] = given = per_token_input(port, decoder.inputs[port])
        own_inputs[GIVEN_HIDDEN] = given.rows
    if io.mask:
        dtype = decoder.inputs[io.mask].dtype
        values[io.mask] = Probed(tuple(np.ones((1, probe.total), dtype) for probe in tape.probes))
    if io.last_keys:
        dtype = decoder.inputs[io.last_keys].dtype
        values[io.last_keys] = Probed(tuple(p.last_keys[None].astype(dtype) for p in tape.probes))
    graph, other = Graph(decoder.path), Graph(lender.path) if lender else None
    outputs = [io.logits, io.hidden] if with_hidden and io.hidden else [io.logits]
    compiled = compile(
        graph, values, [*outputs, *io.queries], tape, quantising=quantising, lender=other
    )
    compiled.refuse_running_sums()
    queries = {name: compiled.outputs[name].rows for name in io.queries}
    if spec.adapters:
        from greenroom.pipeline.adapters.changes import changes_to  # it imports the converter

        changes = changes_to(graph, spec.adapters)
        compiled = replace(compiled, ops=tuple(adapted(compiled.ops, tape.results, changes)))
    hidden = {HIDDEN: compiled.outputs[outputs[1]].rows} if outputs[1:] else {}
    logits = compiled.outputs[io.logits].rows
    if logits.width != spec.vocab_size or logits.buffer in tape.frames:
        raise DeclinedError(f"it does not compute {spec.vocab_size} logits for each token")
    context = min([spec.context, *_position_tables(compiled.ops, [positions, axes or positions])])

    fed, inputs = Rows.new(3), {port: value.rows for port, value in routed.items()}
    embed: list[Op] = []
    if embedding := with_embedding and routed and _lower_embedding(spec, tokens):
        embed, embedded = embedding
        inputs = {port: Rows.new(rows.width) for port, rows in inputs.items()}
        is_supplied = fed.columns(2, 1)
        embed += [
            plan.Map("where", (is_supplied, inputs[port], embedded[port]), value.rows)
            for port, value in routed.items()
        ]
    moved = {tokens.rows.buffer: fed.columns(0, 1), positions.rows.buffer: fed.columns(1, 1)}
    ops = [redirect(_with_imposed_window(op, spec), moved) for op in compiled.ops]
    prime, ops = _split_off(ops, [value.rows for value in frames.values()])
    drawn, picks = Rows.new(1), Rows.new(PICK_WIDTH)
    banned = tuple(spec.placeholders.values())
    body, head = _split_head(
        [*ops, plan.Sample(logits, banned, drawn), plan.Score(logits, drawn, picks)],
        whole=[*queries.values(), *(() if io.hidden_input else hidden.values())],
    )

    result = Plan(
        inputs=inputs | own_inputs,
        outputs={LOGITS: reads(head[-1])[0], PICKS: picks} | hidden | queries,
        frames={name: value.rows for name, value in frames.items()},
        prime=tuple(prime),
        embed=(plan.Feed(fed), *(redirect(op, moved) for op in embed)),
        body=tuple(body),
        head=tuple(head),
    )
    axes_port, ports = io.positions if axes else None, (io.last_keys, io.is_long, io.hidden_input)
    return DecoderPlan(result, bool(embed), context, axes_port, shapes, *ports, io.queries)


def _split_head(ops: Sequence[Op], whole: Sequence[Rows]) -> tuple[Sequence[Op], Sequence[Op]]:
    """After the last layer that keeps state, and after `whole`, only the wanted rows go on.

    Layers that attend to an earlier one's KV keep none, so the rest of a prompt skips them.
    """
    appended = {op.out for op in ops if isinstance(op, plan.AppendKV)}

    def needs_all(op: Op) -> bool:
        if any(op.out.buffer is rows.buffer for rows in whole):
            return True
        return op.q in appended if isinstance(op, plan.Attend) else isinstance(op, plan.Recurrent)

    start = max((i for i, op in enumerate(ops) if needs_all(op)), default=-1) + 1
    body, head = ops[:start], ops[start:]
    own = {op.out.buffer for op in head}
    needed = (rows.buffer for op in head for rows in reads(op) if rows.buffer not in own)
    taken = {buffer: Rows.new(buffer.width) for buffer in needed}
    takes = [plan.Take(Rows(buffer, 0, buffer.width), out) for buffer, out in taken.items()]
    return body, [*takes, *(redirect(op, taken) for op in head)]


def _position_tables(ops: Sequence[Op], positions: Sequence[PerToken]) -> Iterator[int]:
    """The length of each table that is read by position."""
    indices = {value.rows.buffer for value in positions}
    return (op.shape[0] for op in ops if isinstance(op, plan.Gather) and op.index.buffer in indices)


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


def _with_imposed_window(op: Op, spec: PipelineSpec) -> Op:
    if isinstance(op, plan.Attend) and spec.io.window and not op.cache.length:
        return replace(op, window=spec.io.window, sinks=spec.io.sinks)
    return op


def _lower_embedding(
    spec: PipelineSpec, tokens: PerToken
) -> tuple[list[Op], dict[str, Rows]] | None:
    """What computes the decoder's routed inputs for a generated token, and those by port."""
    if spec.held_inputs:
        return None
    ops: list[Op] = []
    computed: dict[str, PerToken] = {}
    try:
        for component in spec.step_components:
            inputs = _step_inputs(spec, component, tokens, computed)
            compiled = compile(Graph(component.path), inputs, component.outputs)
            computed |= {component.endpoint(port): x for port, x in compiled.outputs.items()}
            ops += compiled.ops
    except (DeclinedError, plan.PlanError):
        return None
    decoder, edges = spec.decoder, spec.edges
    return ops, {
        p: computed[edges[decoder.endpoint(p)]].rows for p in spec.per_token_inputs(decoder)
    }


def _step_inputs(
    spec: PipelineSpec, component: Component, tokens: PerToken, computed: Mapping[str, PerToken]
) -> dict[str, Value]:
    values: dict[str, Value] = {component.token_input: tokens} if component.token_input else {}
    for port in spec.data_inputs(component):
        endpoint = component.endpoint(port)
        source = computed.get(spec.edges.get(endpoint, ""))
        values[port] = source or Constant(f"absent {endpoint}", spec.resolve(endpoint, {}))
    return values
