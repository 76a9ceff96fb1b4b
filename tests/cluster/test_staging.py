"""Placing Qwen3.5-35B-A3B, from its config alone, on clusters that are only counts."""

import json
from itertools import pairwise

import pytest

from greenroom import InputError
from greenroom.cluster import staging
from greenroom.cluster.nodes import Node
from greenroom.cluster.placement import place
from greenroom.cluster.sharing import share_gpus
from greenroom.pipeline.backends.sizing import GIB
from greenroom.pipeline.backends.stages.demands import Room
from greenroom.pipeline.backends.stages.fitting import Fitting
from greenroom.pipeline.convert import convert
from greenroom.pipeline.convert.sketch import sketch
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from support.families import RECIPES
from support.recipes import read_record

# transformers' defaults for the family are this model's sizes.
CONFIG = {
    "model_type": "qwen3_5_moe",
    "text_config": {},
    "vision_config": {"out_hidden_size": 2048},
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("checkpoint")
    (checkpoint / "config.json").write_text(json.dumps(CONFIG))
    spec = sketch(checkpoint, tmp_path_factory.mktemp("sketch"), "35B-A3B")
    fitting = Fitting(spec, EngineOptions())
    with pytest.MonkeyPatch.context() as patch:  # each lowering takes seconds
        patch.setattr(staging, "Fitting", lambda _, options: fitting.at(options.precision))
        yield spec, fitting


def cluster(*nodes):
    return [
        Node(str(n), len(own), tuple(size * GIB for size in own)) for n, own in enumerate(nodes)
    ]


def test_its_size_is_the_published_one(large):
    whole = large[1].demands.whole
    assert (whole.weights + whole.tables) / 2 == pytest.approx(34.66e9, rel=0.005)  # parameters
    assert whole.token == 10 * 2 * 2 * 256 * 2  # layers, K and V, heads, size, bytes


@pytest.mark.parametrize(
    ("nodes", "options", "stages", "decoders", "encoders"),
    [
        (cluster([24] * 4), {}, 4, 1, 1),
        (cluster([24] * 2, [24] * 2), {"precision": "int4"}, 2, 2, 2),
        (cluster([24] * 4), {"precision": "int8"}, 3, 1, 2),  # two hold the weights, and no scratch
        (cluster([48] * 2), {}, 2, 1, 1),
        (cluster([48] * 2), {"precision": "int4"}, 1, 2, 2),
        (cluster([80] * 8), {}, 2, 4, 4),
        (cluster([80] * 8), {"decoders": 1}, 2, 1, 7),
        (cluster([80] * 8), {"stages": 4}, 4, 2, 2),
    ],
)
def test_it_takes_the_fewest_stages_that_fit(large, nodes, options, stages, decoders, encoders):
    placed = place(large[0], EngineOptions(device="cuda", **options), nodes, "gpu")
    decoder, encoder = placed["decoder"], placed["vision_encoder"]
    assert (decoder.options.stages, decoder.replicas) == (stages, decoders)
    assert (encoder.replicas, encoder.gpu_share) == (encoders, 0.25)
    if stages > 1:
        assert decoder.bundles == [{"GPU": 0.75}, *[{"GPU": 1}] * (stages - 1)]
        assert decoder.strategy == "PACK"


@pytest.mark.parametrize(
    ("cards", "remedy"),
    [
        ([24] * 3, "int8 would fit, in 3"),
        ([16] * 2, "int4 would fit, in 2"),
        ([16], "no precision"),
        ([24, 64], "It fits in whole cards"),  # the encoders may be on the larger one
    ],
)
def test_what_cannot_fit_is_refused_with_what_would(large, cards, remedy):
    with pytest.raises(InputError, match=rf"needs 64\.\d GiB at precision auto, .*{remedy}"):
        place(large[0], EngineOptions(device="cuda"), cluster(cards))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"decoders": 2}, "Fewer --decoders"),
        ({"decoders": 6, "stages": 2, "components": {"decoder": {"gpu_share": 1}}}, "Ray has 4"),
    ],
)
def test_too_many_copies_are_refused(large, options, problem):
    with pytest.raises(InputError, match=problem):
        place(large[0], EngineOptions(device="cuda", **options), cluster([24] * 4))


def test_machines_without_gpus_share_what_none_could_hold(large):
    nodes = [Node(name, memory=32 * GIB) for name in "abcdef"]
    decoder = place(large[0], EngineOptions(), nodes, "node")["decoder"]
    assert (decoder.options.stages, decoder.replicas, decoder.strategy) == (3, 2, "SPREAD")


def test_a_larger_card_gets_more_layers(large):
    def layers(*sizes):
        borders = large[1].split([Room(size * GIB) for size in sizes])
        return [end.layers - start.layers for start, end in pairwise(borders)]

    assert 20 <= layers(43, 43)[0] <= 22  # the last has the logits to compute too
    assert layers(21, 72)[0] <= 12 and layers(72, 21)[1] <= 12


def test_a_model_in_stages_has_whole_gpus_beside_another(large, tiny_llama):
    engine = EngineOptions(device="cuda")
    staged = engine.model_copy(update={"stages": 2})
    models = {"large": (large[0], staged), "small": (read_package(tiny_llama), engine)}
    shared = share_gpus(models, 3)
    placed = place(large[0], shared["large"], cluster([48] * 3), "node")
    assert placed["decoder"].bundles == [{"GPU": 1}] * 2
    assert placed["vision_encoder"].gpu_share + shared["small"].own("decoder").gpu_share <= 1


@pytest.mark.parametrize("name", [name for name in RECIPES if "-" not in name])
def test_a_sketch_needs_what_the_converted_checkpoint_does(tmp_path, name):
    record = read_record(name)
    record["config"]["dtype"] = "bfloat16"  # as a recipe's weights are
    checkpoint = RECIPES[name].write(tmp_path / "checkpoint", record)
    convert(checkpoint, tmp_path / "package", name)
    (checkpoint / "model.safetensors").unlink()
    specs = read_package(tmp_path / "package"), sketch(checkpoint, tmp_path, name)
    real, sketched = (Fitting(spec, EngineOptions()).demands for spec in specs)
    assert sketched.whole == real.whole and sketched.most_stages == real.most_stages
