"""The sampled distributions, against a softmax that knows nothing of Gumbel noise."""

import numpy as np
import pytest

from greenroom.kernels import host_draw
from greenroom.kernels.draw import Draw, Want, draw, draw_key, gumbel_noise
from greenroom.kernels.host_draw import pick_on_host

LOGITS = np.random.default_rng(0).normal(0, 1.2, 23).astype(np.float32)
DRAWS = 6000


def draw_on_host(logits, settings, banned=()):
    return int(pick_on_host(logits, Want(settings), [], banned)[0])


def probabilities(logits, settings):
    """Each filter sees the renormalised result of the one before."""
    p = np.exp(logits.astype(float) / settings.temperature)
    likeliest = np.argsort(-p)
    p[likeliest[settings.top_k or len(p) :]] = 0
    mass_before = (np.cumsum(p[likeliest]) - p[likeliest]) / p.sum()
    p[likeliest[mass_before >= settings.top_p]] = 0
    p[p < settings.min_p * p.max()] = 0
    return p / p.sum()


def assert_follows(tokens, p):
    counts = np.bincount(tokens, minlength=len(p))
    assert not counts[p == 0].any()
    expected, freedom = len(tokens) * p[p > 0], np.count_nonzero(p) - 1
    chi_square = ((counts[p > 0] - expected) ** 2 / expected).sum()
    assert chi_square < freedom + 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("drawer", [draw, draw_on_host])
@pytest.mark.parametrize(
    "settings",
    [
        Draw(1),
        Draw(0.7),
        Draw(3),
        Draw(1, top_k=5),
        Draw(0.8, top_p=0.7),
        Draw(1.5, min_p=0.3),
        Draw(1.3, top_k=12, top_p=0.8, min_p=0.2),
    ],
    ids=str,
)
def test_tokens_follow_the_filtered_softmax(drawer, settings):
    tokens = [drawer(LOGITS, settings._replace(key=draw_key(7, n))) for n in range(DRAWS)]
    assert_follows(tokens, probabilities(LOGITS, settings))


def test_neighbouring_seeds_and_positions_draw_independently():
    def coin(seed, position):
        return draw_on_host(np.zeros(4, np.float32), Draw(1, draw_key(seed, position)))

    triples = [16 * coin(n, 1) + 4 * coin(n + 1, 0) + coin(n, 0) for n in range(0, DRAWS, 2)]
    assert_follows(triples, np.full(64, 1 / 64))


def test_the_noise_over_a_vocabulary_is_gumbel():
    noise = gumbel_noise(np.arange(200_000), draw_key(0, 0)).astype(float)
    quantiles = (np.exp(-np.exp(-noise)) * 100).astype(int)
    assert_follows(quantiles, np.full(100, 0.01))


@pytest.mark.parametrize("compiled", [True, False])
def test_a_banned_token_is_never_drawn_and_the_logits_are_left_alone(compiled, monkeypatch):
    if not compiled:
        monkeypatch.setattr(host_draw, "best_library", lambda: None)
    logits = np.array([1, 9, 2, 0], np.float32)
    assert draw_on_host(logits, Draw(), banned=[1]) == 2
    assert logits.tolist() == [1, 9, 2, 0]
