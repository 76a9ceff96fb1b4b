"""The model's own head for multi-token prediction, from a checkpoint to drafts."""

import json
from functools import cache

import numpy as np
import onnx
import pytest

import greenroom
from greenroom.pipeline.backends.native.compile.decoder import HIDDEN
from greenroom.pipeline.convert import convert
from greenroom.pipeline.decode.speculation.mtp import Mtp
from greenroom.pipeline.decode.speculation.proposer import Draft
from support import mtp
from support.blocks import check_owners
from support.families import RECIPES
from support.loops import Harness, fail_now_and_then, random_request
from support.recipes import ANSWER_TOKENS, read_record, with_paths
from support.speculation import speculator_with, total

ENGINE = {"in_process": True, "device": "cpu", "precision": "f32", "prefill_chunk": 24}
TEXT = "qwen3_5_text-defaults"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    @cache
    def package(name):
        folder = tmp_path_factory.mktemp(name)
        convert(mtp.write(folder / "checkpoint", name), folder / "package", name)
        return folder / "package"

    return package


def eager_head(pipe):
    """Its proposer, which from now on is the only one, and whose drafts cost nothing."""
    [member] = pipe._driver.pools["decoder"].members
    loop = member._replica._actor._thread._loop
    [head] = [each for each in loop.speculator.proposers if isinstance(each, Mtp)]
    loop.speculator = speculator_with([head])
    return head


def assert_answers_without_a_head(folder):
    [answer], harness = read_record(TEXT)["answers"], Harness(folder)
    prompt = answer["input_ids"]
    assert harness.answer(prompt, ANSWER_TOKENS).tokens == prompt + answer["tokens"]
    assert harness.loop.decoder.mtp is None


def ask(pipe, question, **settings):
    return pipe.generate(**with_paths(question), ignore_eos=True, logprobs=1, **settings)


@pytest.mark.parametrize("name", mtp.NAMES)
def test_its_drafts_are_those_of_transformers_layers(package, name):
    onnx.checker.check_model(package(name) / "mtp.onnx")
    references = read_record(name)["answers"], json.loads(mtp.DRAFTS.read_text())[name]
    with greenroom.load(package(name), speculate="mtp", cache=False, **ENGINE) as pipe:
        head, guesses = eager_head(pipe), {}
        propose, extend = head.propose, head._extend

        def record(shadow, pick):
            guesses.setdefault(shadow.seen - shadow.job.sequence.prompt_len, []).append(pick[:2])
            return extend(shadow, pick)

        def right_at_times(jobs, price):
            """A random head is never right, and it must also go on from drafts that were."""
            propose(jobs, price)
            done = len(jobs[0].sequence.tokens) - jobs[0].sequence.prompt_len
            tokens = [*answer["tokens"][done:][: (done + 2) % 3], 0]
            return [Draft(tokens, [0.9] * len(tokens))]

        head.propose, head._extend = right_at_times, record
        for question, answer, drafts in zip(RECIPES[name].questions, *references, strict=True):
            guesses.clear()
            assert ask(pipe, question, max_tokens=ANSWER_TOKENS).tokens == answer["tokens"]
            for done in (1, 2, 4, 5, 7):
                found = guesses[done][: mtp.DEPTH]
                np.testing.assert_allclose(found, drafts[done - 1], atol=3e-3)


@pytest.mark.parametrize("settings", [{}, {"temperature": 3, "seed": 1}], ids=str)
def test_answers_about_pictures_stay_the_same_also_from_the_cache(package, settings):
    folder, questions = package("qwen3_5_moe"), RECIPES["qwen3_5_moe"].questions[2:3] * 2
    with greenroom.load(folder, speculate="off", **ENGINE) as pipe:
        plain = [ask(pipe, each, max_tokens=20, **settings) for each in questions]
    with greenroom.load(folder, **ENGINE) as pipe:
        eager_head(pipe)
        results = [ask(pipe, each, max_tokens=20, **settings) for each in questions]
    assert [(r.tokens, r.logprobs) for r in results] == [(r.tokens, r.logprobs) for r in plain]
    assert results[-1].cached_tokens and all(result.drafted_tokens for result in results)
    assert not settings or all(result.accepted_tokens for result in results)


def test_no_draft_changes_a_bit_or_leaks_a_page(package, generators, caplog):
    alone = Harness(package(TEXT), precision="auto", prefill_chunk=256, speculate="off")
    accepted = cached = preemptions = 0
    for number, random in enumerate(generators(4)):
        pool = {"prefill_chunk": (4, 45)[number // 2 % 2], "kv_pages": (6, 40, 7)[number % 3]}
        harness = Harness(package(TEXT), runs_ahead=number % 2, precision="auto", **pool)
        loop, stems, expected = harness.loop, random.integers(0, 256, (2, 70)).tolist(), {}
        head = Mtp(loop.decoder.mtp, harness.spec.mtp.io)
        loop.speculator = speculator_with([head], row_cost=random.choice([0.02, 0.2]))
        fail_now_and_then(loop.decoder, random)
        while len(expected) < 10 or loop.jobs:
            if len(expected) < 10 and random.random() < 0.2:
                request = random_request(random, stems)
                if len(expected) % 2:  # even a random head agrees where the noise decides
                    request |= {"temperature": 5, "top_k": 0, "top_p": 1}
                expected[harness.add(**request)] = alone.received(alone.answer(**request))
            loop.turn()
            check_owners(loop.scheduler)
        assert not head.pool.holders
        assert {sequence: harness.received(sequence) for sequence in expected} == expected
        accepted += total(harness, "accepted_tokens")
        cached += total(harness, "cached_tokens")
        preemptions += loop.scheduler.preemptions
    assert accepted and cached and preemptions
    assert "speculation failed" not in caplog.text


def test_rows_that_waited_for_a_draft_give_the_same_one(package):
    drafts = []
    for idle_steps in (0, 90):
        harness = Harness(package(TEXT))
        head = Mtp(harness.loop.decoder.mtp, harness.spec.mtp.io)
        sequences, propose, seen = [harness.add([n, 2, 3], 99) for n in range(4)], head.propose, {}

        def never_checked(jobs, price, propose=propose, seen=seen, idle_steps=idle_steps):
            if len(jobs[-1].sequence.tokens) > idle_steps:
                for job, draft in zip(jobs, propose(jobs, price), strict=True):
                    seen[job.sequence.id, len(job.sequence.tokens)] = draft.tokens[:1]
            return [Draft() for _ in jobs]

        head.propose, harness.loop.speculator = never_checked, speculator_with([head])
        harness.finish()
        drafts.append([seen[each.id, length] for each in sequences for length in range(95, 100)])
    assert all(drafts[0]) and drafts[0] == drafts[1]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe_text"], ids=["tied", "untied"])
@pytest.mark.parametrize("precision", ["auto", "int4"])
def test_the_logits_matrix_is_held_once(package, name, precision):
    decoder = Harness(package(name), precision=precision).loop.decoder
    ours, theirs = ([*each.executor._panels.values()] for each in (decoder.mtp, decoder))
    shared = [panels for panels in ours if any(panels is other for other in theirs)]
    assert len(shared) == 1 and shared[0].nbytes >= 320 * 64


@pytest.mark.parametrize("speculate", ["off", "lookup"])
def test_nothing_is_paid_for_a_head_that_is_not_asked_for(package, speculate):
    decoder = Harness(package(TEXT), speculate=speculate).loop.decoder
    assert decoder.mtp is None and HIDDEN not in decoder.executor.plan.outputs
    assert len(decoder.executor.plan.head) > len(Harness(package(TEXT)).loop.decoder._plan.head)


def test_ort_runs_the_model_without_it(package):
    [answer] = read_record(TEXT)["answers"]
    with greenroom.load(package(TEXT), backend="ort", **ENGINE) as pipe:
        assert (
            pipe.generate(input_ids=answer["input_ids"], max_tokens=4).tokens
            == answer["tokens"][:4]
        )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers = 2"),
        ({"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings = True"),
        ({"shapes": {"mtp.norm.weight": [3]}}, "mtp.norm.weight"),
    ],
)
def test_a_head_that_is_not_followed_is_left_out(tmp_path, caplog, changes, reason):
    convert(mtp.write(tmp_path / "checkpoint", TEXT, **changes), folder := tmp_path / "with", TEXT)
    assert reason in caplog.text
    assert_answers_without_a_head(folder)
    with pytest.raises(greenroom.InputError, match="no head for multi-token prediction"):
        greenroom.load(folder, speculate="mtp", **ENGINE)


@pytest.mark.parametrize("reason", ["mtp.onnx is missing", "this operator is not supported"])
def test_a_model_loads_without_a_head_that_does_not(tmp_path, caplog, reason):
    convert(mtp.write(tmp_path / "checkpoint", TEXT), folder := tmp_path / "package", TEXT)
    graph = onnx.load(folder / "mtp.onnx", load_external_data=False)
    (folder / "mtp.onnx").unlink()
    if "operator" in reason:
        next(node for node in graph.graph.node if node.op_type == "Add").op_type = "Mod"
        (folder / "mtp.onnx").write_bytes(graph.SerializeToString())
    assert_answers_without_a_head(folder)
    assert reason in caplog.text


def test_a_head_comes_out_of_the_decoders_budget(package):
    budget = {"components": {"decoder": {"memory_gib": 0.004}}}
    plain = Harness(package(TEXT), speculate="off", **budget).loop.decoder
    decoder = Harness(package(TEXT), **budget).loop.decoder
    shared = 2 * 320 * 64 * 2  # the token table and the logits' matrix
    assert 0 < decoder.page_count < plain.page_count
    assert decoder.budget_taken + decoder.mtp.budget_taken - shared <= 0.004 * 2**30
