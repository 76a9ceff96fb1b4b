"""The loop on real back ends, a turn at a time."""

from functools import partial

import numpy as np
import pytest

from greenroom import GreenroomError
from greenroom.pipeline.backends.seams import Outcome
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.decode.inputs import SequenceInputs
from greenroom.pipeline.decode.loop import DecodeLoop, Job
from greenroom.pipeline.decode.sampling.grammar import Constraints, compile_constraint
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.decode.sequence import Sequence
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from support import architectures, bidirectional, plain_ort
from support.architectures import ARCHITECTURES, GROUPED, VOCABULARY, Decoder, plain_logits
from support.blocks import check_owners
from support.pipelines import token_ids


class Harness:
    """With `runs_ahead`, the loop treats the decoder as it does a GPU."""

    def __init__(self, folder, backend="native", runs_ahead=False, **options):
        self.spec = read_package(folder)
        defaults = {"device": "cpu", "precision": "f32", "prefill_chunk": 8, "threads": 1}
        options = EngineOptions(backend=backend, **defaults | options)
        decoder = open_decoder(self.spec, options).component
        decoder.runs_ahead = runs_ahead
        self.loop, self.sent = DecodeLoop(decoder, None, share_prefixes=options.cache), {}

    def add(self, prompt, count, regex=None, **settings):
        sequence = Sequence(len(self.sent), list(prompt), len(prompt))
        constraint = regex and Constraints(self.spec).start(compile_constraint(None, regex, None))
        settings = Sampling(max_tokens=count, **settings)
        sampler = Sampler(settings, len(prompt), self.spec.vocab_size, constraint)
        inputs = SequenceInputs(self.spec, {}, prompt)
        sequence.spans = inputs.spans
        self.loop.add(Job(sequence, sampler, inputs, self.sent.setdefault(sequence, []).append))
        return sequence

    def finish(self):
        while self.loop.turn():
            pass

    def answer(self, prompt, count, **settings):
        sequence = self.add(prompt, count, **settings)
        self.finish()
        return sequence

    def received(self, sequence):
        updates = self.sent[sequence]
        names = ("tokens", "logprobs", "prompt_logprobs")
        return [[item for update in updates for item in getattr(update, n)] for n in names]


@pytest.fixture(params=[("native", False), ("native", True), ("ort", False)], ids=str)
def harness(request, tiny_llama):
    return Harness(tiny_llama, *request.param)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    layers = {
        "dense": (GROUPED, Decoder.mlp),
        "windowed": (partial(GROUPED, local_window_size=20), Decoder.mlp, GROUPED),
        "hybrid": ARCHITECTURES["hybrid"],
    }
    made = {n: architectures.write(tmp_path_factory.mktemp(n), *own) for n, own in layers.items()}
    return made | {"bidirectional": bidirectional.write(tmp_path_factory.mktemp("spans"))}


def random_request(random, stems):
    def one_of(*values):
        return values[random.integers(len(values))]

    own = random.integers(0, VOCABULARY, one_of(1, 5, 20)).tolist()
    return {
        "prompt": one_of(*stems)[: one_of(0, 31, 40, 64, 70)] + own,
        "count": int(random.integers(1, 70)),
        "seed": int(random.integers(99)),
        "logprobs": 2,
        "prompt_logprobs": one_of(*[None] * 7, 1),
        "stop_tokens": one_of([], [3]),
        **one_of({}, {"temperature": 1}, {"temperature": 2, "top_k": 20, "top_p": 0.9}),
        **one_of({}, {"repetition_penalty": 1.3, "frequency_penalty": 0.5}, {"logit_bias": {5: 3}}),
    }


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


def fail_now_and_then(decoder, random):
    """Some steps of several sequences fail once they have run: at once, or when they are read."""
    real_step = decoder.step

    def fail():
        raise RuntimeError("a passing fault")

    def step(chunks):
        outcome, luck = real_step(chunks), random.random() if len(chunks) > 1 else 1
        return fail() if luck < 0.03 else Outcome(True, fail) if luck < 0.06 else outcome

    decoder.step = step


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
