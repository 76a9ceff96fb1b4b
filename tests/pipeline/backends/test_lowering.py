"""What graphs become, and what is declined."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from greenroom.kernels import plan as ops
from greenroom.kernels.cpu import library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.step import Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends import select
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.backends.native.compile.fusion import fuse
from greenroom.pipeline.backends.native.compile.walk import Lowering, per_token_input
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.reader import read_package
from support import damage, plain_ort
from support.seam import Sequence, engine_options, open_decoder
from support.toy_decoder import Builder, Toy

LAYER = [ops.Linear, ops.AppendKV, ops.Attend, ops.Linear, ops.Linear, ops.Linear]


def lower(folder):
    return lower_decoder(read_package(folder), with_embedding=True).plan


def with_tables(layers):
    """The first layer looks up the cosines and sines for them all."""
    return [layers[0], ops.Gather, ops.Gather, *layers[1:]]


def arithmetic(operations):
    ways_in_and_out = (ops.Feed, ops.Take, ops.Sample, ops.Score)
    return [type(op) for op in operations if not isinstance(op, ways_in_and_out)]


def test_a_layer_is_six_operations_and_its_weights_stay_16_bits(tiny_llama):
    plan = lower(tiny_llama)
    assert arithmetic(plan.ops) == [ops.Gather, *with_tables(LAYER * 2), ops.Linear]
    assert {op.format for op in plan.ops if isinstance(op, ops.Linear)} == {"bfloat16"}
    assert isinstance(plan.body[-1], ops.Attend)


@pytest.mark.parametrize(
    "toy",
    [Toy(head_norms=True, skip_norms=True), Toy(packed_qkv=True, head_norms=True)],
    ids=str,
)
def test_other_arrangements_are_six_operations_too(tmp_path, toy):
    plan = lower(toy.write(tmp_path))
    assert arithmetic(plan.body + plan.head) == [ops.Linear, *with_tables(LAYER * 2), ops.Linear]


def random_graph(random, path, width=12):
    """Any operator may read any earlier value, so fusion meets shared and escaping results."""
    graph = Builder()
    op, values = graph.op, [graph.input("x", TensorProto.FLOAT, "batch", "tokens", width)]

    def pick():
        return values[-min(len(values), random.geometric(0.45))]

    def constant(*shape):
        return random.normal(0, 0.3, shape).astype(np.float32)

    def product(x):
        values.append(op("MatMul", x, constant(width, width)))
        return values[-1]

    def silu(x):
        values.append(op("Mul", x, op("Sigmoid", x)))
        return values[-1]

    makers = [
        product,
        silu,
        lambda x: op("Mul", silu(product(x)), product(x)),
        lambda x: op("Add", product(x), constant(random.choice([1, width]))),
        lambda x: op("Add", pick(), product(x)),
        lambda x: op(random.choice(["Add", "Sub", "Mul"]), x, pick()),
        lambda x: op("RMSNormalization", x, 1 + constant(width)),
    ]
    for _ in range(random.integers(2, 10)):
        values.append(random.choice(makers)(pick()))
    outputs = sorted({values[-1], str(random.choice(values[1:]))})
    for name in outputs:
        graph.output(name, "batch", "tokens", width)
    graph.save(path)
    return outputs


def random_moves(random, path, width=12):
    """A token's numbers are shuffled, cut and broadcast, while the token axis wanders."""
    graph = Builder()
    op, x = graph.op, graph.input("x", TensorProto.FLOAT, "batch", "tokens", width)
    x, axes = op("Reshape", x, [0, 0, 3, 4]), ["batch", "tokens", "a", "b"]
    for _ in range(random.integers(1, 7)):
        axis, kind = axes.index(random.choice(["a", "b"])), random.integers(6)
        if kind == 0:
            order = random.permutation(4).tolist()
            x, axes = op("Transpose", x, perm=order), [axes[i] for i in order]
        elif kind == 1:
            x = op("Slice", x, [-1], [-99], [axis], [-random.integers(1, 3)])
        elif kind == 2:
            x = op("Gather", x, random.integers(-1, 1, 3), axis=axis)
        elif kind == 3:
            x = op("Tile", x, [1 + (i == axis) for i in range(4)])
        elif kind == 4:
            x = op("Mul", x, op("Slice", x, [0], [1], [axis]))
        else:
            shape = [2 if i == axis else 1 for i in range(4)]
            x = op("Add", op("Gather", x, [0, -1], axis=axis), random.random(shape, np.float32))
    x = op("Transpose", x, perm=[axes.index(name) for name in ("batch", "tokens", "a", "b")])
    out = graph.output(op("Tanh", op("Reshape", x, [0, 0, -1])), "batch", "tokens", "width")
    graph.save(path)
    return [out]


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize("make", [random_graph, random_moves])
def test_lowering_and_fusion_keep_the_meaning_of_random_graphs(tmp_path, make, seed):
    random, path = np.random.default_rng(seed), tmp_path / "graph.onnx"
    names = make(random, path)
    x = per_token_input("x", Graph(path).inputs["x"])
    lowering = Lowering(Graph(path), {"x": x})
    results = {name: value.rows for name, value in lowering.outputs(names).items()}
    plan = ops.Plan({"x": x.rows}, results, tuple(fuse(lowering.ops, list(results.values()))))
    executor = CpuTarget(library.best_library(), threads=1, exact=True).load(plan, Capacity(3))

    rows = random.standard_normal((3, 12), np.float32)
    executor.run(plan.ops, executor.begin([Segment(0, 0, 3, inputs={"x": rows})]))
    wanted = plain_ort.open_session(path).run(names, {"x": rows[None]})
    for name, [expected] in zip(names, wanted, strict=True):
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(executor.read(results[name], 3), expected, 0, tolerance)


def edited(folder, edit, toy=None):
    path = (toy or Toy()).write(folder) / "decoder.onnx"
    model = onnx.load(path)
    edit(model.graph)
    onnx.save(model, path)
    return folder


def find(graph, name):
    return next(item for item in (*graph.node, *graph.initializer) if item.name == name)


def set_attribute(**attribute):
    [(name, value)] = attribute.items()
    added = helper.make_attribute(name, value)
    return lambda graph: find(graph, "attention_1").attribute.append(added)


def set_input(number, value):
    def edit(graph):
        inputs = find(graph, "attention_1").input
        inputs.extend([""] * (number + 1 - len(inputs)))
        inputs[number] = inputs[value] if isinstance(value, int) else value

    return edit


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (set_attribute(softcap=-1.0), "bad soft cap"),
        (set_attribute(smooth_softmax=2), "smooth_softmax=2 is not supported"),
        (set_attribute(do_rotary=7), "do_rotary=7 is not supported"),
        (set_attribute(local_window_size=0), "local_window_size=0 is not supported"),
        (set_attribute(kv_num_heads=3), "does not fit its heads"),
        (set_attribute(scale="large"), "must be real number"),
        (set_input(3, "past_key_values.0.key"), "not the manifest's pairs"),
        (set_input(5, 6), "seqlens_k is not the length"),
        (set_input(7, ""), "a rotary table must be a constant"),
        (set_input(9, "extra"), "several indices"),
        (set_input(10, "extra"), "the mask must be computed from the lengths"),
        (set_input(11, "extra"), "head_sink must be a constant"),
        (set_input(1, "nothing"), "'nothing' is not available"),
    ],
)
def test_a_decline_names_the_node_and_the_reason(tmp_path, edit, reason):
    with pytest.raises(DeclinedError, match=rf"'attention_1' \(GroupQueryAttention\): .*{reason}"):
        lower(edited(tmp_path, edit))


def test_an_omitted_output_does_not_fill_a_later_omitted_input(tmp_path):
    def omit_the_unused_total(graph):
        norm = next(node for node in graph.node if node.op_type.startswith("Skip"))
        copy = helper.make_node("Add", norm.input[:2], [norm.output[3]])
        norm.output[3] = ""
        graph.node.insert(list(graph.node).index(norm), copy)

    toy = Toy(skip_norms=True, packed_qkv=True)
    decoder = open_decoder(edited(tmp_path, omit_the_unused_total, toy), "native")
    logits = Sequence(decoder, toy.extras).feed([1, 2, 3])
    np.testing.assert_allclose(logits, toy.logits([1, 2, 3]), 0, 1e-4)


@pytest.mark.parametrize(
    ("operator", "arguments", "attributes", "reason"),
    [
        ("Equal", [2**24 + 1], {}, "too large for float32"),
        ("Div", [2], {}, "not exact on integers"),
        ("Cast", [], {"to": TensorProto.UINT8}, "would change the values"),
        ("Cast", [], {"to": TensorProto.FLOAT8E4M3FN}, "would change the values"),
        ("Add", [[1, 2, 3]], {}, "spans tokens"),
        ("Slice", [[1], [99], [1]], {}, "mixes tokens"),
        ("Slice", [[99], [-99], [1], [-1]], {}, "mixes tokens"),
        ("Tile", [[1, 2]], {}, "mixes tokens"),
        ("Gather", [0], {"axis": 1}, "mixes tokens"),
        ("Unsqueeze", [[0]], {}, "not one row a token"),
        ("CumSum", [1], {"exclusive": 1}, "exclusive"),
    ],
)
def test_what_rows_cannot_express_is_declined(tmp_path, operator, arguments, attributes, reason):
    builder = Builder()
    ids = builder.input("ids", TensorProto.INT64, "batch", "tokens")
    out = builder.output(builder.op(operator, ids, *arguments, **attributes))
    builder.save(tmp_path / "graph.onnx")
    graph = Graph(tmp_path / "graph.onnx")
    with pytest.raises(DeclinedError, match=reason):
        Lowering(graph, {ids: per_token_input(ids, graph.inputs[ids])}).outputs([out])


def test_a_damaged_graph_is_declined_or_runs_as_on_onnx_runtime(tmp_path, generators):
    toy = Toy(packed_qkv=True, head_norms=True, skip_norms=True, biases=True)
    path, outcomes = toy.write(tmp_path) / "decoder.onnx", set()
    whole = onnx.load(path).SerializeToString()
    for random in generators(120):
        model = onnx.load_from_string(whole)
        damage.graph(model.graph, random)
        onnx.save(model, path)
        try:
            decoder = open_decoder(tmp_path, "native")
        except ModelError as error:
            assert "\n" not in str(error)
            outcomes.add("refused")
            continue
        tokens = [1, 2, 3][: decoder.limits.context]
        logits = Sequence(decoder, toy.extras).feed(tokens, [2])
        try:
            expected = plain_ort.Decoder(path).step(**toy.extras(tokens))
        except Exception:  # it also checks nodes that the logits do not need
            continue
        np.testing.assert_allclose(logits, expected, 0, 2e-3)
        outcomes.add("agreed")
    assert outcomes == {"refused", "agreed"}


def test_auto_takes_ort_for_a_declined_graph_and_native_fails(tmp_path):
    spec = read_package(Toy(concat_kv=True).write(tmp_path))
    opened = select.open_decoder(spec, engine_options("auto"))
    assert opened.component.engine.backend == "ort"
    assert "(Concat): this operator is not supported" in opened.declined
    with pytest.raises(ModelError, match=r"native declines decoder: node 'present.0.key'"):
        select.open_decoder(spec, engine_options("native"))


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr(library, "usable_libraries", list)
    library.best_library.cache_clear()
    yield
    library.best_library.cache_clear()


def test_without_compiled_kernels_auto_takes_ort_and_says_why(tiny_llama, without_kernels):
    opened = select.open_decoder(read_package(tiny_llama), engine_options("auto"))
    assert "were not compiled" in opened.declined
    [pick] = opened.component.step([Sequence(opened.component).chunk([1, 2, 3], 1)]).picks()
    assert [pick[0]] == plain_ort.greedy(tiny_llama, [1, 2, 3], 1)
