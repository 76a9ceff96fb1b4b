"""Stages on CUDA: each passes its own check at load, and together they give the CPU's tokens."""

import pytest

pytest.importorskip("pydantic", reason="options and manifests need pydantic")

from support import architectures
from support.architectures import EXPERTS, GROUPED, Decoder
from support.loops import Harness
from support.speculation import total


def test_three_stages_give_the_tokens_of_one(tmp_path, gpu, small_batches):
    folder = architectures.write(tmp_path, Decoder.delta_rule, GROUPED, EXPERTS, GROUPED)

    def answers(harness):
        drawn = {"temperature": 8, "seed": 1, "presence_penalty": 1}
        sequences = [harness.add(range(11), 8), harness.add([8], 8, **drawn)]
        harness.finish()
        return [sequence.tokens for sequence in sequences]

    harness = Harness(folder, device="cuda", stages=3, kv_pages=4)
    assert answers(harness) == answers(Harness(folder))
    decoder = harness.loop.decoder
    devices = decoder._upstream.each(lambda stage: stage.decoder.engine.device)()
    assert [*devices, decoder.engine.device] == ["cuda"] * 3 and not decoder.engine.fallbacks
    assert total(harness, "captured_steps") == 2 * 7
