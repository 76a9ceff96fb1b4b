// Attend on tensor cores, for the segments that have several rows. HEAD <= 128.
//
// Grid (query tiles, KV heads). A tile is 16 queries: a token's GROUP heads, then the next token's.
// The warps take turns of 16 keys under a running softmax, so scores exist only in registers.
// As in gemm.cu, the order within a sum is free, and every operand comes straight from a wide load.
#include "attention.cuh"

constexpr int WARPS = 4;
constexpr int KEY_TILES = 2;
constexpr int KEY_OCTETS = ceil_div(STRIDE, 32);    // the four lanes t share a key
constexpr int VALUE_OCTETS = ceil_div(STRIDE, 64);  // the eight lanes g share a value

// A segment's tiles start here. One spare tile each keeps them apart, and spares a running sum.
DEVICE int first_tile_of(Step step, int segment) { return segment_at(step, segment).first_row * GROUP / 16 + segment; }

DEVICE int segment_of_tile(Step step, int tile) {
    float found = -1;
    for (int segment = threadIdx.x % WARP; segment < step.segments; segment += WARP)
        if (rows_in(step, segment) && first_tile_of(step, segment) <= tile) found = segment;
    return lane_max(found);
}

KERNEL(WARPS * WARP, 1) attend_prompt(Step step, View queries, Cache cache, Attention op) {
    __shared__ Part parts[WARPS][16];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const int head = blockIdx.y, number = segment_of_tile(step, blockIdx.x);
    const Segment &segment = segment_at(step, number);
    const int done = (blockIdx.x - first_tile_of(step, number)) * 16, count = min(16, segment.count * GROUP - done);
    if (count <= 0 || segment.count == 1) return;

    const int first = segment.first_row * GROUP + done;
    const auto row_of_query = [&](int query) { return (first + min(query, count - 1)) / GROUP; };
    const auto head_of_query = [&](int query) { return head * GROUP + (first + min(query, count - 1)) % GROUP; };
    const auto place_of = [&](View view, int query) { return row_of(view, row_of_query(query)) + head_of_query(query) * HEAD; };
    const Pages pages = line_of(cache.tables, segment.lane);
    const KeyRange seen[2] = {keys_seen(step, row_of_query(g), cache, op), keys_seen(step, row_of_query(8 + g), cache, op)};
    const auto least = [](int a, int b) { return (int)-lane_max<4>(-min(a, b)); };  // over the tile; exact below 2^24
    const KeyRange any = {least(seen[0].first, seen[1].first), least(seen[0].oldest, seen[1].oldest), -least(-seen[0].last, -seen[1].last)};
    const Visible visible(any, op.sinks);
    const auto offset_at = [&](int key) { return offset_of(cache, pages, head, visible.position(min(key, visible.count - 1))); };

    // A lane works on queries g and g + 8, its two halves.
    float q[2][KEY_OCTETS][8], sums[VALUE_OCTETS][8][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int o = 0; o < KEY_OCTETS; o++)
            UNROLLED for (int i = 0; i < 8; i++) {
                const int column = (4 * o + t) * 8 + i;
                const float value = column < HEAD ? place_of(queries, 8 * half + g)[column] : 0;
                q[half][o][i] = round_to_tf32(value * op.scale * LOG2_E);
            }

    for (int start = warp * KEY_TILES * 8; start < visible.count; start += WARPS * KEY_TILES * 8) {
        Octet<Kv> keys[KEY_TILES][KEY_OCTETS], values[KEY_TILES][2][VALUE_OCTETS];
        UNROLLED for (int k = 0; k < KEY_TILES; k++) {
            UNROLLED for (int o = 0; o < KEY_OCTETS; o++)
                keys[k][o] = load_kv(cache.keys, offset_at(start + 8 * k + g), (4 * o + t) * 8);
            UNROLLED for (int j = 0; j < 2; j++)
                UNROLLED for (int o = 0; o < VALUE_OCTETS; o++)
                    values[k][j][o] = load_kv(cache.values, offset_at(start + 8 * k + 2 * t + j), (8 * o + g) * 8);
        }

        float scores[KEY_TILES][4] = {};
        UNROLLED for (int o = 0; o < KEY_OCTETS; o++)
            UNROLLED for (int i = 0; i < 8; i += 2)
                UNROLLED for (int k = 0; k < KEY_TILES; k++)
                    mma_tf32(scores[k], q[0][o][i], q[1][o][i], q[0][o][i + 1], q[1][o][i + 1], keys[k][o][i], keys[k][o][i + 1]);

        UNROLLED for (int half = 0; half < 2; half++) {
            float highest = top[half];
            UNROLLED for (int k = 0; k < KEY_TILES; k++)
                UNROLLED for (int j = 0; j < 2; j++) {
                    const bool is_seen = seen[half].holds(visible.position(start + 8 * k + 2 * t + j), op.sinks);
                    scores[k][2 * half + j] = is_seen ? capped(scores[k][2 * half + j], op) : minus_infinity();
                    highest = fmaxf(highest, scores[k][2 * half + j]);
                }
            highest = lane_max<1, 4>(highest);
            const float kept = exp2f(top[half] - highest);
            top[half] = highest;
            mass[half] *= kept;
            UNROLLED for (int c = 2 * half; c < 2 * half + 2; c++) {
                UNROLLED for (int k = 0; k < KEY_TILES; k++)
                    mass[half] += scores[k][c] = round_to_tf32(exp2f(scores[k][c] - highest));
                UNROLLED for (int o = 0; o < VALUE_OCTETS; o++)
                    UNROLLED for (int i = 0; i < 8; i++) sums[o][i][c] *= kept;
            }
        }

        // The lane's two weights, for keys 2t and 2t + 1, serve as depths t and t + 4: no shuffle is needed.
        UNROLLED for (int k = 0; k < KEY_TILES; k++)
            UNROLLED for (int o = 0; o < VALUE_OCTETS; o++)
                UNROLLED for (int i = 0; i < 8; i++)
                    mma_tf32(sums[o][i], scores[k][0], scores[k][2], scores[k][1], scores[k][3], values[k][0][o][i], values[k][1][o][i]);
    }

    UNROLLED for (int half = 0; half < 2; half++) {
        Part &part = parts[warp][8 * half + g];
        const float total = lane_sum<1, 4>(mass[half]);
        if (t == 0) part.top = top[half], part.mass = total;
        UNROLLED for (int o = 0; o < VALUE_OCTETS; o++)
            UNROLLED for (int j = 0; j < 2; j++)
                UNROLLED for (int i = 0; i < 8; i++)
                    if (const int column = (8 * o + 2 * t + j) * 8 + i; column < HEAD) part.sums[column] = sums[o][i][2 * half + j];
    }
    __syncthreads();
    for (int item = threadIdx.x; item < count * HEAD; item += WARPS * WARP) {
        const Merged all = merge<WARPS>(&parts[0][item / HEAD], WARPS, 16, item % HEAD);
        place_of(op.out, item / HEAD)[item % HEAD] = answer(all, op, head_of_query(item / HEAD));
    }
}
