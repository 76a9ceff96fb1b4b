"""The arithmetic of placement. `test_nodes.py` checks what Ray makes of it."""

import random

import pytest

from greenroom import InputError
from greenroom.cluster import placement, sharing
from greenroom.cluster.nodes import Node
from greenroom.cluster.placement import place
from greenroom.cluster.sharing import share_gpus
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package

FOUR_GPUS = [Node("a", 2), Node("b", 2)]
OWN_GPU = {"vision_encoder": {"gpu_share": 1, "replicas": 1}}


@pytest.mark.parametrize(
    ("options", "encoder_on_each", "decoders", "encoders"),
    [
        ({}, None, (1, 0.75), (1, 0.25)),
        ({}, "gpu", (4, 0.75), (4, 0.25)),
        ({}, "node", (4, 0.75), (2, 0.25)),
        ({"decoders": 8, "encoders": 1}, "gpu", (8, 0.375), (1, 0.25)),
        ({"decoders": 2, "encoders": 5}, None, (2, 0.75), (5, 0.125)),
        ({"components": OWN_GPU}, "gpu", (3, 0.75), (1, 1)),
        ({"device": "cpu"}, "gpu", (2, 0), (2, 0)),
        ({"device": "cpu", "components": OWN_GPU}, None, (1, 0), (1, 0)),
    ],
    ids=str,
)
def test_counts_and_shares(tiny_vlm, options, encoder_on_each, decoders, encoders):
    options = EngineOptions(**{"device": "cuda"} | options)
    placed = place(read_package(tiny_vlm), options, FOUR_GPUS, encoder_on_each)
    found = {name: (one.replicas, one.gpu_share) for name, one in placed.items()}
    assert found == {"decoder": decoders, "vision_encoder": encoders, "embedding": (1, 0)}


def test_a_text_model_has_whole_gpus(tiny_llama):
    placed = place(read_package(tiny_llama), EngineOptions(device="cuda"), FOUR_GPUS, "gpu")
    assert (placed["decoder"].replicas, placed["decoder"].gpu_share) == (4, 1)


def test_replicas_on_one_machine_divide_its_cores(tiny_llama, monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 16)

    def threads(**options):
        placed = place(read_package(tiny_llama), EngineOptions(**options), [Node("a"), Node("b")])
        return placed["decoder"].options.for_component("decoder").threads

    assert [threads(decoders=2), threads(decoders=8), threads(decoders=8, threads=9)] == [
        None,
        4,
        9,
    ]


def test_more_than_the_cluster_has_is_refused(tiny_vlm):
    spec, own = read_package(tiny_vlm), {"decoder": {"gpu_share": 1}}
    with pytest.raises(InputError, match=r"1\.25 GPUs, and Ray has 1"):
        place(spec, EngineOptions(device="cuda", components=own), [Node("a", 1)])
    with pytest.raises(InputError, match="Ray has none"):
        place(spec, EngineOptions(device="cuda"), [Node("a")])


def jointly(models, gpus):
    """The replicas and shares of those components that take a GPU. A model is (spec, options)."""
    given = {n: (spec, EngineOptions(**{"device": "cuda"} | o)) for n, (spec, o) in models.items()}
    return {
        (name, component): (one.replicas, one.gpu_share)
        for name, options in share_gpus(given, gpus).items()
        for component, one in place(given[name][0], options, [Node("a", gpus)], "node").items()
        if one.gpu_share
    }


def sized(gib, **more):
    return {"components": {"decoder": {"memory_gib": gib, **more}}}


@pytest.mark.parametrize(
    ("options", "gpus", "expected"),
    [
        ([{}, {}], 1, [(1, 0.5), (1, 0.5)]),
        ([sized(30), sized(6), sized(4)], 1, [(1, 0.75), (1, 0.15), (1, 0.1)]),
        ([sized(30), sized(12)], 4, [(3, 1), (1, 1)]),
        ([sized(30), {"decoders": 3}], 4, [(1, 1), (3, 1)]),
        ([sized(60), sized(10), sized(4)], 2, [(1, 0.937), (1, 0.937), (1, 0.062)]),
        ([sized(30)] * 4, 2, [(1, 0.5)] * 4),
        ([sized(1, gpu_share=0.75), {}], 1, [(1, 0.75), (1, 0.25)]),
        ([sized(1, gpu_share=1, max_replicas=2), {}], 3, [(1, 1), (1, 1)]),
        ([{"device": "cpu"}, {}], 2, [(2, 1)]),
    ],
)
def test_several_models_divide_the_gpus(tiny_llama, options, gpus, expected):
    models = {str(i): (read_package(tiny_llama), own) for i, own in enumerate(options)}
    assert list(jointly(models, gpus).values()) == expected


def test_shares_follow_the_weights_at_their_precision(tiny_llama, monkeypatch):
    monkeypatch.setattr(sharing, "_WORKING_BYTES", 0)
    spec = read_package(tiny_llama)
    placed = jointly({"a": (spec, {"precision": "int8"}), "b": (spec, {"precision": "int4"})}, 1)
    assert list(placed.values()) == [(1, 0.666), (1, 0.333)]


def test_a_joint_plan_fits_in_whatever_order_and_place_ray_starts_it(tiny_llama, tiny_vlm):
    specs, rng = [read_package(tiny_llama), read_package(tiny_vlm)], random.Random(0)
    for _ in range(40):
        gpus, models = rng.randint(1, 4), {}
        for name in range(rng.randint(2, 7)):
            options = sized(rng.choice([2, 3, 9, 20, 60])) | {
                "decoders": rng.choice([None, None, 2])
            }
            models[name] = rng.choice(specs), options
        shares = [share for count, share in jointly(models, gpus).values() for _ in range(count)]
        for _ in range(50):
            rooms = [1.0] * gpus
            for share in rng.sample(shares, len(shares)):
                fitting = [card for card in range(gpus) if rooms[card] - share > -1e-9]
                assert fitting, (gpus, shares)
                rooms[rng.choice(fitting)] -= share


def test_shares_that_leave_a_model_nothing_are_refused(tiny_llama):
    spec, whole = read_package(tiny_llama), sized(1, gpu_share=1)
    with pytest.raises(InputError, match="leaves no GPU for b's decoder"):
        jointly({"a": (spec, whole), "b": (spec, {})}, 1)
    with pytest.raises(InputError, match="ask for 2 GPUs, which do not fit on 1"):
        jointly({"a": (spec, whole), "b": (spec, whole)}, 1)
