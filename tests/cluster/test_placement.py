"""The arithmetic of placement. `test_nodes.py` checks what Ray makes of it."""

import pytest

from greenroom import InputError
from greenroom.cluster import placement
from greenroom.cluster.placement import Node, place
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
