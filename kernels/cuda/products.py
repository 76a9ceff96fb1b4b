"""The launches of Linear and Experts, and the scratch that they all share."""

from collections.abc import Mapping

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda import abi, tiling
from greenroom.kernels.cuda.device import Device
from greenroom.kernels.cuda.fast import FastKernels
from greenroom.kernels.cuda.packing import in_octets, line_of
from greenroom.kernels.cuda.tiling import MOST_CAPTURED_ROWS, MOST_DIRECT_ROWS, Bound
from greenroom.kernels.plan import Experts, Linear, Op


class Products:
    def __init__(self, device: Device, fast: FastKernels, most_rows: Mapping[Op, int]) -> None:
        """Launches run one after another, so each scratch is as large as its largest use."""
        self._processors, self._fast = device.processors, fast
        words: dict[str, int] = {}
        for op, rows in most_rows.items():
            for use, count in self._needs(op, rows).items():
                words[use] = max(count, words.get(use, 0))
        self._scratch = {use: device.zeros((1, n), np.uint32) for use, n in words.items()}

    def linear(self, op: Linear, rows: int, args: Array, *, aligned: bool) -> list[Bound]:
        if self._calls_cublas(op, rows):
            narrow, x = self._narrow(op, rows, 1, args, is_dealt=False)
            width = _sums_width(op)
            sums = abi.View(data=self._at("sums"), stride=width, width=width)
            finish = tiling.finish_product(op, rows), (args, x, sums)
            return [narrow, (tiling.cublas(op), (args["weights"], x, sums)), finish]
        if self._is_staged(op, rows):
            narrow, x = self._narrow(op, rows, 1, args)
            tiles = tiling.staged_gemm(op, rows, self._processors)
            return [narrow, (tiles, (args, x, self._at("parts"), self._at("tickets")))]
        if 1 < rows <= MOST_DIRECT_ROWS and "gemm" in self._fast:
            return [(tiling.gemm(op, self._processors, aligned=aligned), (args,))]
        return [(tiling.gemv(op, rows, aligned=aligned), (args,))]

    def experts(
        self, op: Experts, rows: int, args: Array, routing: Array, *, aligned: bool
    ) -> list[Bound]:
        if not self._is_staged(op, rows):
            return [(tiling.experts_gemv(op, rows, aligned=aligned), (args, routing))]
        narrow, x = self._narrow(op.products[0], rows, op.x.width // op.depth, args)
        members = abi.Members(choices=self._at("members"), starts=self._at("starts"))
        listing = tiling.list_members(op), (routing, members)
        return [narrow, listing, (tiling.staged_experts(op, rows), (args, x, routing, members))]

    def _calls_cublas(self, op: Linear, rows: int) -> bool:
        """CuPy refuses it in a capture."""
        is_16_bit = op.format in ("float16", "bfloat16")
        return rows > MOST_CAPTURED_ROWS and is_16_bit and "cublas" in self._fast

    def _is_staged(self, op: Linear | Experts, rows: int) -> bool:
        if isinstance(op, Linear):
            return rows > MOST_DIRECT_ROWS and "staged_gemm" in self._fast
        are_shared = rows * op.choices.width > len(op.products)
        return are_shared and "staged_experts" in self._fast

    def _needs(self, op: Op, rows: int) -> dict[str, int]:
        """In words, for steps of up to so many rows."""
        needs: dict[str, int] = {}
        if isinstance(op, Experts) and self._is_staged(op, rows):
            needs |= _narrowed_words(op.products[0], rows * op.x.width // op.depth)
            needs |= {"members": rows * op.choices.width, "starts": len(op.products) + 1}
        if isinstance(op, Linear) and self._is_staged(op, rows):
            blocks, tile = tiling.most_split_tiles(self._processors), tiling.linear_tile(rows)
            needs |= _narrowed_words(op, rows)
            needs |= {"parts": blocks * tile.rows * tile.lines, "tickets": blocks}
        if isinstance(op, Linear) and self._calls_cublas(op, rows):
            needs |= _narrowed_words(op, rows) | {"sums": rows * _sums_width(op)}
        return needs

    def _narrow(
        self, op: Linear, rows: int, inputs: int, args: Array, *, is_dealt: bool = True
    ) -> tuple[Bound, Array]:
        """The launch, and what it leaves. A row has `inputs` of the product's depth."""
        line_bytes = line_of(op.weights[0]).input_bytes
        x = abi.Narrowed(data=self._at("x"), scales=self._at("scales"), line_bytes=line_bytes)
        source = args["x"].copy(), args["norm"].copy()
        return (tiling.narrow(op, rows, inputs), (*source, x, abi.Int(is_dealt))), x

    def _at(self, use: str) -> np.uint64:
        return abi.Pointer(self._scratch[use].address)


def _narrowed_words(op: Linear, lines: int) -> dict[str, int]:
    return {"x": lines * line_of(op.weights[0]).input_bytes // 4, "scales": lines}


def _sums_width(op: Linear) -> int:
    return in_octets(2 * tiling.pairs_of(op))
