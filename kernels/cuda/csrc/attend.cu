// Attend, row by row, in float32 arithmetic. It also does AppendKV when `from` has k and v, which is
// right only if each segment is one row. With `lone_rows` it takes such segments alone, and leaves the
// longer ones to attend_prompt.
//
// Grid (splits, KV heads x sets, rows or segments). A block takes a run of one KV head's keys for a set of SHARE
// query heads, which share every load. The grid is fixed and the length is not, so a short sequence
// leaves most splits idle. The last block to finish merges the splits.
#include "attention.cuh"

constexpr int WARPS = 4;
constexpr int SETS = ceil_div(GROUP, SHARE);
constexpr int MIN_RUN = 64;  // a shorter run would cost more to merge than it saves

// A team of lanes takes one key at a time, each lane an octet or two of it.
DEVICE constexpr int team_for(int lanes) { return lanes == WARP || lanes * 8 >= STRIDE ? lanes : team_for(2 * lanes); }
constexpr int TEAM = team_for(1);
constexpr int TEAMS = WARPS * WARP / TEAM;
constexpr int OCTETS = ceil_div(STRIDE, TEAM * 8);
constexpr int KEYS = ceil_div(SHARE <= 4 ? 8 : 4, OCTETS * (sizeof(Kv) == 4 ? 4 : 2));  // as many as the registers allow

// What a lane loads at once. One batch is in flight while the one before it is used.
struct Batch {
    Octet<Kv> keys[KEYS][OCTETS], values[KEYS][OCTETS];
};

DEVICE int index_of(int start, int key) { return start + key * TEAMS + threadIdx.x / TEAM; }
DEVICE int column_of(int octet) { return (octet * TEAM + threadIdx.x % TEAM) * 8; }

// The block's attention over the visible keys from `begin` to `end`, as one part for each warp and query.
DEVICE void attend_to_run(const float (&queries)[SHARE][STRIDE], const Attention &op, Cache cache, Pages pages, int head,
                          Visible visible, int begin, int end, Part (&parts)[SHARE]) {
    float q[SHARE][OCTETS][8], sums[SHARE][OCTETS][8] = {}, top[SHARE], mass[SHARE] = {};
    UNROLLED for (int s = 0; s < SHARE; s++) {
        top[s] = NO_SCORE;
        UNROLLED for (int o = 0; o < OCTETS; o++)
            UNROLLED for (int i = 0; i < 8; i++)
                q[s][o][i] = column_of(o) < STRIDE ? queries[s][column_of(o) + i] * (op.scale * LOG2_E) : 0;
    }

    const auto load_from = [&](int start) {
        Batch batch;
        UNROLLED for (int k = 0; k < KEYS; k++) {
            const long long offset = offset_of(cache, pages, head, visible.position(min(index_of(start, k), end - 1)));
            UNROLLED for (int o = 0; o < OCTETS; o++) {
                batch.keys[k][o] = load_kv(cache.keys, offset, column_of(o));
                batch.values[k][o] = load_kv(cache.values, offset, column_of(o));
            }
        }
        return batch;
    };
    Batch next = load_from(begin);
    for (int start = begin; start < end; start += KEYS * TEAMS) {
        const auto [keys, values] = next;
        if (start + KEYS * TEAMS < end) next = load_from(start + KEYS * TEAMS);
        UNROLLED for (int s = 0; s < SHARE; s++) {
            float scores[KEYS], highest = top[s];
            UNROLLED for (int k = 0; k < KEYS; k++) {
                float dot = 0;
                UNROLLED for (int o = 0; o < OCTETS; o++)
                    UNROLLED for (int i = 0; i < 8; i++) dot += q[s][o][i] * keys[k][o][i];
                dot = capped(lane_sum<1, TEAM>(dot), op);
                scores[k] = index_of(start, k) < end ? dot : minus_infinity();
                highest = fmaxf(highest, scores[k]);
            }
            const float kept = exp2f(top[s] - highest);
            top[s] = highest;
            mass[s] *= kept;
            UNROLLED for (int k = 0; k < KEYS; k++) mass[s] += scores[k] = exp2f(scores[k] - highest);
            UNROLLED for (int o = 0; o < OCTETS; o++)
                UNROLLED for (int i = 0; i < 8; i++) {
                    sums[s][o][i] *= kept;
                    UNROLLED for (int k = 0; k < KEYS; k++) sums[s][o][i] += scores[k] * values[k][o][i];
                }
        }
    }

    const int lane = threadIdx.x % WARP;
    UNROLLED for (int s = 0; s < SHARE; s++) {
        const float highest = lane_max<TEAM>(top[s]), weight = exp2f(top[s] - highest);
        const float total = lane_sum<TEAM>(weight * mass[s]);
        if (lane == 0) parts[s].top = highest, parts[s].mass = total;
        UNROLLED for (int o = 0; o < OCTETS; o++)
            UNROLLED for (int i = 0; i < 8; i++) {
                const float sum = lane_sum<TEAM>(weight * sums[s][o][i]);
                if (lane < TEAM && column_of(o) < STRIDE) parts[s].sums[column_of(o) + i] = sum;
            }
    }
}

KERNEL(WARPS * WARP, 1) attend(Step step, Projections from, Cache cache, Attention op, int lone_rows, Part *spilled, unsigned *tickets) {
    __shared__ float queries[SHARE][STRIDE];
    __shared__ Part parts[WARPS][SHARE];
    const int split = blockIdx.x, head = blockIdx.y / SETS, warp = threadIdx.x / WARP;
    const int first_member = blockIdx.y % SETS * SHARE, members = min(SHARE, GROUP - first_member);
    const int first_query = head * GROUP + first_member;
    if (lone_rows ? rows_in(step, blockIdx.z) != 1 : is_idle(step, blockIdx.z)) return;

    const int row = lone_rows ? segment_at(step, blockIdx.z).first_row : blockIdx.z;
    const int origin = step.is_in_head ? want_at(step, row).row : row, position = row_at(step, origin).position;
    const Pages pages = pages_of(step, origin, cache);
    const Visible visible(keys_seen(step, origin, cache, op), op.sinks);
    const int run = max(MIN_RUN, ceil_div(visible.count, gridDim.x * PAGE_TOKENS) * PAGE_TOKENS);
    const int splits = ceil_div(visible.count, run);
    if (split >= splits) return;

    // The new key lies in the last run. Every set writes it, with the same bits, so none waits for another.
    const bool appends = from.k.data && split == splits - 1;
    for (int job = warp; job < SHARE + 2 * appends; job += WARPS) {
        const Role role = job < SHARE ? QUERY : Role(job - SHARE);
        const int number = role == QUERY ? first_query + min(job, members - 1) : head;
        const HeadShare share = prepare_head(from, role, row, number);
        if (role == QUERY)
            store_head<STRIDE>(queries[job], share);
        else
            store_kv(cache, role, offset_of(cache, pages, head, position), share);
    }
    __syncthreads();
    attend_to_run(queries, op, cache, pages, head, visible, split * run,
                  min(visible.count, (split + 1) * run), parts[warp]);
    __syncthreads();

    const int task = blockIdx.z * gridDim.y + blockIdx.y;
    float *out = row_of(op.out, row) + first_query * HEAD;
    for (int item = threadIdx.x; item < members * HEAD; item += WARPS * WARP) {
        const int member = item / HEAD, column = item % HEAD;
        const Merged block = merge<WARPS>(&parts[0][member], WARPS, SHARE, column);
        if (splits == 1) {
            out[item] = answer(block, op, first_query + member);
            continue;
        }
        Part &part = spilled[(task * gridDim.x + split) * SHARE + member];
        part.sums[column] = block.sum;
        if (column == 0) part.top = block.top, part.mass = block.mass;
    }
    if (splits == 1 || !is_last_to_arrive(tickets + task, splits)) return;

    for (int item = threadIdx.x; item < members * HEAD; item += WARPS * WARP) {
        const Merged all = merge<16>(spilled + task * gridDim.x * SHARE + item / HEAD, splits, SHARE, item % HEAD);
        out[item] = answer(all, op, first_query + item / HEAD);
    }
}
