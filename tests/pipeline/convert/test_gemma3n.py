"""What Gemma 3n needs beside the right tokens, which `test_families.py` checks."""

import json

import numpy as np
import pytest

import greenroom
from greenroom.kernels import plan as ops
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.backends.native.compile.weights.precision import at_precision
from greenroom.pipeline.convert import convert, read_recipe
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.reader import read_package
from support.families import RECIPES
from support.pipelines import noise, together
from support.recipes import read_record

NAME = "gemma3n-other-sizes"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp(NAME)
    convert(RECIPES[NAME].write(folder / "checkpoint", read_record(NAME)), folder / "package", NAME)
    return folder / "package"


@pytest.fixture(scope="module")
def plan(package):
    return at_precision(lower_decoder(read_package(package), with_embedding=True).plan, "int8")


@pytest.fixture(scope="module")
def pipe(package):
    engine = {"backend": "native", "device": "cpu", "prefill_chunk": 11, "cache": False}
    with greenroom.load(package, in_process=True, **engine) as pipe:
        yield pipe


def test_a_layer_with_a_dense_gate_is_25_operations(plan):
    """From one layer's attention to that of the next. Both share KV."""
    places = [n for n, op in enumerate(plan.head) if isinstance(op, ops.Attend)]
    assert places[1] - places[0] == 25
    assert not any(isinstance(op, ops.Select) for op in plan.ops)


def test_only_wanted_rows_go_through_the_layers_that_share_kv(plan):
    attending = [
        sum(isinstance(op, ops.Attend) for op in stage) for stage in (plan.body, plan.head)
    ]
    assert (attending, len(plan.caches)) == ([3, 2], 3)


def test_the_per_layer_table_is_read_where_it_lies(package, plan):
    [table] = (op.table for op in plan.body if isinstance(op, ops.Gather))
    assert table.name.endswith("embed_tokens_per_layer.weight")
    assert (table.array.dtype.name, table.array.flags.writeable) == ("bfloat16", False)
    # ONNX Runtime would compute, at load, any node that reads nothing else.
    nodes = (node for path in package.glob("*.onnx") for node in Graph(path).all_nodes())
    readers = [n for n in nodes if any("embed_tokens_per_layer" in name for name in n.input)]
    assert [node.op_type for node in readers] == ["Gather"]


async def test_requests_together_give_what_they_give_alone(pipe):
    settings = {"max_tokens": 20, "ignore_eos": True, "seed": 1, "logprobs": 0}
    requests = [
        {"prompt": "Which is it?" * count, "images": [noise(count)] * (count % 3), **settings}
        for count in range(1, 5)
    ]
    alone = [await pipe.agenerate(**request) for request in requests]
    results = await together(pipe, requests)
    assert [(r.tokens, r.logprobs) for r in results] == [(r.tokens, r.logprobs) for r in alone]
    assert {result.captured_steps for result in results} == {19}


def test_a_sound_needs_one_frame(pipe):
    assert pipe.generate("What?", audio=[(np.ones(513, "f4"), 16_000)], max_tokens=1).tokens
    with pytest.raises(InputError, match="too short"):
        pipe.generate("What?", audio=[(np.ones(512, "f4"), 16_000)], max_tokens=1)


@pytest.mark.parametrize(
    ("section", "key", "value", "named"),
    [
        ("text_config", "num_kv_shared_layers", 4, None),
        ("text_config", "intermediate_size", [96], None),
        ("text_config", "activation_sparsity_pattern", [0.5], None),
        ("text_config", "altup_active_idx", 4, None),
        ("vision_config", "architecture", "resnet18", None),
        ("vision_config", "model_args", {"act_layer": "relu"}, "act_layer"),
        ("vision_config", "model_args", {"msfa_output_resolution": 4}, "vision_soft_tokens"),
        ("audio_config", "conf_num_attention_heads", 5, None),
        ("audio_config", "vocab_size", 3, None),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(tmp_path, section, key, value, named):
    config = RECIPES[NAME].config
    changed = config | {section: config[section] | {key: value}}
    (tmp_path / "config.json").write_text(json.dumps(changed))
    with pytest.raises(ModelError, match=named or key):
        read_recipe(tmp_path, NAME)
