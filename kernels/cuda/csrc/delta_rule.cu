// DeltaRule. Grid (column groups, heads, segments). Constants: KEY, VALUE.
//
// The columns of a head's matrix do not depend on one another. A team of lanes holds one in registers
// through all of its segment's rows, so the state is read once, and written only after the rows that
// name a block. It lies in memory in the order of the threads' loads.
//
// The output's norm needs the whole head, and is left to the last of the head's blocks to finish.
#include "functions.cuh"
#include "norm.cuh"

constexpr int THREADS = 128;
constexpr int TEAM = 8;
constexpr int TEAMS = THREADS / TEAM;
constexpr int TURN = TEAMS / 2;  // rows prepared at once: a team takes one row's q or k

struct DeltaRule {
    View q;
    View k;
    View v;
    View decay;
    View beta;
    View out_gate;
    View out;
    Norm q_norm;
    Norm k_norm;
    Norm out_norm;
    const float *gate_bias;
    const float *gate_scale;
    float *states;
    float scale;
};

struct alignas(16) Quad {
    float at[4];
};

// A lane's share of a vector that its team holds, with zeros past the vector's end.
template <int SIZE> struct Share {
    static constexpr int QUADS = ceil_div(SIZE, 4 * TEAM);
    Quad quads[QUADS];

    template <class Visit> METHOD void each(Visit visit) {
        UNROLLED for (int q = 0; q < QUADS; q++)
            UNROLLED for (int i = 0; i < 4; i++)
                if (const int index = (q * TEAM + threadIdx.x % TEAM) * 4 + i; index < SIZE) visit(quads[q].at[i], index);
    }

    // A warp's teams may have different norms, or none, so no shuffle stands under a condition.
    METHOD void normalize(const Norm &norm) {
        float sum = 0, squares = 0;
        each([&](float x, int) { sum += x; });
        sum = lane_sum<1, TEAM>(sum);
        const float mean = norm.centered ? sum / SIZE : 0;
        each([&](float x, int) { squares += (x - mean) * (x - mean); });
        const Moments moments = {mean, rsqrtf(lane_sum<1, TEAM>(squares) / SIZE + norm.epsilon)};
        if (norm.weight) each([&](float &x, int index) { x = normalized(x, index, norm, moments); });
    }
};

constexpr int QUADS = Share<KEY>::QUADS;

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
    float decay = row_of(op.decay, row)[head], beta = row_of(op.beta, row)[head];

    static_assert(TEAMS == 2 * TEAM, "the threads that take a row's values are its two teams");
    const bool is_key = team % 2;
    const int key_head = head / (gridDim.y / (op.k.width / KEY));
    const float *source = row_of(is_key ? op.k : op.q, row) + key_head * KEY;
    Share<KEY> share = {};
    share.each([&](float &x, int index) { x = source[index]; });
    share.normalize(is_key ? op.k_norm : op.q_norm);
    Quad(*place)[TEAM] = is_key ? &turn.keys[down][0] : &turn.queries[down][0];
    UNROLLED for (int q = 0; q < QUADS; q++) place[q][threadIdx.x % TEAM] = share.quads[q];

    if (op.gate_bias) decay = op.gate_scale[head] * softplus(decay + op.gate_bias[head]), beta = sigmoid(beta);
    turn.values[down][across] = value;
    if (across == 0) turn.kept[down] = expf(decay), turn.beta[down] = beta, turn.block[down] = row_at(step, row).state;
}

DEVICE float dot(const Quad (&column)[QUADS], const Quad (&vector)[QUADS][TEAM]) {
    float sums[4] = {};
    UNROLLED for (int q = 0; q < QUADS; q++) {
        const Quad own = vector[q][threadIdx.x % TEAM];
        UNROLLED for (int i = 0; i < 4; i++) sums[i] += column[q].at[i] * own.at[i];
    }
    return lane_sum<1, TEAM>(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// A team takes a row. Volatile, because other blocks wrote most of it.
DEVICE void finish(const DeltaRule &op, int head, int first, int end) {
    for (int start = first; start < end; start += TEAMS) {
        const int wanted = start + threadIdx.x / TEAM, row = min(wanted, end - 1);
        volatile float *out = row_of(op.out, row) + head * VALUE;
        Share<VALUE> share = {};
        if (wanted < end) share.each([&](float &x, int index) { x = out[index]; });
        share.normalize(op.out_norm);
        if (op.out_gate.data) share.each([&](float &x, int index) { x *= activate(SILU, row_of(op.out_gate, row)[head * VALUE + index]); });
        if (wanted < end) share.each([&](float x, int index) { out[index] = x; });
    }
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
