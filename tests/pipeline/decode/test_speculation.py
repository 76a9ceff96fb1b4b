"""Drafts change how many steps an answer takes, and nothing else."""

import json
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import greenroom
from greenroom.pipeline.decode.speculation.costs import StepCosts
from greenroom.pipeline.decode.speculation.draft_model import DraftModel
from greenroom.pipeline.decode.speculation.forced import Forced
from greenroom.pipeline.decode.speculation.lookup import Lookup
from greenroom.pipeline.decode.speculation.proposer import Price
from support import plain_ort
from support.architectures import VOCABULARY
from support.blocks import check_owners
from support.checkpoints import TOKEN_IDS, write_llama
from support.loops import Harness, fail_now_and_then, random_request
from support.speculation import Oracle, speculator_with, total

ENGINE = {"in_process": True, "device": "cpu", "precision": "f32"}


@pytest.mark.parametrize("name", ["dense", "windowed", "hybrid", "experts"])
def test_no_draft_changes_a_bit_or_leaks_a_block(models, name, generators, caplog):
    alone = Harness(models[name], precision="auto", prefill_chunk=256, cache=False)
    drafted = accepted = 0
    for number, random in enumerate(generators(4)):
        pool = {"precision": "auto", "prefill_chunk": int(random.choice([4, 45]))}
        pool["kv_pages"] = int(random.choice([5, 7, 40]))
        harness, answers = Harness(models[name], runs_ahead=number % 2, **pool), {}
        small = Harness(models[str(random.choice([name, "hybrid"]))], **pool).loop.decoder
        model = DraftModel(small, VOCABULARY, {7}, share_prefixes=True)
        proposers = [Oracle(answers, random)] if number < 2 else [Lookup(), model]
        loop, stems = harness.loop, random.integers(0, VOCABULARY, (2, 70)).tolist()
        loop.speculator, expected = speculator_with(proposers), {}
        fail_now_and_then(loop.decoder, random)
        while len(expected) < 10 or loop.jobs:
            if len(expected) < 10 and random.random() < 0.2:
                request = random_request(random, stems)
                plain, sequence = alone.answer(**request), harness.add(**request)
                answers[sequence.id], expected[sequence] = plain.tokens, alone.received(plain)
            if loop.jobs and random.random() < 0.02:
                loop.cancel(int(random.choice(list(loop.jobs))))
            loop.turn()
            check_owners(loop.scheduler)
            check_owners(model.scheduler)

        for scheduler in (loop.scheduler, model.scheduler):
            assert not any(keeper.pool.holders for keeper in scheduler.keepers)
        for sequence, whole in expected.items():
            found = harness.received(sequence)
            if not any(update.finish_reason for update in harness.sent[sequence]):  # cancelled
                whole = [each[: len(part)] for part, each in zip(found, whole, strict=True)]
            assert found == whole
        drafted += total(harness, "drafted_tokens")
        accepted += total(harness, "accepted_tokens")
    assert 0 < accepted < drafted
    assert "speculation failed" not in caplog.text


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.5, "top_k": 30, "seed": 5}], ids=str)
def test_a_model_that_drafts_for_itself_is_always_right(models, settings):
    harness, small = Harness(models["hybrid"], prefill_chunk=64), Harness(models["hybrid"])
    model = DraftModel(small.loop.decoder, VOCABULARY, (), share_prefixes=True)
    harness.loop.speculator = speculator_with([model])
    harness.answer([1, 2, 3], 60, repetition_penalty=1.2, **settings)
    assert total(harness, "accepted_tokens") == total(harness, "drafted_tokens") > 45


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_grammar_binds_every_draft_and_gives_its_own(tiny_llama, temperature):
    request = {"regex": "(éü the heir: [0-9]{2}, ){4}", "temperature": temperature, "logprobs": 1}
    alone = Harness(tiny_llama)
    plain = alone.answer([1, 2], 99, **request)
    for proposer in (Forced(), Oracle({0: plain.tokens}, np.random.default_rng(0))):
        harness = Harness(tiny_llama)
        harness.loop.speculator = speculator_with([proposer])
        assert harness.received(harness.answer([1, 2], 99, **request)) == alone.received(plain)
        assert total(harness, "accepted_tokens") > 10


def test_lookup_follows_the_longest_match_and_not_the_latest():
    lookup, tokens = Lookup(), [1, 2, 3, 4, 5, 9, 3, 8, 1, 2]
    job = type("Job", (), {"sequence": SimpleNamespace(tokens=tokens)})()
    lookup.promise(job)
    tokens.append(3)
    assert lookup.promise(job) > 0.4
    [draft] = lookup.propose([job], Price(1, 1, 0.05))
    assert draft.tokens[:3] == [4, 5, 9]
    tokens.append(77)
    assert lookup.promise(job) == 0


@pytest.mark.parametrize(
    ("answers", "chance", "row_cost", "depth"),
    [(1, 0.99, 0.01, 15), (1, 0.7, 0.15, 3), (1, 0.15, 0.15, 0), (40, 0.7, 0.15, 0)],
)
def test_the_depth_is_the_one_that_gives_the_most_tokens_a_second(answers, chance, row_cost, depth):
    job = {"sequence": SimpleNamespace(id=0, tokens=[])}
    jobs = [type("Job", (), job)() for _ in range(answers)]
    drafts = speculator_with([Oracle([range(20)], chance=chance)], row_cost).drafts(jobs)
    assert [len(drafts.get(job, ())) for job in jobs] == [depth] * answers


@pytest.mark.parametrize(("row_cost", "waits"), [(0.01, range(1, 9)), (2, range(1, 5))])
def test_a_gpu_stops_running_ahead_only_while_drafts_pay(tiny_llama, row_cost, waits):
    plain = Harness(tiny_llama).answer([1, 2], 50)
    harness = Harness(tiny_llama, runs_ahead=True, prefill_chunk=64)
    speculator = harness.loop.speculator = speculator_with([Oracle({0: plain.tokens})], row_cost)
    speculator.drafts = mock.Mock(wraps=speculator.drafts)
    assert harness.answer([1, 2], 50).tokens == plain.tokens
    assert speculator.drafts.call_count in waits
    assert bool(total(harness, "accepted_tokens")) == (row_cost < 1)


def test_sizes_that_were_timed_at_different_paces_still_compare():
    costs = StepCosts(8)
    for pace, sizes in ((1, [1, 4] * 20), (3, [1] * 30)):
        for rows in sizes:
            costs.note(rows, pace * (1 + 0.2 * (rows - 1)))
    np.testing.assert_allclose(costs.seconds[[1, 2, 4]], [3, 3.6, 4.8], rtol=0.15)


def test_results_count_drafts_and_a_stop_string_cuts_within_them(tiny_llama, tmp_path):
    draft = write_llama(tmp_path / "draft")  # the same weights
    with greenroom.load(tiny_llama, speculate="off", **ENGINE) as pipe:
        plain = pipe.generate(input_ids=[1, 2], max_tokens=40)
    stop = [text for text in plain.text[20:] if text.isascii() and text not in plain.text[:20]][:1]
    with greenroom.load(tiny_llama, draft=draft, **ENGINE) as pipe:
        [member] = pipe._driver.pools["decoder"].members
        loop = member._replica._actor._thread._loop
        loop.speculator = speculator_with(loop.speculator.proposers)
        whole, cut = (pipe.generate(input_ids=[1, 2], max_tokens=40, stop=s) for s in ([], stop))
    assert whole.tokens == plain_ort.greedy(tiny_llama, [1, 2], 40)
    assert (whole.captured_steps, plain.drafted_tokens) == (39, 0)
    assert 20 < whole.accepted_tokens <= whole.drafted_tokens
    assert cut.text == plain.text.partition(stop[0])[0]


def test_a_guessed_placeholder_is_never_fed(tiny_vlm):
    """With no features to stand for, it would embed as NaN, and spoil the rows beside it."""
    guesses = defaultdict(lambda: [TOKEN_IDS["<image>"]] * 99)
    with greenroom.load(tiny_vlm, **ENGINE) as pipe:
        [member] = pipe._driver.pools["decoder"].members
        speculator = member._replica._actor._thread._loop.speculator
        speculator.proposers, speculator.costs = [Oracle(guesses)], speculator_with([]).costs
        result = pipe.generate(input_ids=[1, 2], max_tokens=20)
    assert result.tokens == plain_ort.greedy(tiny_vlm, [1, 2], 20)


def test_a_draft_with_another_vocabulary_is_refused(tiny_llama, tmp_path):
    path = write_llama(tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids |= {token: 255 - number for token, number in ids.items() if number < 256}
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(greenroom.InputError, match="another vocabulary"):
        greenroom.load(tiny_llama, draft=path.parent, **ENGINE)
    with pytest.raises(greenroom.InputError, match="needs speculate=auto"):
        greenroom.load(tiny_llama, draft=tiny_llama, speculate="off", **ENGINE)
