"""Drawing a token by Gumbel-max, in NumPy: the definition that every target follows.

The winner is the allowed token with the largest `logit + temperature * noise`. A token's noise is
a hash of its id and a key, so a draw needs no generator state and no sum over the vocabulary.
"""

from typing import NamedTuple

import numpy as np

from greenroom.kernels.arrays import Array

NO_TOKEN = -1  # every logit was NaN or -inf
_MASK_64 = 2**64 - 1


class Draw(NamedTuple):
    temperature: float = 0.0
    key: int = 0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0


def draw_key(seed: int, position: int) -> int:
    return _splitmix(_splitmix(seed) + position)


def _splitmix(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) & _MASK_64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK_64
    return state ^ state >> 31


def _scramble(bits: Array) -> Array:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    scrambled: Array = bits ^ bits >> 16
    return scrambled


def gumbel_noise(tokens: Array, key: int) -> Array:
    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    bits = _scramble(_scramble(tokens.astype(np.uint32) ^ low) + high)
    # Large noise comes from uniforms near 0, where float32 is finest.
    uniform = ((bits >> 1).astype(np.float32) + np.float32(0.5)) * np.float32(2**-31)
    noise: Array = -np.log(-np.log1p(-np.minimum(uniform, np.float32(1 - 2**-24))))
    return noise


def draw(logits: Array, settings: Draw) -> int:
    """Filters apply in transformers' order: top-k, top-p, min-p. Ties at a cut stay in."""
    tokens = np.flatnonzero(logits > -np.inf)
    if not tokens.size:
        return NO_TOKEN
    if settings.temperature == 0:
        return int(tokens[logits[tokens].argmax()])
    tokens = tokens[logits[tokens] >= _lowest_allowed(logits[tokens], settings)]
    scores = logits[tokens] + np.float32(settings.temperature) * gumbel_noise(tokens, settings.key)
    return int(tokens[scores.argmax()])


def _lowest_allowed(logits: Array, settings: Draw) -> float:
    if 0 < settings.top_k < len(logits):
        logits = logits[logits >= np.partition(logits, -settings.top_k)[-settings.top_k]]
    if settings.top_p < 1 and logits.max() < np.inf:  # an infinite logit wins anyway
        logits = np.sort(logits)[::-1]
        mass = np.cumsum(np.exp((logits - logits[0]).astype(np.float64) / settings.temperature))
        logits = logits[: np.searchsorted(mass, settings.top_p * mass[-1]) + 1]
    if settings.min_p > 0:
        floor = logits.max() + settings.temperature * np.log(settings.min_p)
        return float(max(logits.min(), floor))
    return float(logits.min())
