// Every Tile of a step, all at once. Grid (tiles, heads). A team takes a row.
#include "delta_chunk.cuh"

static_assert(TEAMS == TILE, "a team for each row");

DEVICE float dot(const float *a, const float *b) {
    float sums[4] = {};
    UNROLLED_BY(8) for (int k = 0; k < PADDED_KEY; k += 4) {
        const Quad left = *reinterpret_cast<const Quad *>(a + k), right = *reinterpret_cast<const Quad *>(b + k);
        UNROLLED for (int i = 0; i < 4; i++) sums[i] += left.at[i] * right.at[i];
    }
    return sums[0] + sums[1] + (sums[2] + sums[3]);
}

KERNEL(THREADS) delta_prepare(Step step, DeltaRule op, uint4 *tiles) {
    __shared__ Tile tile;
    __shared__ Gates gates[TILE];
    __shared__ bool ends_chunk[TILE];
    __shared__ float overlaps[TILE][TILE];  // how much of u[j] is taken from u[i]
    if (blockIdx.x * TILE >= step.rows) return;
    const int head = blockIdx.y, i = threadIdx.x / TEAM, member = threadIdx.x % TEAM, row = min(blockIdx.x * TILE + i, step.rows - 1);

    UNROLLED for (int is_key = 0; is_key < 2; is_key++) {
        const Share<KEY> share = key_or_query(op, is_key, row, head);
        float *place = is_key ? tile.keys[i] : tile.queries[i];
        UNROLLED for (int q = 0; q < QUADS; q++)
            UNROLLED for (int n = 0; n < 4; n++) place[(q * TEAM + member) * 4 + n] = round_to_tf32(share.quads[q].at[n]);
    }
    if (member == 0) {
        const Segment &segment = segment_of(step, row);
        gates[i] = gates_of(op, row, head);
        tile.block[i] = row_at(step, row).state;
        ends_chunk[i] = i == TILE - 1 || tile.block[i] != NO_BLOCK || row == segment.first_row + segment.count - 1;
    }
    __syncthreads();

    int first = i, last = i;
    while (first > 0 && !ends_chunk[first - 1]) first--;
    while (!ends_chunk[last]) last++;
    const auto kept = [&](int after, int until) {  // a product, since sums of logarithms would cancel
        float share = 1;
        for (int m = after + 1; m <= until; m++) share *= gates[m].kept;
        return share;
    };
    if (member == 0) tile.from_start[i] = kept(first - 1, i), tile.to_last[i] = kept(i, last), tile.last[i] = last;
    for (int j = member; j < TILE; j += TEAM) {
        const bool is_seen = first <= j && j <= i;
        tile.attention[i][j] = is_seen ? round_to_tf32(kept(j, i) * dot(tile.queries[i], tile.keys[j])) : 0;
        overlaps[i][j] = is_seen ? gates[i].beta * kept(j, i) * dot(tile.keys[i], tile.keys[j]) : 0;
    }
    __syncthreads();

    if (const int column = threadIdx.x; column < TILE) {  // forward substitution
        float solved[TILE];
        UNROLLED for (int down = 0; down < TILE; down++) {
            float sum = down == column ? gates[down].beta : 0;
            UNROLLED for (int j = 0; j < down; j++) sum -= overlaps[down][j] * solved[j];
            solved[down] = column <= down && down <= tile.last[column] ? sum : 0;
            tile.solution[down][column] = round_to_tf32(solved[down]);
        }
    }
    __syncthreads();
    for (int n = threadIdx.x; n < TILE_PIECES; n += THREADS) pieces_of(tiles, blockIdx.x, head)[n] = reinterpret_cast<const uint4 *>(&tile)[n];
}
