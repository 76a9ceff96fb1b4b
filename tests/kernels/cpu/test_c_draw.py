"""The C sampler, which neither sorts nor normalises, against the definition in draw.py."""

import numpy as np
import pytest

from greenroom.kernels.draw import NO_TOKEN, Draw, draw, draw_key


@pytest.mark.parametrize("vocabulary", [1, 2, 15, 17, 1000, 49153])
def test_it_draws_the_token_that_numpy_draws(library, vocabulary):
    random = np.random.default_rng(vocabulary)
    for trial in range(150 if vocabulary <= 1000 else 20):
        logits = random.normal(0, random.choice([0.5, 4]), vocabulary).astype(np.float32)
        if trial % 3 == 0:
            logits = logits.round()  # ties at every cut
        logits[random.random(vocabulary) < 0.1] = random.choice([-np.inf, np.nan])
        settings = Draw(
            temperature=float(random.choice([0, 0.3, 1, 2.5])),
            key=draw_key(vocabulary, trial),
            top_k=int(random.choice([0, 1, 5, 40, vocabulary])),
            top_p=float(random.choice([1, 1, 0.93, 0.47, 0])),
            min_p=float(random.choice([0, 0, 0.05, 1])),
        )
        assert library.draw(logits, settings) == draw(logits, settings), settings


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.1}], ids=str)
def test_extreme_logits_and_temperatures(library, filters):
    logits = np.linspace(-1, 1, 50, dtype=np.float32)
    certain = np.where(np.arange(50) == 7, np.inf, logits).astype(np.float32)
    for drawer in (library.draw, draw):
        assert drawer(logits, Draw(1e-9, 1, **filters)) == 49
        assert drawer(logits, Draw(1e-42, 1, **filters)) == 49
        assert drawer(certain, Draw(1, 1, **filters)) == 7
        for nothing in (np.nan, -np.inf):
            assert drawer(np.full(50, nothing, np.float32), Draw(1, 1, **filters)) == NO_TOKEN


def test_a_top_k_past_32_bits_keeps_every_token(library):
    logits = np.linspace(0, 1, 50, dtype=np.float32)
    for key in range(10):
        assert library.draw(logits, Draw(1, key, top_k=2**32 + 1)) == draw(logits, Draw(1, key))
