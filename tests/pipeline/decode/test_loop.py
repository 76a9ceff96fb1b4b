"""The loop on real back ends, a turn at a time."""

import numpy as np
import pytest

from greenroom import GreenroomError
from support import bidirectional, plain_ort
from support.architectures import VOCABULARY, plain_logits
from support.blocks import check_owners
from support.loops import Harness, fail_now_and_then, random_request
from support.pipelines import token_ids


@pytest.fixture(params=[("native", False), ("native", True), ("ort", False)], ids=str)
def harness(request, tiny_llama):
    return Harness(tiny_llama, *request.param)


@pytest.mark.parametrize("name", ["dense", "windowed", "hybrid", "bidirectional"])
def test_no_mix_of_chunks_hits_preemptions_cancels_and_faults_changes_a_bit(
    models, name, generators
):
    alone = Harness(models[name], precision="auto", prefill_chunk=256, cache=False, capture=False)
    hits = preemptions = 0
    for random in generators(6):
        harness = Harness(
            models[name],
            runs_ahead=bool(random.integers(2)),
            precision="auto",
            prefill_chunk=int(random.choice([3, 32, 45, 200])),
            kv_pages=int(random.choice([5, 6, 40])),
            threads=int(random.integers(1, 3)),
        )
        loop, stems, requests = harness.loop, random.integers(0, VOCABULARY, (2, 70)).tolist(), {}
        if name == "bidirectional":
            stems[0][10:45] = stems[1][30:65] = [bidirectional.PICTURE] * 35
        fail_now_and_then(loop.decoder, random)
        while len(requests) < 16 or loop.jobs:
            if len(requests) < 16 and random.random() < 0.25:
                request = random_request(random, stems)
                if harness.spec.io.spans_in(request["prompt"]):
                    request["prompt_logprobs"] = None
                requests[harness.add(**request)] = request
            if loop.jobs and random.random() < 0.02:
                loop.cancel(int(random.choice(list(loop.jobs))))
            loop.turn()
            check_owners(loop.scheduler)

        assert not any(keeper.pool.holders for keeper in loop.scheduler.keepers)
        for sequence, request in requests.items():
            found, expected = harness.received(sequence), alone.received(alone.answer(**request))
            if not any(update.finish_reason for update in harness.sent[sequence]):  # cancelled
                expected = [whole[: len(part)] for part, whole in zip(found, expected, strict=True)]
            assert found == expected
            hits += bool(sequence.cached_tokens)
        preemptions += loop.scheduler.preemptions
    assert hits and preemptions


@pytest.mark.parametrize("backend", ["native", "ort"])
@pytest.mark.parametrize("name", ["windowed", "hybrid"])
def test_a_second_turn_goes_on_from_the_first_with_plain_onnx_runtimes_tokens(
    models, name, backend
):
    harness = Harness(models[name], backend, prefill_chunk=50)
    prompt = np.random.default_rng(0).integers(0, VOCABULARY, 66).tolist()
    first = harness.answer(prompt, 35)
    for turn, cached in (([*first.tokens, 7], 96), ([*prompt[:-5], *[7] * 9], 32)):
        second = harness.answer(turn, 8)
        logits = plain_logits(models[name], second.tokens[:-1])[len(turn) - 1 :]
        assert (second.cached_tokens, second.tokens[-8:]) == (cached, logits.argmax(1).tolist())


def test_a_running_answer_gains_a_token_for_each_chunk_of_another_prompt(harness):
    running = harness.add([1, 2], 100)
    harness.loop.turn()
    newcomer = harness.add(token_ids(0, 40), 1)
    for turn in range(1, 5):
        harness.loop.turn()
        assert (running.scheduled, newcomer.scheduled) == (2 + turn, 8 * turn)


def test_a_step_runs_ahead_unless_a_grammar_needs_the_last_token(tiny_llama):
    harness = Harness(tiny_llama, runs_ahead=True)
    free = harness.add([1, 2], 30)
    for _ in range(3):
        harness.loop.turn()
    assert (free.computed, free.scheduled) == (3, 4)
    bound = harness.add([1, 2], 30, regex="(ab|cd){3}", temperature=1)
    harness.loop.turn()
    assert (free.computed, free.scheduled) == (5, 5)
    harness.finish()
    assert free.tokens[2:] == plain_ort.greedy(tiny_llama, [1, 2], 30)
    alone = Harness(tiny_llama).answer([1, 2], 30, regex="(ab|cd){3}", temperature=1)
    assert bound.tokens == alone.tokens and len(bound.tokens) == 8


def test_a_request_that_breaks_a_step_fails_alone(harness, tiny_llama, monkeypatch):
    good, bad = harness.add([1, 2, 3], 12), harness.add([4, 5, 6], 12)
    real_step = harness.loop.decoder.step

    def step(chunks):
        outcome = real_step(chunks)
        if any(chunk.tokens is bad.tokens and chunk.start == 6 for chunk in chunks):
            raise RuntimeError("boom")
        return outcome

    monkeypatch.setattr(harness.loop.decoder, "step", step)
    harness.finish()
    assert isinstance(harness.sent[bad][-1], GreenroomError)
    assert good.tokens[3:] == plain_ort.greedy(tiny_llama, [1, 2, 3], 12)
    assert not harness.loop.scheduler.page_pools[0].holders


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
