"""The loop on real back ends, a turn at a time."""

import numpy as np
import pytest

from greenroom import GreenroomError
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.decode.inputs import SequenceInputs
from greenroom.pipeline.decode.loop import DecodeLoop, Job
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.decode.scheduler import Sequence
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from support import plain_ort
from support.pipelines import token_ids


class Harness:
    def __init__(self, folder, backend):
        self.spec = read_package(folder)
        options = EngineOptions(backend=backend, device="cpu", precision="f32", prefill_chunk=8)
        self.loop = DecodeLoop(
            open_decoder(self.spec, options).component, None, share_prefixes=True
        )
        self.sent = {}

    def add(self, prompt, count, **settings):
        sequence = Sequence(len(self.sent), list(prompt), len(prompt))
        sampler = Sampler(Sampling(max_tokens=count, **settings), prompt)
        inputs = SequenceInputs(self.spec, {}, len(prompt))
        self.loop.add(Job(sequence, sampler, inputs, self.sent.setdefault(sequence, []).append))
        return sequence

    def finish(self):
        while self.loop.turn():
            pass


@pytest.fixture(params=["native", "ort"])
def harness(request, tiny_llama):
    return Harness(tiny_llama, request.param)


def test_a_running_answer_gains_a_token_for_each_chunk_of_another_prompt(harness):
    running = harness.add([1, 2], 100)
    harness.loop.turn()
    newcomer = harness.add(token_ids(0, 40), 1)
    for turn in range(1, 5):
        harness.loop.turn()
        assert (len(running.tokens), newcomer.computed) == (3 + turn, 8 * turn)


@pytest.mark.parametrize("length", [5, 40, 64, 70])
def test_a_rewound_sequence_gives_the_same_tokens_again(harness, tiny_llama, length):
    prompt = token_ids(1, 5)
    sequence = harness.add(prompt, 80)
    while len(sequence.tokens) < 75:
        harness.loop.turn()
    harness.loop.scheduler.rewind(sequence, length)
    assert harness.loop.decoder.retained_kv_len(sequence.id) < length
    harness.finish()
    assert sequence.tokens[5:] == plain_ort.greedy(tiny_llama, prompt, 80)
    assert harness.loop.decoder.retained_kv_len(sequence.id) == 0


def test_a_request_that_breaks_a_step_fails_alone(harness, tiny_llama, monkeypatch):
    good, bad = harness.add([1, 2, 3], 12), harness.add([4, 5, 6], 12)
    real_step = harness.loop.decoder.step

    def step(chunks):
        captured = real_step(chunks)
        if any(chunk.sequence == bad.id and chunk.past_len == 6 for chunk in chunks):
            raise RuntimeError("boom")
        return captured

    monkeypatch.setattr(harness.loop.decoder, "step", step)
    harness.finish()
    assert isinstance(harness.sent[bad][-1], GreenroomError)
    assert good.tokens[3:] == plain_ort.greedy(tiny_llama, [1, 2, 3], 12)
    assert not harness.loop.scheduler.pool.holders


@pytest.mark.parametrize("length", [1, 2, 9, 70])
def test_prompt_logprobs_cover_every_token_though_the_prompt_is_cached(harness, tiny_llama, length):
    prompt = token_ids(2, length)
    harness.add(prompt, 1)
    harness.finish()
    sequence = harness.add(prompt, 3, prompt_logprobs=2)
    harness.finish()

    logits = plain_ort.Model(tiny_llama).step(prompt)[:-1]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    found = harness.sent[sequence][0].prompt_logprobs
    assert [entry["token"] for entry in found] == prompt[1:]
    for entry, row in zip(found, expected, strict=True):
        assert entry["logprob"] == pytest.approx(row[entry["token"]], abs=1e-3)
        assert entry["top_tokens"] == np.argsort(-row)[:2].tolist()
    assert sequence.tokens[length:] == plain_ort.greedy(tiny_llama, prompt, 3)
