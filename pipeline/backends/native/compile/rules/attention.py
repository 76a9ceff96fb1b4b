"""Attention as one node. Each operator's rule finds its keys in one of three places:

- in a past that the node extends, which becomes a paged cache;
- in the cache of an earlier layer;
- in an encoder's frames, which are stored once for a request.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels import plan
from greenroom.kernels.plan import Cache, Constant, Norm, Rows, require
from greenroom.pipeline.backends.native.compile.rules import arithmetic
from greenroom.pipeline.backends.native.compile.rules.masks import Reach, reach_of
from greenroom.pipeline.backends.native.compile.rules.node import (
    Input,
    Node,
    expect,
    fixed_inputs,
    vector,
)
from greenroom.pipeline.backends.native.compile.rules.rotary import look_up
from greenroom.pipeline.backends.native.compile.values import Outside, PerToken, Probed, Stored
from greenroom.pipeline.package.graph import window_of


def standard(node: Node, *inputs: Input) -> list[Input]:
    query, key, value, mask, *past = fixed_inputs(inputs, 6, "past_value")
    is_causal = node.settings(is_causal=[0, 1])["is_causal"]
    node.settings(left_window_size=[-1], right_window_size=[-1])
    heads = node.attributes.get("q_num_heads"), node.attributes.get("kv_num_heads")
    query = expect(query, PerToken, "Q")
    out, *present = _any_attention(node, query, key, value, past, mask, heads, is_causal=is_causal)
    return [replace(query, rows=out.rows), *present]


def multi_head(node: Node, *inputs: Input) -> list[Input]:
    query, key, value, bias, padding, mask, *past = fixed_inputs(inputs, 8, "past_value")
    require(not (bias or padding), "bias and key_padding_mask are not supported")
    is_causal = node.settings(unidirectional=[0, 1])["unidirectional"]
    heads, query = (node.attributes["num_heads"],) * 2, vector(query, "Q")
    return [*_any_attention(node, query, key, value, past, mask, heads, is_causal=is_causal)]


def projecting(node: Node, *inputs: Input) -> list[Input]:
    """Microsoft's Attention, which has the product that gives Q, K and V inside it."""
    x, weight, bias = fixed_inputs(inputs, 3, "the bias")
    node.settings(unidirectional=[0], do_rotary=[0])
    require(len(set(node.attributes.get("qkv_hidden_sizes", []))) <= 1, "V's heads are not K's")
    [product] = arithmetic.matmul(node, x, weight)
    qkv = arithmetic.apply("add", node, product, bias) if bias else vector(product, "QKV")
    heads = node.attributes["num_heads"]
    q, k, v = map(qkv.holding, _separate_qkv(qkv.rows, None, None, heads, heads))
    return [_any_attention(node, q, k, v, [None] * 2, None, (heads, heads), is_causal=False)[0]]


def _any_attention(
    node: Node,
    query: PerToken,
    key: Input,
    value: Input,
    past: Sequence[Input],
    mask: Input,
    heads: tuple[int | None, int | None],
    *,
    is_causal: bool,
) -> tuple[PerToken, Input, Input]:
    q, size = query.rows, _head_size(query, heads[0])
    if isinstance(key, Stored) and not node.tape.borders:
        # With no past of its own, the operator's causality would count from the first key.
        require(not (is_causal or any(past)), "it is causal over another layer's KV")
        cache = _shared_cache(key, value, ("bhts", "btw"))
    else:
        key, value = expect(key, PerToken, "K"), expect(value, PerToken, "V")
        require(_head_size(key, heads[1]) == _head_size(value, heads[1]), "V's heads are not K's")
        k, v, frames = key.rows, value.rows, node.tape.frames.get(key.rows.buffer)
        cache = Cache(k.width // _head_size(key, heads[1]), _head_size(key, heads[1]), frames)
        if borders := node.tape.borders:
            require(not (is_causal or any(past)), "it is causal")
            borders.masks[cache] = expect(mask, Outside, "the mask").name if mask else None
            q = node.emit(plan.AppendKV(q, k, v, cache, Rows.new(q.width)))
        elif frames:
            require(
                not (mask or is_causal or any(past)), "it masks or extends the encoder's frames"
            )
            node.emit(plan.AppendKV(k, k, v, cache, Rows.new(k.width)))  # nothing reads its queries
        else:
            q = _extend(node, cache, past, q, k, v)
    require(size == cache.head_size, "Q does not fit its heads")
    sees_frames = cache.length or node.tape.borders
    reach = Reach() if sees_frames else reach_of(node.tape.probes, mask, is_causal=is_causal)
    return _attend(node, query, q, cache, reach)


def _head_size(x: PerToken, heads: int | None) -> int:
    """Of [batch, tokens, heads * size] or [batch, heads, tokens, size]."""
    require(x.fold == len(x.dims) == 1 and x.lead[:1] == (1,), "an input is not made of heads")
    if len(x.lead) == 2:
        return x.dims[0]
    size, rest = divmod(x.rows.width, operator.index(heads or 0))
    require(size > 0 and not rest, "an input does not fit its heads")
    return size


def group_query(node: Node, *inputs: Input) -> list[Input]:
    query, key, value, *past, last, total, cos, sin, positions, mask = fixed_inputs(
        inputs[:11], 11, ""
    )
    sinks, *kv_scales, q_norm, k_norm = fixed_inputs(inputs[11:], 5, "the heads' norms")
    require(not any(kv_scales), "quantised KV is not supported")
    settings = node.settings(
        smooth_softmax=[-1, 0, 1],
        sliding_window_cache=[0, 1],  # only how the operator would lay out its cache
        causal=[1, 0],
        do_rotary=[0, 1],
        rotary_interleaved=[0, 1],
    )
    _require_length(node, last, -1, "seqlens_k")
    _require_length(node, total, 0, "the total")
    query = vector(query, "Q")
    heads, kv_heads = (operator.index(node.attributes[n]) for n in ("num_heads", "kv_num_heads"))

    def prepare(rows: Rows, which: str) -> Rows:
        if weight := q_norm if which == "q" else k_norm:
            shared = node.attributes.get("qk_norm_epsilon", 1e-6)
            epsilon = node.attributes.get(f"{which}_norm_epsilon", shared)
            norm = Norm(expect(weight, Constant, "a head's norm"), epsilon)
            rows = node.emit(plan.Normalize(rows, norm, Rows.new(rows.width)))
        if not settings["do_rotary"]:
            return rows
        index = expect(positions or node.tape.positions, PerToken, "position_ids").rows
        waves = look_up(node, cos, index), look_up(node, sin, index)
        out, interleaved = Rows.new(rows.width), bool(settings["rotary_interleaved"])
        return node.emit(plan.Rotate(rows, *waves, cache.head_size, out, interleaved))

    if isinstance(past[0], Stored):
        is_empty = all(isinstance(x, Constant) and not x.array.size for x in (key, value))
        require(is_empty, "it adds to another layer's KV")
        cache = _shared_cache(past[0], past[1], ("bhts",))
        q = prepare(query.rows, "q")
    else:
        q, k, v = _separate_qkv(query.rows, key, value, heads, kv_heads)
        cache = Cache(kv_heads, k.width // kv_heads)
        require(q.width == heads * cache.head_size, "Q does not fit its heads")
        q = _extend(node, cache, past, prepare(q, "q"), prepare(k, "k"), v)
    require((q.width, cache.heads) == (heads * cache.head_size, kv_heads), "bad numbers of heads")

    size = node.attributes.get("local_window_size", -1)
    require(size == -1 or 0 < size < 2**31, f"local_window_size={size} is not supported")
    reach = Reach(is_causal=True)
    if mask or not settings["causal"]:
        reach = reach_of(node.tape.probes, mask, is_causal=settings["causal"])
    window = min(filter(None, (reach.window, window_of(node.attributes))), default=None)
    if not sinks and settings["smooth_softmax"] == 1:
        sinks = Constant(None, np.zeros(heads, np.float32))
    sink_scores = expect(sinks, Constant, "head_sink") if sinks else None
    return [*_attend(node, query, q, cache, reach._replace(window=window), sink_scores)]


def _require_length(node: Node, value: Input, offset: int, role: str) -> None:
    found = [sample.ravel().tolist() for sample in expect(value, Probed, role).samples]
    require(found == [[p.total + offset] for p in node.tape.probes], f"{role} is not the length")


def _separate_qkv(q: Rows, key: Input, value: Input, heads: int, kv_heads: int) -> list[Rows]:
    if key or value:
        return [q, vector(key, "K").rows, vector(value, "V").rows]
    size, rest = divmod(q.width, heads + 2 * kv_heads)
    require(not rest, "the packed QKV does not fit its heads")
    spans = [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
    return [q.columns(first * size, count * size) for first, count in spans]


def _shared_cache(key: Stored, value: Input, layouts: Sequence[str]) -> Cache:
    is_whole = key.half == "key" and key.axes in layouts and value == replace(key, half="value")
    require(is_whole, "its K and V are not one layer's")
    return key.cache


def _extend(node: Node, cache: Cache, past: Sequence[Input], q: Rows, k: Rows, v: Rows) -> Rows:
    """Append to the cache. Returns the queries."""
    for output, half in enumerate(past, start=1):
        node.continues(half, output)
    return node.emit(plan.AppendKV(q, k, v, cache, Rows.new(q.width)))


def _attend(
    node: Node,
    query: PerToken,
    q: Rows,
    cache: Cache,
    reach: Reach,
    sink_scores: Constant | None = None,
) -> tuple[PerToken, Input, Input]:
    scale = node.attributes.get("scale") or cache.head_size**-0.5
    settings = {"softcap": node.attributes.get("softcap", 0), **reach._asdict()}
    out = node.emit(
        plan.Attend(q, cache, scale, Rows.new(q.width), **settings, sink_scores=sink_scores)
    )
    return query.holding(out), Stored(cache, "key"), Stored(cache, "value")
