"""Hybrid, mixture-of-experts, Gemma-like and Whisper-like decoders on `native`."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import greenroom
from greenroom.kernels import plan as ops
from greenroom.kernels.reference.target import ReferenceTarget
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.backends.native.compile.weights.precision import at_precision
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.seams import DeclinedError, Limits
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.reader import read_package
from support.architectures import (
    ARCHITECTURES,
    CLAMPED,
    CONTEXT,
    EXPERTS,
    GROUPED,
    MASKED,
    VOCABULARY,
    Decoder,
    cross_inputs,
    plain_logits,
    sound,
    write,
)
from support.pipelines import stats, together
from support.seam import Sequence, open_decoder, step

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    return {n: write(tmp_path_factory.mktemp("p"), *layers) for n, layers in ARCHITECTURES.items()}


def lower(folder):
    return lower_decoder(read_package(folder), with_embedding=True)


def on_numpy(folder, **limits):
    limits = Limits(**{"context": CONTEXT, "chunk": 32, "pages": 32} | limits)
    return NativeDecoder(lower(folder), ReferenceTarget(), limits, capture=True)


def on_cpu(folder, **options):
    return open_decoder(folder, "native", prefill_chunk=32, **options)


@pytest.mark.parametrize("opened", [on_numpy, on_cpu])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_chunks_and_steps_give_the_logits_of_plain_onnx_runtime(packages, name, opened):
    cross = cross_inputs(packages[name], sound(0))
    logits = Sequence(opened(packages[name]), lambda _: cross).feed(TOKENS, [31, 1, 1, 2, 30, 1])
    np.testing.assert_allclose(logits, plain_logits(packages[name], TOKENS, **cross), 0, 3e-4)


@pytest.mark.parametrize("fusion", [0, 2], ids=["apart", "halves"])
def test_each_layout_of_gate_and_up_equals_the_interleaved_one(tmp_path, fusion):
    """That is the only one which ONNX Runtime runs on the CPU."""
    folder = write(tmp_path / "ours", GROUPED, partial(CLAMPED, swiglu_fusion=fusion))
    expected = plain_logits(write(tmp_path / "theirs", GROUPED, CLAMPED), TOKENS[:20])
    np.testing.assert_allclose(Sequence(on_cpu(folder)).feed(TOKENS[:20]), expected, 0, 3e-4)


@pytest.mark.parametrize("name", ["hybrid", "rotary in sections", "computed rotary on axes"])
def test_each_rotary_pair_follows_its_own_axis(packages, name):
    axes = np.random.default_rng(1).integers(0, CONTEXT, (3, 1, 20))
    sequence, logits = Sequence(on_cpu(packages[name])), []
    for start, end in [(0, 18), (18, 19), (19, 20)]:
        extras = {"position_ids": axes[..., start:end]}
        chunk = replace(sequence.chunk(TOKENS[start:end]), extras=extras)
        logits.append(step(sequence.decoder, chunk))
    expected = plain_logits(packages[name], TOKENS[:20], position_ids=axes)
    np.testing.assert_allclose(np.concatenate(logits), expected, 0, 3e-4)


@pytest.mark.parametrize("name", ["hybrid", "experts", "shared KV, by masks", "encoder output"])
async def test_requests_together_give_what_they_give_alone(packages, name):
    def request(number):
        tensors = {"encoder.input_features": sound(number % 3)} if "encoder" in name else None
        settings = {"max_tokens": 50, "temperature": number % 2, "seed": number, "logprobs": 0}
        return {"input_ids": TOKENS[: 1 + 9 * number], "tensors": tensors, **settings}

    def load(**options):
        return greenroom.load(
            packages[name], backend="native", device="cpu", in_process=True, **options
        )

    with load(capture=False, cache=False, threads=1) as pipe:
        alone = [pipe.generate(**request(number)) for number in range(7)]
    for options in ({"prefill_chunk": 7}, {"kv_pages": 6}):
        with load(threads=2, **options) as pipe:
            results = await together(pipe, map(request, range(7)))
            assert bool(stats(pipe)["preemptions"]) == ("kv_pages" in options)
        assert [(r.tokens, r.logprobs) for r in results] == [(r.tokens, r.logprobs) for r in alone]
        assert all(r.captured_steps and not r.eager_steps for r in results)


@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_recurrent_layer_is_six_operations(tmp_path, spelled_out):
    folder = write(tmp_path, partial(Decoder.delta_rule, spelled_out=spelled_out), Decoder.mlp)
    layer = [ops.Linear, ops.Convolve, ops.DeltaRule, ops.Linear, ops.Linear, ops.Linear]
    assert list(map(type, lower(folder).plan.body[1:4] + lower(folder).plan.head[2:6])) == [
        *layer,
        ops.Linear,
    ]


@pytest.mark.parametrize("name", ["hybrid", "computed rotary", "computed rotary on axes"])
def test_rotary_and_the_heads_norms_are_part_of_the_append(packages, name):
    body = lower(packages[name]).plan.body
    [append] = [op for op in body if isinstance(op, ops.AppendKV)]
    assert all((append.cos, append.q_norm, append.k_norm))
    assert not any(isinstance(op, ops.Rotate | ops.Normalize) for op in body)


def test_the_encoders_output_is_projected_once_for_a_request(packages):
    plan = lower(packages["encoder output"]).plan
    assert list(map(type, plan.prime)) == [ops.Linear, ops.AppendKV]
    assert not any(op.cache.length for op in plan.body if isinstance(op, ops.AppendKV))


@pytest.mark.parametrize("window", [1, 2, 38, CONTEXT - 1, CONTEXT])
def test_a_masks_window_is_found_at_any_size(tmp_path, window):
    attend = lower(write(tmp_path, partial(MASKED, window=window))).plan.body[-1]
    assert attend.window == (window if window < CONTEXT else None)


def test_a_decoder_with_no_state_at_all_sees_each_token_once(tmp_path):
    folder = write(tmp_path, Decoder.mlp)
    with greenroom.load(folder, backend="native", device="cpu", in_process=True) as pipe:
        result = pipe.generate(input_ids=TOKENS, max_tokens=4)
    logits = plain_logits(folder, TOKENS + result.tokens[:-1])
    assert result.tokens == logits[-4:].argmax(axis=1).tolist()


def test_tables_of_positions_bound_the_context(packages):
    for name in ("hybrid", "shared KV, by masks", "cross KV"):
        assert on_cpu(packages[name]).limits.context == CONTEXT


def test_a_graph_that_keeps_only_the_last_token_gives_its_logits(tmp_path):
    folder = write(tmp_path, GROUPED, Decoder.mlp, keeps_last=True)
    logits = Sequence(on_cpu(folder)).feed(TOKENS[:9])
    np.testing.assert_allclose(logits[-1:], plain_logits(folder, TOKENS[:9]), 0, 3e-4)


def with_a_hole(graph, age):
    return graph.op("Not", graph.op("Equal", age, 50))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (partial(MASKED, sees=with_a_hole), r"\(Attention\): its mask is neither causal nor"),
        (
            partial(Decoder.delta_rule, update_rule="gated"),
            r"\(LinearAttention\): update_rule=gated",
        ),
        (partial(CLAMPED, swiglu_limit_after_activation=1), r"\(MoE\): swiglu_limit_after_act"),
        (partial(CLAMPED, activation_type="geglu"), r"\(MoE\): only SwiGLU has alpha"),
        (partial(EXPERTS, k=6), r"\(MoE\): k is too large"),
        (partial(EXPERTS, bits=4, normalize_routing_weights=0), r"\(QMoE\): its routing is not"),
        (partial(EXPERTS, bits=4, quant_type="fp4"), r"\(QMoE\): MXFP4 needs weights_prepacked=1"),
        (partial(EXPERTS, bits=2), r"\(QMoE\): 2-bit weights"),
    ],
)
def test_what_has_no_kernel_is_declined_by_name(tmp_path, layer, reason):
    with pytest.raises(DeclinedError, match=f"node '.*' {reason}"):
        lower(write(tmp_path, layer))


@pytest.mark.parametrize("backend", ["native", "ort"])
def test_a_step_over_recurrent_state_can_be_run_again(packages, backend):
    decoder = open_decoder(packages["hybrid"], backend)
    sequence, expected = Sequence(decoder), plain_logits(packages["hybrid"], TOKENS[:9])
    sequence.feed(TOKENS[:5])
    chunk = sequence.chunk(TOKENS[5:9])
    for _ in range(2):
        np.testing.assert_allclose(step(decoder, chunk), expected[5:], 0, 3e-4)


@pytest.mark.parametrize(
    "wild",
    [
        {"pages": {ops.FULL: [-1]}},
        {"pages": {ops.FULL: []}},
        {"states": {}},
        {"states": {1: 999}},
        {"lane": 64},
    ],
    ids=str,
)
def test_a_chunk_outside_the_pools_never_reaches_the_kernels(packages, wild):
    decoder = on_cpu(packages["hybrid"])
    with pytest.raises(ValueError, match=r"not in the pool|past the limits"):
        decoder.step([replace(Sequence(decoder).chunk([1]), **wild)])


def test_a_small_budget_runs_fewer_sequences_at_once(packages):
    plan, target = lower(packages["hybrid"]).plan, ReferenceTarget()
    budget = 200 * target.block_bytes(plan, ops.RECURRENT)
    decoder = on_numpy(packages["hybrid"], pages=None, memory=budget)
    assert 1 < decoder.limits.batch < 34
    assert sum(n * target.block_bytes(plan, group) for group, n in decoder.blocks.items()) < budget


def test_cross_inputs_of_another_length_are_refused(packages):
    extras = {"encoder_hidden_states": sound(0)[:, :7]}
    with pytest.raises(InputError, match=r"is \[1, 7, 64\], not \[1, 45, 64\]"):
        Sequence(on_cpu(packages["encoder output"]), lambda _: extras).feed([1, 2])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_weights_that_were_widened_go_back_to_16_bits(tmp_path, dtype):
    folder = write(tmp_path, GROUPED, EXPERTS, rounded_to=dtype)
    plan = at_precision(lower(folder).plan, "f32")
    assert {product.format for product in plan.products} == {np.dtype(dtype).name}
    logits = Sequence(on_cpu(folder)).feed(TOKENS[:20])
    np.testing.assert_allclose(logits, plain_logits(folder, TOKENS[:20]), 0, 3e-4)


def test_int4_spares_gates_and_routers_of_any_width(tmp_path):
    folder = write(tmp_path, Decoder.delta_rule, partial(EXPERTS, count=64))
    plan = on_cpu(folder, precision="int4").executor.plan
    [rule] = [op for op in plan.ops if isinstance(op, ops.DeltaRule)]
    [choice] = [op for op in plan.ops if isinstance(op, ops.TopK)]
    formats = {op.out.buffer: op.format for op in plan.ops if isinstance(op, ops.Linear)}
    assert {formats[rows.buffer] for rows in (rule.decay, rule.beta, choice.x)} == {"float32"}
    assert "int4" in formats.values()


def test_int8_quantises_experts_and_stays_near(packages):
    folder = packages["experts, not renormalised"]
    plan = at_precision(lower(folder).plan, "int8")
    experts = [op for op in plan.ops if isinstance(op, ops.Experts)]
    assert {product.format for op in experts for product in op.products} == {"int8"}
    logits = Sequence(on_cpu(folder, precision="int8")).feed(TOKENS[:30])
    assert np.median(np.abs(logits - plain_logits(folder, TOKENS[:30]))) < 0.03
