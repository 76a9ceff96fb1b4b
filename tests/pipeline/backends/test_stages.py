"""A decoder in stages gives the bits of one. `tests/cluster` has them as actors."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest

import greenroom
from greenroom import InputError
from greenroom.kernels.plan.cuts import borders, cut
from greenroom.kernels.storage import weight_bytes
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.convert import convert
from greenroom.pipeline.decode.speculation.draft_model import DraftModel
from greenroom.pipeline.decode.speculation.mtp import Mtp
from greenroom.pipeline.errors import FaultError
from greenroom.pipeline.package.reader import read_package
from support import architectures, mtp
from support.architectures import ARCHITECTURES, EXPERTS, GROUPED, VOCABULARY, Decoder
from support.blocks import check_owners
from support.families import RECIPES
from support.loops import Harness, random_request
from support.recipes import read_record, with_paths
from support.speculation import Oracle, speculator_with, total

WINDOWED = partial(GROUPED, local_window_size=9)
MODELS = {
    "dense": [GROUPED, Decoder.mlp] * 3,
    "mixed": [Decoder.delta_rule, EXPERTS, WINDOWED, Decoder.mlp, GROUPED, Decoder.delta_rule],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: architectures.write(tmp_path_factory.mktemp(name), *MODELS[name]) for name in MODELS
    }


@pytest.mark.parametrize(
    ("name", "precision", "counts"),
    [
        ("qwen3_vl", "int8", (2, 3)),
        ("qwen3_5_moe", "int4", (2, 3)),
        ("lfm2", "auto", (3,)),
        ("gemma3", "auto", (2, 3)),
        ("gemma3n", "auto", (2,)),
        ("gemma4", "f32", (2,)),
        ("phi3-longrope", "auto", (2,)),
    ],
    ids=str,
)
def test_families_give_the_bits_of_one_stage(tmp_path, name, precision, counts):
    recipe, package = RECIPES[name], tmp_path / "package"
    convert(recipe.write(tmp_path / "checkpoint", read_record(name)), package, name)
    engine = {"in_process": True, "device": "cpu", "precision": precision, "prefill_chunk": 24}
    settings = {"max_tokens": 8, "temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 5}

    def answers(stages):
        with greenroom.load(package, stages=stages, threads=1, **engine) as pipe:
            results = [pipe.generate(**with_paths(q), **settings) for q in recipe.questions]
        return [(result.tokens, result.logprobs, result.captured_steps) for result in results]

    whole = answers(1)
    assert [answers(stages) for stages in counts] == [whole] * len(counts)


@pytest.mark.parametrize(("name", "stages"), [("dense", 2), ("mixed", 3), ("mixed", 4)])
def test_no_schedule_changes_a_bit(models, generators, name, stages):
    """With drafts, cache hits, cancels, and a pool so small that answers are preempted."""
    alone = Harness(models[name], cache=False)
    for random in generators(2):
        harness, answers, expected = Harness(models[name], stages=stages, kv_pages=9), {}, {}
        loop, stems = harness.loop, random.integers(0, VOCABULARY, (2, 70)).tolist()
        loop.speculator, deepest = speculator_with([Oracle(answers, random)]), 0
        while len(expected) < 14 or loop.jobs:
            if len(expected) < 14 and random.random() < 0.2:
                request = random_request(random, stems)
                plain, sequence = alone.answer(**request), harness.add(**request)
                answers[sequence.id], expected[sequence] = plain.tokens, alone.received(plain)
            if loop.jobs and random.random() < 0.01:
                loop.cancel(int(random.choice(list(loop.jobs))))
            loop.turn()
            check_owners(loop.scheduler)
            deepest = max(deepest, len(loop._flights))

        for sequence, whole in expected.items():
            found = harness.received(sequence)
            if not (harness.sent[sequence] and harness.sent[sequence][-1].finish_reason):
                whole = [each[: len(part)] for part, each in zip(found, whole, strict=True)]
            assert found == whole
        assert deepest == stages - 1 and total(harness, "accepted_tokens")
        assert not any(keeper.pool.holders for keeper in loop.scheduler.keepers)


def test_answers_are_spread_so_that_every_stage_has_a_step(models):
    harness, sizes = Harness(models["dense"], stages=3, prefill_chunk=64), []
    step = harness.loop.decoder.step
    harness.loop.decoder.step = lambda chunks: sizes.append(len(chunks)) or step(chunks)
    for token in range(9):
        harness.add([token], 20)
    harness.finish()
    assert sizes[0] == 9 and set(sizes[1:50]) == {3}


def test_the_head_drafts_beside_the_last_stage(tmp_path):
    convert(mtp.write(tmp_path / "checkpoint", "qwen3_5_text"), folder := tmp_path / "package", "")

    def answer(stages):
        harness = Harness(folder, stages=stages)
        head = Mtp(harness.loop.decoder.mtp, harness.spec.mtp.io)
        harness.loop.speculator = speculator_with([head], 0.15)
        tokens = harness.answer(range(5, 25), 20, temperature=8, seed=1).tokens
        return tokens, total(harness, "drafted_tokens"), total(harness, "accepted_tokens")

    assert answer(2) == (whole := answer(1)) and min(whole[1:]) > 0


def test_a_draft_model_keeps_its_place_in_answers_that_are_under_way(models):
    harness = Harness(models["mixed"], stages=3, prefill_chunk=64)
    small, starts = Harness(models["mixed"], prefill_chunk=64).loop.decoder, []
    step = small.step
    small.step = lambda chunks: starts.extend(chunk.start for chunk in chunks) or step(chunks)
    model = DraftModel(small, VOCABULARY, (), share_prefixes=False)
    harness.loop.speculator = speculator_with([model])
    for token in range(5):
        harness.add([token, 1, 2], 60)
    harness.finish()
    assert starts.count(0) == 5
    assert total(harness, "accepted_tokens") == total(harness, "drafted_tokens") > 5 * 45


def test_weights_beyond_the_machines_memory_are_refused_unless_a_budget_says(models, monkeypatch):
    size = weight_bytes(lower_decoder(read_package(models["dense"]), with_embedding=True).plan)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=size - 1))
    with pytest.raises(InputError, match=r"the decoder needs .* GiB at precision f32"):
        Harness(models["dense"])
    assert Harness(models["dense"], components={"decoder": {"memory_gib": 1}}).answer([1], 1).tokens


def test_nothing_runs_after_a_stage_has_missed_a_step(models, monkeypatch):
    harness = Harness(models["dense"], stages=3)
    middle = harness.loop.decoder._upstream._stages[1]
    with monkeypatch.context() as patch:
        patch.setattr(middle, "run", lambda *_: 1 / 0)
        first = harness.answer([1, 2], 3)
    for [error] in (harness.sent[first], harness.sent[harness.answer([1, 2], 3)]):
        assert isinstance(error, FaultError) and "division by zero" in str(error)


def test_only_the_residual_crosses_and_each_weight_is_in_one_stage(models):
    plan = lower_decoder(read_package(models["mixed"]), with_embedding=True).plan
    places = borders(plan)
    assert [border.layers for border in places] == [0, 1, 2, 3, 4]
    parts = [cut(plan, *pair) for pair in pairwise(places)]
    assert sum(map(weight_bytes, parts)) == weight_bytes(plan)
    for part in parts[1:]:
        assert sum(rows.width for rows in part.inputs.values()) == architectures.WIDTH


@pytest.mark.parametrize(
    ("layers", "options", "problem"),
    [
        (MODELS["dense"], {"stages": 4}, "at most 3 stages, not 4"),
        (ARCHITECTURES["shared KV, by masks"], {"stages": 3}, "at most 2 stages, not 3"),
        (ARCHITECTURES["encoder output"], {"stages": 2}, "at most 1 stage, not 2"),
        (MODELS["dense"], {"stages": 2, "backend": "ort"}, "stages need the native back end"),
    ],
)
def test_cuts_that_cannot_be_made_are_refused(tmp_path, layers, options, problem):
    with pytest.raises(InputError, match=problem):
        Harness(architectures.write(tmp_path, *layers), **options)
