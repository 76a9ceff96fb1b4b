"""Which kernel runs an operation, and on what grid. The sizes here are those of `csrc/`.

`rows` is always a bucket, so a step gets the same kernels, and bits, eager or captured.
"""

from typing import Any, NamedTuple

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.cuda.source import Kernel
from greenroom.kernels.plan import MAP_ARITY, PAGE_TOKENS

WARP = 32
MAX_PROMPT_HEAD = 128  # a wider head does not fit attend_prompt's registers
_GEMV_SPAN_BYTES = 2048
_MAX_SPLITS = 32
_SAMPLE_BLOCK_TOKENS = 2048


class Tiling(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def in_octets(count: int) -> int:
    """Rounded up to the eight numbers of one wide load."""
    return ceil_div(count, 8) * 8


def bucket_of(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 32 else ceil_div(rows, 32) * 32


def pairs_of(op: ops.Linear) -> int:
    return op.out.width if op.gated else ceil_div(op.out.width, 2)


def gemv(op: ops.Linear, rows: int, *, aligned: bool) -> Tiling:
    at_once = 1 if rows == 1 else 4
    splits = min(8, ceil_div(op.x.width * np.dtype(op.format).itemsize, _GEMV_SPAN_BYTES))
    block_pairs = max(1, 4 // splits)  # small blocks spread a small matrix evenly over the chip
    kernel = Kernel.of("gemv", **_linear_constants(op, aligned), ROWS=at_once)
    grid = (ceil_div(pairs_of(op), block_pairs), ceil_div(rows, at_once))
    return Tiling(kernel, grid, (WARP, splits, block_pairs))


def gemm(op: ops.Linear, rows: int, processors: int, *, aligned: bool) -> tuple[Tiling, int]:
    """The widest tile that leaves nearly every processor a block, and its count of row groups."""
    row_tiles = 1 if rows <= 16 else 2
    row_groups = ceil_div(rows, 16 * row_tiles)
    for line_tiles in (8, 2, 1):
        blocks = row_groups * ceil_div(pairs_of(op), 4 * line_tiles)
        if blocks >= 0.9 * processors:
            break
    tile = {"ROW_TILES": row_tiles, "LINE_TILES": line_tiles}
    kernel = Kernel.of("gemm", **_linear_constants(op, aligned), **tile)
    return Tiling(kernel, (blocks,), (8 * WARP,)), row_groups


def _linear_constants(op: ops.Linear, aligned: bool) -> dict[str, Any]:
    return {"Weight": np.dtype(op.format), "NORMED": op.norm is not None, "ALIGNED": aligned}


def append_kv(op: ops.AppendKV, rows: int, kv_dtype: np.dtype[Any]) -> Tiling:
    group = op.q.width // op.cache.width
    kernel = Kernel.of("append_kv", **_cache_constants(op.cache, group, kv_dtype))
    return Tiling(kernel, (rows, ceil_div(op.cache.heads * (group + 2), 4)), (4 * WARP,))


def sharing_heads(op: ops.Attend) -> int:
    """How many query heads one block serves: a whole group, if the registers hold it."""
    most = 8 if op.cache.head_size <= 256 else 2
    return ceil_div(op.group, ceil_div(op.group, most))


def most_split_blocks(processors: int) -> int:
    """Keys are split among blocks only while there are fewer than this."""
    return 4 * processors


def attend(op: ops.Attend, rows: int, kv_dtype: np.dtype[Any], processors: int) -> Tiling:
    share = sharing_heads(op)
    sets = op.cache.heads * ceil_div(op.group, share)
    splits = min(_MAX_SPLITS, max(1, most_split_blocks(processors) // (rows * sets)))
    kernel = Kernel.of("attend", **_cache_constants(op.cache, op.group, kv_dtype), SHARE=share)
    return Tiling(kernel, (splits, sets, rows), (4 * WARP,))


def attend_prompt(op: ops.Attend, rows: int, kv_dtype: np.dtype[Any]) -> Tiling:
    kernel = Kernel.of("attend_prompt", **_cache_constants(op.cache, op.group, kv_dtype))
    return Tiling(kernel, (ceil_div(rows * op.group, 16), op.cache.heads), (4 * WARP,))


def _cache_constants(cache: ops.Cache, group: int, kv_dtype: np.dtype[Any]) -> dict[str, Any]:
    return {"Kv": kv_dtype, "HEAD": cache.head_size, "GROUP": group, "PAGE_TOKENS": PAGE_TOKENS}


def sample(op: ops.Sample, rows: int) -> Tiling:
    grid = (ceil_div(op.logits.width, _SAMPLE_BLOCK_TOKENS), rows)
    return Tiling(Kernel.of("sample"), grid, (256,))


def elementwise(op: ops.Map, rows: int) -> Tiling:
    kernel = Kernel.of("map", FUNCTION=list(MAP_ARITY).index(op.function))
    return Tiling(kernel, (ceil_div(op.out.width, 256), rows), (256,))


def gather(op: ops.Gather, rows: int) -> Tiling:
    kernel = Kernel.of("gather", Entry=np.dtype(op.format))
    return Tiling(kernel, (ceil_div(op.out.width, 256), rows), (256,))


def normalize(op: ops.Normalize, rows: int) -> Tiling:
    return Tiling(Kernel.of("normalize"), (rows, op.x.width // op.norm.size), (WARP,))


def cumsum(rows: int) -> Tiling:
    return Tiling(Kernel.of("cumsum"), (rows,), (WARP,))
