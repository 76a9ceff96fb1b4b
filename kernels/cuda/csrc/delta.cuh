// What the forms of DeltaRule share. Constants: KEY, VALUE. A grid's second axis is the heads.
#include "functions.cuh"
#include "norm.cuh"

constexpr int THREADS = 128;
constexpr int TEAM = 8;
constexpr int TEAMS = THREADS / TEAM;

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

// Normalised, by one team.
DEVICE Share<KEY> key_or_query(const DeltaRule &op, bool is_key, int row, int head) {
    const int key_head = head / (gridDim.y / (op.k.width / KEY));
    const float *source = row_of(is_key ? op.k : op.q, row) + key_head * KEY;
    Share<KEY> share = {};
    share.each([&](float &x, int index) { x = source[index]; });
    share.normalize(is_key ? op.k_norm : op.q_norm);
    return share;
}

struct Gates {
    float kept, beta;
};

DEVICE Gates gates_of(const DeltaRule &op, int row, int head) {
    const float decay = row_of(op.decay, row)[head], beta = row_of(op.beta, row)[head];
    if (!op.gate_bias) return {expf(decay), beta};
    return {expf(op.gate_scale[head] * softplus(decay + op.gate_bias[head])), sigmoid(beta)};
}

// The output's norm and gate. A team takes a row. Volatile, because other blocks wrote most of it.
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
