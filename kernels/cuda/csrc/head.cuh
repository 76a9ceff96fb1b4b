// One head of one row, in the lanes of a warp. Constant: HEAD.
#include "norm.cuh"
#include "numbers.cuh"

constexpr int STRIDE = ceil_div(HEAD, 8) * 8;
constexpr int LANE_COLUMNS = ceil_div(STRIDE, WARP);

// A column for each pair that rotates, or none.
struct Rotary {
    View cos;
    View sin;
    int interleaved;
};

// A lane's share of a head: columns lane, lane + 32 and so on, with zeros past HEAD.
struct HeadShare {
    float at[LANE_COLUMNS];
};

// Normalised, then rotated by the row's angles.
DEVICE HeadShare rotated(const float *x, const Norm &norm, const Rotary &rotary, int row) {
    const int lane = threadIdx.x % WARP, pairs = rotary.cos.width;
    const bool is_rms = norm.weight && !norm.centered && !norm.bias;
    const Moments moments = norm.weight && !is_rms ? moments_of(x, norm) : Moments{0, 1};
    const auto weighted = [&](int column) { return norm.weight ? normalized(x[column], column, norm, moments) : x[column]; };
    HeadShare head;
    float squares = 0;
    UNROLLED for (int i = 0; i < LANE_COLUMNS; i++) {
        const bool exists = i * WARP + lane < HEAD;
        const int column = min(i * WARP + lane, HEAD - 1);
        const bool rotates = column < 2 * pairs;
        const bool is_second = rotary.interleaved ? column % 2 : column >= pairs;
        const int distance = rotary.interleaved ? 1 : pairs;
        const int pair = rotary.interleaved ? column / 2 : column - is_second * pairs;
        const float cos = rotates ? row_of(rotary.cos, row)[pair] : 1, sin = rotates ? row_of(rotary.sin, row)[pair] : 0;
        const float partner = weighted(!rotates ? column : is_second ? column - distance : column + distance);
        head.at[i] = exists ? weighted(column) * cos + partner * (is_second ? sin : -sin) : 0;
        squares += exists ? x[column] * x[column] : 0;
    }
    // Rotation is linear, so an RMS norm's scale can come last, when every load is already done.
    const float scale = is_rms ? rsqrtf(lane_sum(squares) / HEAD + norm.epsilon) : 1;
    UNROLLED for (int i = 0; i < LANE_COLUMNS; i++) head.at[i] *= scale;
    return head;
}

template <int WIDTH, class Number> DEVICE void store_head(Number *place, const HeadShare &head) {
    UNROLLED for (int i = 0; i < LANE_COLUMNS; i++)
        if (const int column = i * WARP + threadIdx.x % WARP; column < WIDTH) store(place + column, head.at[i]);
}
