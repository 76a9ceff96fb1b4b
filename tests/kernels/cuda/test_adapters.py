"""Adapters in the captured step, against transformers with PEFT."""

import numpy as np
import pytest

pytest.importorskip("pydantic", reason="options and manifests need pydantic")

import greenroom
from support.adapters import ANSWER_TOKENS, ASKED, ENGINE, recorded, write_adapters
from support.pipelines import together

pytestmark = pytest.mark.usefixtures("gpu")


async def test_two_adapters_and_the_base_share_a_graph(tiny_llama, tmp_path, small_batches):
    modules, answers = recorded("llama").values()
    engine = ENGINE | {"device": "cuda", "kv_pages": 9, "prefill_chunk": 16, "max_context": 64}
    with greenroom.load(tiny_llama, adapters=write_adapters(tmp_path, modules), **engine) as pipe:
        results = await together(pipe, [ASKED | {"adapter": name or None} for name in answers])
    for result, expected in zip(results, answers.values(), strict=True):
        assert (result.device, result.captured_steps) == ("cuda", ANSWER_TOKENS - 1)
        assert result.tokens == expected["tokens"]
        logprobs = [entry["logprob"] for entry in result.logprobs]
        np.testing.assert_allclose(logprobs, expected["logprobs"], atol=3e-4)
