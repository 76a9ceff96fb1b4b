"""From logits to a token, in NumPy: the definition that every target follows.

The logits are adjusted, and a token is drawn by Gumbel-max: the winner is the allowed token with
the largest `logit + temperature * noise`. A token's noise is a hash of its id and a key, so a draw
needs no generator state and no sum over the vocabulary.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.rounding import ceil_div

NO_TOKEN = -1  # every logit was NaN or -inf
MAX_ALTERNATIVES = 20
PICK_WIDTH = 2 + 2 * MAX_ALTERNATIVES
_MASK_64 = 2**64 - 1


class Draw(NamedTuple):
    temperature: float = 0.0
    key: int = 0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0


class Penalties(NamedTuple):
    repetition: float = 1.0  # for every token so far
    presence: float = 0.0  # these two, for those from `answer_start` on
    frequency: float = 0.0
    answer_start: int = 0


class Want(NamedTuple):
    """What is to be made of one row's logits."""

    draw: Draw = Draw()
    penalties: Penalties = Penalties()
    bias: Array | None = None  # for every token. While it is the same array, it is sent once
    allowed: Array | None = None  # a bit for each token, in uint32 words
    # The tokens from here on compete as one: if they outweigh each earlier token, one of them wins.
    rivals_from: int = 0
    alternatives: int = -1  # how many of the likeliest tokens to score; -1 scores nothing at all
    scored: int = NO_TOKEN  # the token to score, if not the drawn one
    scores_adjusted: bool = False  # the adjusted logits, and not the model's own

    @property
    def is_penalised(self) -> bool:
        return self.penalties[:3] != (1, 0, 0)

    @property
    def is_adjusted(self) -> bool:
        is_masked = self.allowed is not None or self.rivals_from > 0
        return is_masked or self.is_penalised or self.bias is not None or self.scores_adjusted


def mask_words(vocabulary: int) -> int:
    return ceil_div(vocabulary, 32)


def mask_of(is_allowed: Array) -> Array:
    """As `Want.allowed` has it."""
    padded = np.pad(is_allowed, (0, -len(is_allowed) % 32))
    return np.packbits(padded, bitorder="little").view(np.uint32)


def adjusted(logits: Array, want: Want, history: Sequence[int], banned: Sequence[int]) -> Array:
    """`history` is the sequence's tokens, up to the row's own."""
    logits, (repetition, presence, frequency, answer_start) = logits.copy(), want.penalties
    if want.is_penalised:
        tokens = np.asarray(history, np.intp)
        seen, factor = logits[tokens], np.float32(repetition)
        logits[tokens] = np.where(seen > 0, seen / factor, seen * factor)
        if presence or frequency:
            logits[tokens[answer_start:]] -= np.float32(presence)
            np.subtract.at(logits, tokens[answer_start:], np.float32(frequency))
    if want.bias is not None:
        logits += want.bias
    if want.allowed is not None:
        bits = np.unpackbits(want.allowed.view(np.uint8), count=len(logits), bitorder="little")
        logits = np.where(bits, logits, np.float32(-np.inf))
    if banned:
        logits[list(banned)] = -np.inf
    if first := want.rivals_from:
        numbers = np.fmax(logits, -np.inf)
        if np.logaddexp.reduce(numbers[first:]) > numbers[:first].max():
            logits[:first] = -np.inf
    return logits


def pick_of(logits: Array, want: Want, drawn: int) -> Array:
    """The drawn token, the scored one's log-probability, the likeliest tokens, and theirs.

    Unused places hold 0, or NO_TOKEN where too few tokens are possible.
    """
    pick = np.zeros(PICK_WIDTH, np.float32)
    pick[0], scored = drawn, drawn if want.scored == NO_TOKEN else want.scored
    if want.alternatives < 0 or scored == NO_TOKEN:
        return pick
    logits = np.fmax(logits, -np.inf)
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(want.alternatives, len(logits))
    tied = np.flatnonzero((logits >= np.partition(logits, -count)[-count]) & (logits > -np.inf))
    best = tied[np.argsort(-logits[tied], kind="stable")[:count]] if count else tied[:0]
    tokens, their_logprobs = pick[2:].reshape(2, -1)
    pick[1], tokens[: want.alternatives] = logprobs[scored], NO_TOKEN
    tokens[: len(best)], their_logprobs[: len(best)] = best, logprobs[best]
    return pick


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
