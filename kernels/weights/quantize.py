"""Turning matrices into blocks of 8-bit or 4-bit codes. The work waits until they are loaded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import fitting
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.plan import Constant, Deferred, Linear, Norm, Weight
from greenroom.kernels.reference import fitting as reference
from greenroom.kernels.rounding import round_up
from greenroom.kernels.weights.balance import Balance
from greenroom.kernels.weights.blocks import BLOCK, Blocks, Quantized
from greenroom.kernels.weights.disk_cache import cached_bytes

# Packed weights are cached by name, so a change to the method must change this.
METHOD = 2
# Each block tries these shares of its range. Clipping its ends can serve the rest better.
RANGES = {8: (1.0,), 4: (0.86, 0.92, 0.97, 1.02, 1.08)}


def quantized(weight: Constant, bits: int) -> Quantized:
    """`weight` is [depth, columns]."""
    return _fitted(weight.name, weight.shape, lambda: weight.array, bits)


def rounded(
    name: str | None, shape: tuple[int, ...], exact: Callable[[], Array], bits: int = 8
) -> Quantized:
    """For a matrix that is too large to keep. `exact` computes it whenever it is needed."""
    return replace(_fitted(name, shape, exact, bits), exact=exact)


def balanced(weights: tuple[Weight, ...], *, may_rescale: bool) -> tuple[Weight, ...]:
    """One product's weights, fitted to the input that they share if we round them to four bits."""
    ours = [
        (weight, weight.unrounded)
        for weight in weights
        if isinstance(weight, Quantized) and weight.unrounded and weight.bits == 4
    ]
    if len(ours) < len(weights):
        return weights
    names = [weight.name for weight in weights]
    name = f"{names}, {'rescaled' if may_rescale else 'weighed'}" if all(names) else None
    matrices = [matrix for _, matrix in ours]
    balance = Balance(name, weights[0].shape[0], matrices, may_rescale=may_rescale)
    return tuple(
        _fitted(name and f"{number} of {name}", weight.shape, matrix, weight.bits, balance)
        for number, (weight, matrix) in enumerate(ours)
    )


def rescaled(op: Linear) -> Linear:
    """With balanced weights, and a norm that divides the input by their gains."""
    weights = balanced(op.weights, may_rescale=True)
    if not (balance := _balance_of(weights[0])):
        return op

    def divided(vector: Constant) -> Constant:
        return Deferred(vector.shape, lambda: vector.array.astype(np.float32) / balance.gains)

    norm = op.norm or Norm(Constant(None, np.ones(op.x.width, np.float32)), 0, only_weighs=True)
    norm = replace(norm, weight=divided(norm.weight), bias=norm.bias and divided(norm.bias))
    return replace(op, weights=weights, norm=norm)


def recall_balances(ops: Sequence[Linear], folder: Path | None) -> None:
    """Norms need them at every load. Kept on disk, they spare it a look at the weights."""
    found = (_balance_of(op.weights[0]) for op in ops)
    balances = [balance for balance in found if balance and balance.may_rescale and balance.name]
    if not (folder and balances):
        return
    names, ends = [b.name for b in balances], np.cumsum([2 * b.depth for b in balances])
    parts = (balance.vectors.reshape(-1).view(np.uint8) for balance in balances)
    if (data := cached_bytes(folder, names, ".balances", parts, 4 * int(ends[-1]))) is not None:
        for balance, vectors in zip(balances, np.split(data.view("f4"), ends[:-1]), strict=True):
            balance.vectors = vectors.reshape(2, -1)


def column_cutter(weight: Weight) -> Callable[[slice], Weight]:
    """Gives runs of columns as weights of their own. What they have in common is done now, once."""
    if isinstance(weight, Constant):
        return lambda chosen: Constant(None, weight.array[:, chosen])
    if weight.unrounded is None:
        return partial(_some_lines, weight, weight.load())
    matrix = weight.unrounded()
    if weight.balance:
        _ = weight.balance.vectors

    def cut(chosen: slice) -> Quantized:
        part = matrix[:, chosen]
        fitted = _fitted(None, part.shape, lambda: part, weight.bits, weight.balance)
        return replace(fitted, exact=weight.exact and fitted.unrounded)

    return cut


def _some_lines(weight: Quantized, blocks: Blocks, chosen: slice) -> Quantized:
    own = blocks.lines(chosen)
    return replace(weight, name=None, lines=len(own.codes), load=lambda: own)


def _balance_of(weight: Weight) -> Balance | None:
    return weight.balance if isinstance(weight, Quantized) else None


def _fitted(
    name: str | None,
    shape: tuple[int, ...],
    matrix: Callable[[], Array],
    bits: int,
    balance: Balance | None = None,
) -> Quantized:
    depth, columns = shape

    def load() -> Blocks:
        vectors = np.ones((2, round_up(depth, BLOCK)), np.float32)
        if balance:
            vectors[:, :depth] = balance.vectors
        gains, importance = vectors
        library = best_library()  # a machine with a GPU may have no C compiler
        fit = partial(fitting.fit, library) if library else reference.fit
        return fit(matrix(), bits, RANGES[bits], gains, importance)

    name = name and f"{name} as int{bits}, method {METHOD}"
    return Quantized(name, bits, columns, depth, load, unrounded=matrix, balance=balance)
