"""Drafts in the captured step, under a decode loop that runs ahead while none is promised."""

import numpy as np
import pytest

pytest.importorskip("pydantic", reason="options and manifests need pydantic")

from greenroom.pipeline.convert import convert
from greenroom.pipeline.decode.speculation.mtp import Mtp
from support import architectures, mtp
from support.architectures import ARCHITECTURES, GROUPED, Decoder
from support.blocks import check_owners
from support.loops import Harness
from support.speculation import Oracle, speculator_with, total

pytestmark = pytest.mark.usefixtures("gpu", "small_batches")

REQUESTS = (([5, 9, 2], 14, {}), ([8], 14, {"temperature": 8, "seed": 1, "presence_penalty": 1}))


def answers(harness):
    sequences = [harness.add(prompt, count, **settings) for prompt, count, settings in REQUESTS]
    while harness.loop.turn():
        check_owners(harness.loop.scheduler)
    return [sequence.tokens for sequence in sequences]


@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_drafts_change_no_token(tmp_path, name):
    folder = architectures.write(
        tmp_path, *ARCHITECTURES["hybrid"] if name == "hybrid" else (GROUPED, Decoder.mlp)
    )
    expected = answers(Harness(folder))
    harness = Harness(folder, runs_ahead=True, device="cuda", kv_pages=4)
    loop, oracle, ahead = harness.loop, Oracle(expected, np.random.default_rng(1)), []
    loop.speculator, step = speculator_with([oracle], row_cost=0.1), loop.decoder.step
    oracle.promise = lambda job: 0.99 * (len(job.sequence.tokens) > 5)
    loop.decoder.step = lambda chunks: ahead.append(bool(loop._flights)) or step(chunks)
    assert answers(harness) == expected
    assert 0 < total(harness, "accepted_tokens") < total(harness, "drafted_tokens")
    assert total(harness, "captured_steps") == 2 * 13
    assert any(ahead) and loop.decoder.engine.device == "cuda"


def test_the_head_drafts_as_on_the_cpu_and_shares_the_largest_weights(tmp_path):
    convert(mtp.write(tmp_path / "checkpoint", "qwen3_5_text"), folder := tmp_path / "package", "")
    found = {}
    for device in ("cpu", "cuda"):
        harness = Harness(folder, device=device, kv_pages=4)
        decoder = harness.loop.decoder
        harness.loop.speculator = speculator_with([Mtp(decoder.mtp, harness.spec.mtp.io)], 0.15)
        counts = (total(harness, f"{kind}_tokens") for kind in ("drafted", "accepted"))
        found[device] = answers(harness), *counts
    assert found["cuda"] == found["cpu"] and min(found["cpu"][1:]) > 0
    assert (decoder.mtp.engine.device, decoder.mtp.why_eager) == ("cuda", None)
    ours, theirs = (each.executor._binder._weights._shared for each in (decoder.mtp, decoder))
    assert ours is theirs
    assert sum(matrix.shape[0] == harness.spec.vocab_size for matrix in ours.values()) == 2
