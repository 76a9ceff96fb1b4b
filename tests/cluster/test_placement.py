import os

import pytest
import ray

from greenroom import InputError
from greenroom.cluster.connection import connected
from greenroom.cluster.placement import gpu_shares, start_actors
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package


def test_a_pipeline_takes_one_gpu_of_several(tiny_vlm, monkeypatch):
    """Ray's GPUs are only a count, so this needs no device."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    spec, options = read_package(tiny_vlm), EngineOptions(device="cuda")

    def device_of(replica):
        return ray.get(
            replica.handle.__ray_call__.remote(lambda _: os.getenv("CUDA_VISIBLE_DEVICES"))
        )

    with connected(num_gpus=2):
        pipelines = [start_actors(spec, options) for _ in range(2)]
        first, second = ({name: device_of(r) for name, r in p.items()} for p in pipelines)
    assert first["decoder"] == first["vision_encoder"]
    assert second["decoder"] == second["vision_encoder"]
    assert {first["decoder"], second["decoder"]} == {"0", "1"}
    assert not first["embedding"]


def test_shares_follow_the_options(tiny_vlm):
    spec = read_package(tiny_vlm)
    own = {"decoder": {"gpu_share": 1}, "vision_encoder": {"gpu_share": 0.25}}
    shares = gpu_shares(spec, EngineOptions(device="cuda", components=own), 2)
    assert shares == {"decoder": 1, "vision_encoder": 0.25, "embedding": 0}
    assert not any(gpu_shares(spec, EngineOptions(device="cpu"), 2).values())
    with pytest.raises(InputError, match=r"1\.25 GPUs, and Ray has 1"):
        gpu_shares(spec, EngineOptions(device="cuda", components=own), 1)
    with pytest.raises(InputError, match="Ray has none"):
        gpu_shares(spec, EngineOptions(device="cuda"), 0)
