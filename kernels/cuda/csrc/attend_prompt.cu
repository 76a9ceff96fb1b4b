// Attend on tensor cores, for the segments that have several rows. Constant: KEYS, of a turn. HEAD <= 256.
//
// Grid (query tiles, KV heads). A tile is 64 queries: a token's GROUP heads, then the next token's. Each
// warp takes 16 of them under a running softmax, so scores exist only in registers. The warps share a
// turn's keys and values: the values arrive while the keys are multiplied, and then the next keys.
#include "attention.cuh"

constexpr int WARPS = 4;
constexpr int QUERIES = 16 * WARPS;
constexpr int DEPTHS = ceil_div(HEAD, 16);  // an mma takes 16 columns of a head
constexpr int COPIERS = WARPS * WARP / 8;   // eight threads copy a key

using Turn = uint4[KEYS][2 * DEPTHS + 1];  // the padding spreads eight keys over the banks

struct Staged {
    uint4 queries[WARPS][DEPTHS][WARP];  // each lane's own operands, which the registers could not hold
    Turn keys, values;
};
static_assert(sizeof(Staged) == SHARED_BYTES, "tiling.py has another size");

// A segment's tiles start here. One spare tile each keeps them apart, and spares a running sum.
DEVICE int first_tile_of(Step step, int segment) { return segment_at(step, segment).first_row * GROUP / QUERIES + segment; }

DEVICE int segment_of_tile(Step step, int tile) {
    float found = -1;
    for (int segment = threadIdx.x % WARP; segment < step.segments; segment += WARP)
        if (rows_in(step, segment) && first_tile_of(step, segment) <= tile) found = segment;
    return lane_max(found);
}

// Scales a lane's two queries into float16's range, and gives the gains that it used.
DEVICE void stage_queries(uint4 (&place)[DEPTHS][WARP], const float *const (&queries)[2], float (&gains)[2]) {
    const int t = threadIdx.x % 4;
    const auto at = [&](int half, int column) { return column < HEAD ? queries[half][column] : 0; };
    UNROLLED for (int half = 0; half < 2; half++) {
        float largest = 0;
        UNROLLED_BY(8) for (int column = t; column < HEAD; column += 4) largest = fmaxf(largest, fabsf(at(half, column)));
        gains[half] = float16_gain(lane_max<1, 4>(largest));
    }
    const auto word = [&](int half, int column) { return to_halves(at(half, column) * gains[half], at(half, column + 1) * gains[half]); };
    UNROLLED_BY(4) for (int d = 0; d < DEPTHS; d++) {
        const int column = 16 * d + 2 * t;
        place[d][threadIdx.x % WARP] = {word(0, column), word(1, column), word(0, column + 8), word(1, column + 8)};
    }
}

KERNEL(WARPS * WARP, 2) attend_prompt(Step step, View queries, Cache cache, Attention op) {
    LAUNCH_MEMORY(memory);
    Staged &staged = *reinterpret_cast<Staged *>(memory);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const int tile = gridDim.x - 1 - blockIdx.x;  // a prompt's last tiles see the most, so they start first
    const int head = blockIdx.y, number = segment_of_tile(step, tile);
    const Segment &segment = segment_at(step, number);
    const int done = (tile - first_tile_of(step, number)) * QUERIES, count = min(QUERIES, segment.count * GROUP - done);
    if (count <= 0 || segment.count == 1) return;

    const int first = segment.first_row * GROUP + done;
    const auto row_of_query = [&](int query) { return (first + min(query, count - 1)) / GROUP; };
    const auto head_of_query = [&](int query) { return head * GROUP + (first + min(query, count - 1)) % GROUP; };
    const auto place_of = [&](View view, int query) { return row_of(view, row_of_query(query)) + head_of_query(query) * HEAD; };
    const auto seen_by = [&](int query) { return keys_seen(step, row_of_query(query), cache, op); };
    const auto least = [](int a, int b) { return (int)-lane_max(-min(a, b)); };  // over the tile; exact below 2^24
    const KeyRange some = seen_by(lane), others = seen_by(WARP + lane);
    const Visible visible({least(some.first, others.first), least(some.oldest, others.oldest), -least(-some.last, -others.last)}, op.sinks);

    const Pages pages = line_of(cache.tables, segment.lane);
    const auto fetch = [&](Turn &turn, const void *pool, int start) {
        UNROLLED for (int i = 0; i < KEYS / COPIERS; i++) {
            const int key = i * COPIERS + threadIdx.x / 8;
            const long long offset = offset_of(cache, pages, head, visible.position(min(start + key, visible.count - 1)));
            UNROLLED for (int j = 0; j < ceil_div(2 * DEPTHS, 8); j++)
                if (const int piece = 8 * j + threadIdx.x % 8; piece < 2 * DEPTHS) stage_kv(&turn[key][piece], pool, offset, 8 * piece);
        }
        commit_copies();
    };
    fetch(staged.keys, cache.keys, 0);

    // A lane works on two queries, its halves.
    const int own[2] = {16 * warp + g, 16 * warp + 8 + g};
    const KeyRange seen[2] = {seen_by(own[0]), seen_by(own[1])};
    float scales[2], sums[2 * DEPTHS][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};
    stage_queries(staged.queries[warp], {place_of(queries, own[0]), place_of(queries, own[1])}, scales);
    UNROLLED for (int half = 0; half < 2; half++) scales[half] = op.scale * LOG2_E / scales[half];
    const bool has_queries = 16 * warp < count;

    for (int start = 0; start < visible.count; start += KEYS) {
        await_copies<0>();
        __syncthreads();
        fetch(staged.values, cache.values, start);

        float scores[KEYS / 8][4] = {};
        if (has_queries) {
            UNROLLED for (int d = 0; d < DEPTHS; d++) {
                const uint4 q = staged.queries[warp][d][lane];
                UNROLLED for (int k = 0; k < KEYS / 16; k++) {
                    unsigned keys[4];
                    load_matrices(keys, &staged.keys[16 * k + lane / 16 * 8 + lane % 8][2 * d + lane / 8 % 2]);
                    UNROLLED for (int i = 0; i < 2; i++) mma_halves(scores[2 * k + i], {q.x, q.y, q.z, q.w}, keys[2 * i], keys[2 * i + 1]);
                }
            }
        }

        await_copies<0>();
        __syncthreads();
        if (start + KEYS < visible.count) fetch(staged.keys, cache.keys, start + KEYS);
        if (!has_queries) continue;

        unsigned weights[KEYS / 16][4];  // two tiles of scores lie in the lanes just as an operand must
        UNROLLED for (int half = 0; half < 2; half++) {
            const auto each_score = [&](auto visit) {
                UNROLLED for (int k = 0; k < KEYS / 8; k++)
                    UNROLLED for (int j = 0; j < 2; j++) visit(scores[k][2 * half + j], start + 8 * k + 2 * t + j);
            };
            each_score([&](float &score, int) { score = capped(score * scales[half], op); });
            if (visible.position(start) < seen[half].oldest || visible.position(start + KEYS - 1) > seen[half].last)
                each_score([&](float &score, int key) { score = seen[half].holds(visible.position(key), op.sinks) ? score : minus_infinity(); });

            float highest = top[half];
            each_score([&](float score, int) { highest = fmaxf(highest, score); });
            highest = lane_max<1, 4>(highest);
            const float kept = exp2f(top[half] - highest);
            top[half] = highest;
            mass[half] *= kept;
            each_score([&](float &score, int) { mass[half] += score = exp2f(score - highest); });
            UNROLLED for (int k = 0; k < KEYS / 8; k++) weights[k / 2][k % 2 * 2 + half] = to_halves(scores[k][2 * half], scores[k][2 * half + 1]);
            UNROLLED for (int o = 0; o < 2 * DEPTHS; o++) sums[o][2 * half] *= kept, sums[o][2 * half + 1] *= kept;
        }

        UNROLLED for (int k = 0; k < KEYS / 16; k++)
            UNROLLED for (int d = 0; d < DEPTHS; d++) {
                unsigned values[4];
                load_transposed(values, &staged.values[16 * k + lane % 16][2 * d + lane / 16]);
                UNROLLED for (int i = 0; i < 2; i++) mma_halves(sums[2 * d + i], weights[k], values[2 * i], values[2 * i + 1]);
            }
    }

    UNROLLED for (int half = 0; half < 2; half++) {
        const float share = answer({top[half], lane_sum<1, 4>(mass[half]), 1}, op, head_of_query(own[half]));
        float *out = place_of(op.out, own[half]);
        UNROLLED for (int o = 0; o < 2 * DEPTHS; o++)
            UNROLLED for (int j = 0; j < 2; j++)
                if (const int column = 8 * o + 2 * t + j; column < HEAD && own[half] < count) out[column] = sums[o][2 * half + j] * share;
    }
}
