"""Which kernel runs an operation, and on what grid. The sizes here are those of `csrc/`.

`rows` is always a bucket, so a step gets the same kernels, and bits, eager or captured.
"""

from typing import Any, NamedTuple

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.cuda.packing import Line, line_of
from greenroom.kernels.cuda.source import Kernel
from greenroom.kernels.plan import MAP_ARITY, PAGE_TOKENS
from greenroom.kernels.rounding import ceil_div, round_up
from greenroom.kernels.step import Extent
from greenroom.kernels.weights.low_rank import strips_down

WARP = 32
MOST_CAPTURED_ROWS = 64  # in a larger step, the kernels take far longer than their launches
MOST_DIRECT_ROWS = 16  # of gemm
MAX_DELTA_KEY = 128  # longer keys do not fit delta_chunks' shared memory
MAX_PROMPT_HEAD = 256  # a wider head does not fit attend_prompt's registers
_GEMV_STRIPS = {"float32": 2, "float16": 4, "bfloat16": 4, "int8": 1, "int4": 1}  # at most
_MAX_DEPTH_SPLITS, _LEAST_SPLIT_DEPTH = 8, 256
_PROMPT_QUERIES = 64
_DELTA_TILE = 16
_DELTA_COLUMNS, _DELTA_KEYS = 16, 32  # of a block, and of a team's load
_MAX_SPLITS = 32
_LOGITS_PART, _LOGITS_RUN = 2048, 256  # of a block, and of a warp


class Tiling(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]


Bound = tuple[Tiling, tuple[Any, ...]]  # with the arguments that follow the Step


class StagedTile(NamedTuple):
    """What a block of a staged product computes."""

    rows: int
    lines: int
    shared_kib: int  # every card from sm_80 on grants 99


def bucket_of(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 32 else round_up(rows, 32)


def in_buckets(extent: Extent) -> Extent:
    """Of the longest segment, the kernels need to know only whether it is more than one row."""
    rows, segments, wanted, longest = extent
    return Extent(
        bucket_of(rows), bucket_of(segments), wanted and bucket_of(wanted), min(longest, 2)
    )


def pairs_of(op: ops.Linear) -> int:
    return op.out.width if op.gated else ceil_div(op.out.width, 2)


def function_number(name: str | None) -> int:
    return list(MAP_ARITY).index(name or "copy")


def gemv(op: ops.Linear, rows: int, *, aligned: bool, name: str = "gemv") -> Tiling:
    line = line_of(op.weights[0])
    at_once = 1 if rows == 1 else 4
    pairs = 2 if line.is_quantized and rows == 1 else 1
    strips = min(_GEMV_STRIPS[line.format], ceil_div(line.strips, WARP))
    splits = min(8, ceil_div(line.strips, strips * WARP))
    side_by_side = max(1, 4 // splits)  # small blocks spread a small matrix evenly over the chip
    tile = {"ROWS": at_once, "STRIPS": strips, "PAIRS": pairs}
    kernel = Kernel.of(name, **_linear_constants(op, aligned), **tile)
    grid = (ceil_div(pairs_of(op), pairs * side_by_side), ceil_div(rows, at_once))
    return Tiling(kernel, grid, (WARP, splits, side_by_side))


def gemm(op: ops.Linear, processors: int, *, aligned: bool) -> Tiling:
    """The widest tile that leaves nearly every processor a block."""
    widest = 4 if line_of(op.weights[0]).is_quantized else 8  # scales and zeros take registers
    for line_tiles in (widest, 2, 1):
        blocks = ceil_div(pairs_of(op), 4 * line_tiles)
        if blocks >= 0.9 * processors:
            break
    kernel = Kernel.of("gemm", **_linear_constants(op, aligned), LINE_TILES=line_tiles)
    return Tiling(kernel, (blocks,), (8 * WARP,))


def narrow(op: ops.Linear, rows: int, inputs: int) -> Tiling:
    kernel = Kernel.of("narrow", Operand=line_of(op.weights[0]).input_format)
    return Tiling(kernel, (rows, inputs), (8 * WARP,))


def linear_tile(rows: int) -> StagedTile:
    if rows > MOST_CAPTURED_ROWS:
        return StagedTile(128, 128, 96)
    return StagedTile(64, 64, 72) if rows > 32 else StagedTile(32, 64, 48)


def most_split_tiles(processors: int) -> int:
    """The depth is split among blocks only while they stay within this."""
    return 2 * processors


def staged_gemm(op: ops.Linear, rows: int, processors: int) -> Tiling:
    tile = linear_tile(rows)
    down, across = ceil_div(rows, tile.rows), ceil_div(2 * pairs_of(op), tile.lines)
    room = most_split_tiles(processors) // (down * across)
    splits = max(1, min(room, _MAX_DEPTH_SPLITS, op.x.width // _LEAST_SPLIT_DEPTH))
    return _staged("staged_gemm", op, tile, (down, across, splits))


def staged_experts(op: ops.Experts, rows: int) -> Tiling:
    """An expert gets only a share of the rows, so its tile is lower."""
    first = op.products[0]
    tile = StagedTile(64, 128, 72) if rows > MOST_CAPTURED_ROWS else linear_tile(1)
    grid = ceil_div(2 * pairs_of(first), tile.lines), len(op.products)
    return _staged("staged_experts", first, tile, grid)


def _staged(name: str, op: ops.Linear, tile: StagedTile, grid: tuple[int, ...]) -> Tiling:
    row_warps = ceil_div(tile.rows, 64)
    needs_more_registers = tile.lines > 64 and line_of(op.weights[0]).is_quantized
    kernel = Kernel.of(
        name,
        **_narrowed_constants(op),
        ROW_WARPS=row_warps,
        ROW_TILES=tile.rows // row_warps // 16,
        LINE_TILES=tile.lines // 32,
        RESIDENT_BLOCKS=(3 if row_warps == 1 else 2) - needs_more_registers,
        SHARED_BYTES=tile.shared_kib << 10,
    )
    return Tiling(kernel, grid, (4 * row_warps * WARP,))


def list_members(op: ops.Experts) -> Tiling:
    return Tiling(Kernel.of("list_members"), (len(op.products),), (256,))


def experts_gemv(op: ops.Experts, rows: int, *, aligned: bool) -> Tiling:
    kernel, (pair_groups, _), block = gemv(op.products[0], 1, aligned=aligned, name="experts_gemv")
    return Tiling(kernel, (pair_groups, op.choices.width, rows), block)


def low_rank_down(adapters: ops.Adapters, rows: int) -> Tiling:
    return _low_rank("low_rank_down", adapters, rows, strips_down(adapters))


def low_rank_up(adapters: ops.Adapters, rows: int) -> Tiling:
    return _low_rank("low_rank_up", adapters, rows, ceil_div(sum(adapters.widths), 256))


def _low_rank(name: str, adapters: ops.Adapters, rows: int, across: int) -> Tiling:
    """In a large step, neighbours mostly share their adapter."""
    at_once = 1 if rows <= MOST_CAPTURED_ROWS else 8
    kernel = Kernel.of(name, Weight=adapters.format, ROWS=at_once)
    return Tiling(kernel, (ceil_div(rows, at_once), across), (256,))


def cublas(op: ops.Linear) -> Tiling:
    """It chooses its own grid."""
    return Tiling(Kernel.of("cublas", Weight=op.format), (), ())


def finish_product(op: ops.Linear, rows: int) -> Tiling:
    kernel = Kernel.of("finish_product", **_narrowed_constants(op))
    return Tiling(kernel, (rows, ceil_div(pairs_of(op), 256)), (256,))


def _narrowed_constants(op: ops.Linear) -> dict[str, Any]:
    return {"Weight": op.format, "NORM": 0, "ALIGNED": True}


def _linear_constants(op: ops.Linear, aligned: bool) -> dict[str, Any]:
    return {"Weight": op.format, "NORM": _norm_kind(op.norm), "ALIGNED": aligned}


def _norm_kind(norm: ops.Norm | None) -> int:
    """As `linear.cuh` numbers them."""
    if norm is None:
        return 0
    return 3 if norm.only_weighs else 2 if norm.centered or norm.bias else 1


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
    kernel = Kernel.of("attend", **_attention_constants(op, kv_dtype), SHARE=share)
    return Tiling(kernel, (splits, sets, rows), (4 * WARP,))


def attend_prompt(op: ops.Attend, bucket: Extent, kv_dtype: np.dtype[Any]) -> Tiling:
    depths = ceil_div(op.cache.head_size, 16)
    keys = 64 if depths <= 8 else 32
    shared = 32 * depths * _PROMPT_QUERIES + 2 * keys * (32 * depths + 16)
    constants = _attention_constants(op, kv_dtype)
    kernel = Kernel.of("attend_prompt", **constants, KEYS=keys, SHARED_BYTES=shared)
    tiles = bucket.rows * op.group // _PROMPT_QUERIES + bucket.segments
    return Tiling(kernel, (tiles, op.cache.heads), (4 * WARP,))


def _attention_constants(op: ops.Attend, kv_dtype: np.dtype[Any]) -> dict[str, Any]:
    return {**_cache_constants(op.cache, op.group, kv_dtype), "CAPPED": op.softcap > 0}


def _cache_constants(cache: ops.Cache, group: int, kv_dtype: np.dtype[Any]) -> dict[str, Any]:
    sizes = {"HEAD": cache.head_size, "GROUP": group, "PAGE_TOKENS": PAGE_TOKENS}
    return {"Kv": "scaled byte" if kv_dtype == np.int8 else kv_dtype.name, **sizes}


def rotate(op: ops.Rotate, rows: int) -> Tiling:
    grid = (rows, ceil_div(op.x.width // op.head_size, 4))
    return Tiling(Kernel.of("rotate", HEAD=op.head_size), grid, (4 * WARP,))


def convolve(op: ops.Convolve, rows: int) -> Tiling:
    return Tiling(Kernel.of("convolve", TAPS=op.taps), (ceil_div(op.x.width, 128), rows), (128,))


def delta_rule(op: ops.DeltaRule, segments: int) -> Tiling:
    kernel = Kernel.of("delta_rule", KEY=op.key_size, VALUE=op.value_size)
    return Tiling(kernel, (ceil_div(op.value_size, _DELTA_COLUMNS), op.heads, segments), (128,))


def delta_chunks(op: ops.DeltaRule, bucket: Extent) -> tuple[Tiling, Tiling, Tiling]:
    """What prepares the chunks, what takes them in turn, and what finishes the output."""
    sizes = {"KEY": op.key_size, "VALUE": op.value_size}
    tiled = {**sizes, "TILE_BYTES": 4 * _delta_tile_words(op)}
    by_tile = ceil_div(bucket.rows, _DELTA_TILE), op.heads
    by_segment = ceil_div(op.value_size, 4 * _DELTA_COLUMNS), op.heads, bucket.segments
    return (
        Tiling(Kernel.of("delta_prepare", **tiled), by_tile, (128,)),
        Tiling(Kernel.of("delta_chunks", **tiled), by_segment, (128,)),
        Tiling(Kernel.of("delta_finish", **sizes), by_tile, (128,)),
    )


def prepared_words(op: ops.DeltaRule, rows: int) -> int:
    return ceil_div(rows, _DELTA_TILE) * op.heads * _delta_tile_words(op)


def _delta_tile_words(op: ops.DeltaRule) -> int:
    key = round_up(op.key_size, _DELTA_KEYS) + 8
    return _DELTA_TILE * (2 * key + 2 * _DELTA_TILE + 4)


def state_numbers(op: ops.Recurrent) -> int:
    """In one block."""
    if isinstance(op, ops.Convolve):
        return op.state_size
    tiles = ceil_div(op.key_size, _DELTA_KEYS) * ceil_div(op.value_size, _DELTA_COLUMNS)
    return op.heads * tiles * _DELTA_KEYS * _DELTA_COLUMNS


def feed(rows: int) -> Tiling:
    return Tiling(Kernel.of("feed"), (ceil_div(rows, WARP),), (WARP,))


def over_logits(name: str, logits: ops.Rows, rows: int) -> Tiling:
    return Tiling(Kernel.of(name), (ceil_div(logits.width, _LOGITS_PART), rows), (256,))


def summary_numbers(logits: ops.Rows) -> int:
    """For one row."""
    return 2 * round_up(logits.width, _LOGITS_PART) // _LOGITS_RUN


def elementwise(op: ops.Map, rows: int) -> Tiling:
    return by_column("map", op, rows, FUNCTION=function_number(op.function))


def gather(op: ops.Gather, rows: int) -> Tiling:
    grid = rows, ceil_div(Line(op.format, op.shape[1]).strips, 128), op.index.width
    return Tiling(Kernel.of("gather", Weight=op.format), grid, (128,))


def normalize(op: ops.Normalize, rows: int) -> Tiling:
    warps = min(8, ceil_div(op.norm.size, 4 * WARP))
    return Tiling(Kernel.of("normalize"), (rows, op.x.width // op.norm.size), (warps * WARP,))


def norm_scale(op: ops.NormScale, rows: int) -> Tiling:
    return Tiling(Kernel.of("norm_scale"), (rows, op.out.width), (WARP,))


def by_column(name: str, op: ops.Op, rows: int, **constants: int) -> Tiling:
    """A thread for each number of the output. Only a grid's first axis holds a large picture."""
    return Tiling(Kernel.of(name, **constants), (rows, ceil_div(op.out.width, 256)), (256,))


def by_row(name: str, rows: int) -> Tiling:
    """A warp for each row."""
    return Tiling(Kernel.of(name), (rows,), (WARP,))
