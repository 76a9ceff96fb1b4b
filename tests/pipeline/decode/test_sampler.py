from collections import Counter

import numpy as np
import pytest

from greenroom.kernels.host_draw import pick_on_host
from greenroom.pipeline.decode.sampling.sampler import Sampler, token_logprob
from greenroom.pipeline.decode.sampling.settings import Sampling
from support.samplers import pick_after

LOGITS = np.random.default_rng(0).normal(0, 1.5, 24).astype(np.float32)
PROMPT, ANSWER = [3, 5, 5, int(LOGITS.argmax())], [7, 7, 3, 9]


def expected_probabilities(s):
    """The textbook chain, one token at a time."""
    logits = LOGITS.astype(float)
    for token in {*PROMPT, *ANSWER}:
        logits[token] *= 1 / s.repetition_penalty if logits[token] > 0 else s.repetition_penalty
    for token, count in Counter(ANSWER).items():
        logits[token] -= s.presence_penalty + s.frequency_penalty * count
    for token, bias in s.logit_bias.items():
        logits[token] += bias
    weights = np.exp(logits / s.temperature)
    order = np.argsort(-weights)
    weights[order[s.top_k or len(order) :]] = 0
    weights /= weights.sum()
    weights[order[np.cumsum(weights[order]) - weights[order] >= s.top_p]] = 0
    weights[weights < s.min_p * weights.max()] = 0
    return weights / weights.sum()


CHAIN = {
    "top_k": 12,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.5,
    "presence_penalty": 0.7,
    "frequency_penalty": 0.6,
    "logit_bias": {2: 2.0, 7: 1.5},
}


@pytest.mark.parametrize("options", [{}, *({k: v} for k, v in CHAIN.items()), CHAIN], ids=str)
def test_draws_follow_the_reference_distribution(options):
    settings, draws = Sampling(temperature=0.8, seed=1, **options), 4000
    sampler, so_far = Sampler(settings, len(PROMPT), len(LOGITS)), PROMPT + ANSWER
    wants = (sampler.want(len(so_far) + position) for position in range(draws))
    tokens = [int(pick_on_host(LOGITS, want, so_far)[0]) for want in wants]
    counts, expected = np.bincount(tokens, minlength=24), draws * expected_probabilities(settings)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    flat = np.zeros(5000, np.float32)

    def draw(seed, prompt, answer=()):
        return pick_after(prompt, answer, flat, temperature=1, seed=seed)[0]

    assert draw(1, [1, 2, 3]) == draw(1, [9], [8, 7])
    assert len({draw(1, [1, 2, 3]), draw(2, [1, 2, 3]), draw(1, [1, 2])}) == 3


def test_logprobs_are_of_the_unadjusted_logits():
    pick = pick_after(PROMPT, [], LOGITS, logprobs=3, logit_bias={0: 100})
    assert pick[0] == 0
    expected = np.log(np.exp(LOGITS.astype(float)) / np.exp(LOGITS.astype(float)).sum())
    best = np.argsort(-expected)[:3]
    assert token_logprob(pick, 0, 3) == {
        "token": 0,
        "logprob": pytest.approx(expected[0], abs=1e-5),
        "top_tokens": best.tolist(),
        "top_logprobs": pytest.approx(expected[best], abs=1e-5),
    }
