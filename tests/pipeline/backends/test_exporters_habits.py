"""Graphs whose operators depend on the length of a call, or of the cache that they are given."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import greenroom
from greenroom.pipeline.errors import FaultError, InputError
from greenroom.pipeline.package.reader import read_package
from support import layouts
from support.toy_decoder import CONTEXT, Builder, Toy

ENGINE = {"in_process": True, "device": "cpu", "precision": "f32", "threads": 1}
SWITCH = 24


def edited(toy, folder, edit):
    path = toy.write(folder) / "decoder.onnx"
    model = onnx.load(path)
    before = Builder()
    before.graph.initializer.extend(model.graph.initializer)  # so that new names are new
    before.graph.node.extend(model.graph.node)
    for node in [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]:
        edit(before, node)
    nodes = [*before.graph.node[len(model.graph.node) :], *model.graph.node]
    graph = model.graph
    ports = graph.input, graph.output, before.graph.initializer
    model.graph.CopyFrom(helper.make_graph(nodes, "edited", *ports))
    onnx.save(model, path)
    return folder


def greedy(toy, tokens, count):
    for _ in range(count):
        tokens = [*tokens, int(toy.logits(tokens)[-1].argmax())]
    return tokens[-count:]


def switch_tables(builder, attention):
    """As ONNX Runtime GenAI writes LongRoPE."""

    def branch(table):
        name = f"table_{id(table)}_{len(builder.graph.node)}"
        node = helper.make_node("Constant", [], [name], value=numpy_helper.from_array(table))
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        return helper.make_graph([node], name, [], [output])

    total = builder.op("Gather", builder.op("Shape", "attention_mask"), 1)
    is_long = builder.op("Greater", total, SWITCH)
    for index, name in ((7, "cos"), (8, "sin")):
        short = Toy().weights[name]
        branches = {"then_branch": branch(short[::-1].copy()), "else_branch": branch(short)}
        attention.input[index] = builder.op("If", is_long, **branches)


def shift_positions(builder, attention):
    """One table holds both sets of angles."""
    last = builder.op("ReduceMax", "position_ids", keepdims=0)
    is_long = builder.op("Cast", builder.op("GreaterOrEqual", last, SWITCH), to=TensorProto.INT64)
    attention.input[9] = builder.op("Add", "position_ids", builder.op("Mul", is_long, 128))


@pytest.mark.parametrize("edit", [switch_tables, shift_positions])
def test_the_context_ends_where_the_rotary_tables_switch(tmp_path, edit):
    toy, prompt = Toy(position_ids=True), list(range(20))
    with greenroom.load(edited(toy, tmp_path, edit), prefill_chunk=8, **ENGINE) as pipe:
        result = pipe.generate(input_ids=prompt, max_tokens=10)
        assert (result.tokens, result.finish_reason) == (greedy(toy, prompt, 4), "length")
        with pytest.raises(InputError, match=f"the context holds {SWITCH}"):
            pipe.generate(input_ids=prompt * 2)


def test_a_comparison_that_reaches_no_angle_leaves_the_context(tmp_path):
    def clip_total(builder, attention):
        total = builder.op("Gather", builder.op("Shape", "attention_mask"), 1)
        clipped = builder.op("Where", builder.op("Less", total, SWITCH), total, total)
        attention.input[6] = builder.op("Cast", clipped, to=TensorProto.INT32)

    assert read_package(edited(Toy(), tmp_path, clip_total)).context == CONTEXT


@pytest.mark.parametrize("length", [3, 70])
def test_a_cache_that_the_operator_would_slide(tmp_path, length):
    def slide(_, attention):
        attention.attribute.append(helper.make_attribute("sliding_window_cache", 1))

    toy, prompt = Toy(graph_windows=(16, 16)), np.arange(length) % 50
    with greenroom.load(edited(toy, tmp_path, slide), backend="ort", **ENGINE) as pipe:
        for _ in ("computed", "from the pages"):
            result = pipe.generate(input_ids=prompt.tolist(), max_tokens=20)
            assert result.tokens == greedy(toy, prompt, 20)


def test_a_failure_of_onnx_runtime_is_not_the_callers_mistake_and_costs_no_replica(
    tmp_path, caplog
):
    nodes = "bias = Gather(digits, outside)"
    graph = layouts.decoder(nodes=nodes, constants=", int64 outside = {99}")
    layouts.save(tmp_path / "model.onnx", graph)
    config = {"model": {"decoder": {"filename": "model.onnx"}}}
    layouts.save_json(tmp_path / "genai_config.json", config)
    with greenroom.load(tmp_path, backend="ort", **ENGINE) as pipe:
        for _ in range(3):
            with pytest.raises(FaultError, match="ONNX Runtime cannot run"):
                pipe.generate(input_ids=[1])
    assert "fails every request" not in caplog.text
