// DeltaRule, row by row. Grid (column groups, heads, segments).
//
// The columns of a head's matrix do not depend on one another. A team of lanes holds one in registers
// through all of its segment's rows, so the state is read once, and written only after the rows that
// name a block. It lies in memory in the order of the threads' loads.
//
// The output's norm needs the whole head, and is left to the last of the head's blocks to finish.
#include "delta.cuh"

constexpr int TURN = TEAMS / 2;  // rows prepared at once: a team takes one row's q or k

// What a block needs of a turn's rows.
struct Turn {
    Quad queries[TURN][QUADS][TEAM], keys[TURN][QUADS][TEAM];
    float values[TURN][TEAMS], kept[TURN], beta[TURN];
    int block[TURN];
};

// Rows from `end` on repeat the last one, and are not used.
DEVICE void prepare(Turn &turn, Step step, const DeltaRule &op, int head, int start, int end) {
    const int team = threadIdx.x / TEAM, down = threadIdx.x / TEAMS, across = threadIdx.x % TEAMS;
    const int row = min(start + down, end - 1), column = blockIdx.x * TEAMS + across;
    const float value = column < VALUE ? row_of(op.v, row)[head * VALUE + column] : 0;
    const Gates gates = gates_of(op, row, head);

    static_assert(TEAMS == 2 * TEAM, "the threads that take a row's values are its two teams");
    const bool is_key = team % 2;
    const Share<KEY> share = key_or_query(op, is_key, row, head);
    Quad(*place)[TEAM] = is_key ? &turn.keys[down][0] : &turn.queries[down][0];
    UNROLLED for (int q = 0; q < QUADS; q++) place[q][threadIdx.x % TEAM] = share.quads[q];

    turn.values[down][across] = value;
    if (across == 0) turn.kept[down] = gates.kept, turn.beta[down] = gates.beta, turn.block[down] = row_at(step, row).state;
}

DEVICE float dot(const Quad (&column)[QUADS], const Quad (&vector)[QUADS][TEAM]) {
    float sums[4] = {};
    UNROLLED for (int q = 0; q < QUADS; q++) {
        const Quad own = vector[q][threadIdx.x % TEAM];
        UNROLLED for (int i = 0; i < 4; i++) sums[i] += column[q].at[i] * own.at[i];
    }
    return lane_sum<1, TEAM>(sums[0] + sums[1] + (sums[2] + sums[3]));
}

KERNEL(THREADS, 1) delta_rule(Step step, DeltaRule op, unsigned *tickets) {
    __shared__ Turn turn;
    const int head = blockIdx.y, team = threadIdx.x / TEAM, own_column = blockIdx.x * TEAMS + team;
    if (!rows_in(step, blockIdx.z)) return;

    const Segment segment = segment_at(step, blockIdx.z);
    const auto state_in = [&](long long block) {
        const long long part = (block * gridDim.y + head) * gridDim.x + blockIdx.x;
        return reinterpret_cast<Quad *>(op.states) + part * QUADS * THREADS + threadIdx.x;
    };
    Quad column[QUADS];
    UNROLLED for (int q = 0; q < QUADS; q++) column[q] = segment.state == NO_BLOCK ? Quad{} : state_in(segment.state)[q * THREADS];

    const int first = segment.first_row, end = first + segment.count;
    for (int start = first; start < end; start += TURN) {
        if (start > first) __syncthreads();
        prepare(turn, step, op, head, start, end);
        __syncthreads();
        for (int down = 0; down < min(TURN, end - start); down++) {
            const float kept = turn.kept[down];
            const float change = turn.beta[down] * (turn.values[down][team] - kept * dot(column, turn.keys[down]));
            UNROLLED for (int q = 0; q < QUADS; q++) {
                const Quad key = turn.keys[down][q][threadIdx.x % TEAM];
                UNROLLED for (int i = 0; i < 4; i++) column[q].at[i] = kept * column[q].at[i] + key.at[i] * change;
            }
            const float result = op.scale * dot(column, turn.queries[down]);
            if (threadIdx.x % TEAM == 0 && own_column < VALUE) row_of(op.out, start + down)[head * VALUE + own_column] = result;
            if (turn.block[down] == NO_BLOCK) continue;
            UNROLLED for (int q = 0; q < QUADS; q++) state_in(turn.block[down])[q * THREADS] = column[q];
        }
    }

    if ((op.out_norm.weight || op.out_gate.data) && is_last_to_arrive(tickets + blockIdx.z * gridDim.y + head, gridDim.x))
        finish(op, head, first, end);
}
