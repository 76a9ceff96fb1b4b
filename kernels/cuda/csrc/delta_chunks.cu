// DeltaRule on tensor cores, chunk after chunk. Grid (groups of 64 columns, heads, segments). KEY <= 128.
//
// A warp holds 16 columns of the state, transposed, as the float32 sums of its mma. Everything else is
// transposed too, so the results of each product lie in the lanes just as the next one's operands must.
#include "delta_chunk.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int COLUMN_GROUPS = ceil_div(VALUE, TEAMS);
constexpr int KEY_TILES = PADDED_KEY / 8;

struct alignas(8) Two {
    float first, second;
};

// 16 columns by 8 rows or keys. A lane's own two of those, 2t and 2t + 1, serve as depths t and t + 4.
using Sums = float[4];

DEVICE void add_product(Sums &sums, const Sums &left, Two right) {
    mma_tf32(sums, round_to_tf32(left[0]), round_to_tf32(left[2]), round_to_tf32(left[1]), round_to_tf32(left[3]), right.first, right.second);
}

// sums += left matrix', where the matrix has a line for each row of the tile.
template <int DEPTHS, int WIDTH> DEVICE void add_by_rows(Sums (&sums)[2], const Sums (&left)[DEPTHS], const float (&matrix)[TILE][WIDTH]) {
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    UNROLLED for (int d = 0; d < DEPTHS; d++)
        UNROLLED for (int n = 0; n < 2; n++) add_product(sums[n], left[d], *reinterpret_cast<const Two *>(&matrix[8 * n + g][8 * d + 2 * t]));
}

// The tile's rows from `first` to `last`. Its others may be another request's, so not even their NaN is let in.
DEVICE void take_chunk(Sums (&state)[KEY_TILES], const Tile &tile, int first, int last, const DeltaRule &op, int tile_row, int group) {
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const auto is_inside = [&](int i) { return first <= i && i <= last; };
    const auto each = [&](auto visit) {
        UNROLLED for (int n = 0; n < 2; n++)
            UNROLLED for (int c = 0; c < 4; c++) {
                const int i = 8 * n + 2 * t + c % 2, column = group * TEAMS + c / 2 * 8 + g;
                visit(n, c, i, blockIdx.y * VALUE + column, is_inside(i) && column < VALUE);
            }
    };
    Sums errors[2], recalled[2] = {}, changes[2] = {}, outs[2] = {};
    each([&](int n, int c, int i, int column, bool exists) { errors[n][c] = exists ? row_of(op.v, tile_row + i)[column] : 0; });
    add_by_rows(recalled, state, tile.keys);
    add_by_rows(outs, state, tile.queries);
    each([&](int n, int c, int i, int, bool exists) {
        if (exists) errors[n][c] -= tile.from_start[i] * recalled[n][c];
        outs[n][c] *= tile.from_start[i];
    });
    add_by_rows(changes, errors, tile.solution);
    each([&](int n, int c, int, int, bool exists) { changes[n][c] = exists ? changes[n][c] : 0; });
    add_by_rows(outs, changes, tile.attention);
    each([&](int n, int c, int i, int column, bool exists) {
        if (exists) row_of(op.out, tile_row + i)[column] = op.scale * outs[n][c], changes[n][c] *= tile.to_last[i];
    });

    UNROLLED for (int k = 0; k < KEY_TILES; k++) {
        const auto key = [&](int i) { return is_inside(i) ? tile.keys[i][8 * k + g] : 0; };
        UNROLLED for (int c = 0; c < 4; c++) state[k][c] *= tile.from_start[last];
        UNROLLED for (int n = 0; n < 2; n++) add_product(state[k], changes[n], {key(8 * n + 2 * t), key(8 * n + 2 * t + 1)});
    }
}

KERNEL(THREADS, 1) delta_chunks(Step step, DeltaRule op, uint4 *tiles) {
    __shared__ Tile staged[2];
    const int head = blockIdx.y, group = blockIdx.x * WARPS + threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    if (!rows_in(step, blockIdx.z)) return;
    const Segment segment = segment_at(step, blockIdx.z);
    const int end = segment.first_row + segment.count;
    const auto fetch = [&](int number) {
        for (int n = threadIdx.x; n < TILE_PIECES && number * TILE < end; n += THREADS)
            start_copy(reinterpret_cast<uint4 *>(&staged[number % 2]) + n, pieces_of(tiles, number, head) + n);
        commit_copies();
    };
    fetch(segment.first_row / TILE);

    Sums state[KEY_TILES] = {};
    const auto each_stored = [&](long long block, auto visit) {  // as delta_rule.cu lays them out
        float *part = op.states + ((block * gridDim.y + head) * COLUMN_GROUPS + group) * PADDED_KEY * TEAMS;
        UNROLLED for (int k = 0; k < KEY_TILES; k++)
            UNROLLED for (int half = 0; half < 2; half++)
                visit(*reinterpret_cast<Two *>(part + (k / 4 * TEAMS + 8 * half + g) * 32 + k % 4 * 8 + 2 * t), state[k][2 * half], state[k][2 * half + 1]);
    };
    if (group < COLUMN_GROUPS && segment.state != NO_BLOCK)
        each_stored(segment.state, [](Two stored, float &first, float &second) { first = stored.first, second = stored.second; });

    for (int number = segment.first_row / TILE; number * TILE < end; number++) {
        await_copies<0>();
        __syncthreads();
        fetch(number + 1);
        const Tile &tile = staged[number % 2];
        const int tile_row = number * TILE;
        for (int first = max(segment.first_row - tile_row, 0); first < min(TILE, end - tile_row) && group < COLUMN_GROUPS;) {
            const int last = tile.last[first];
            take_chunk(state, tile, first, last, op, tile_row, group);
            if (tile.block[last] != NO_BLOCK) each_stored(tile.block[last], [](Two &stored, float a, float b) { stored = {a, b}; });
            first = last + 1;
        }
    }
}
