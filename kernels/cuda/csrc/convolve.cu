// Convolve. Grid (column groups, rows). Constant: TAPS. The state is [blocks][TAPS - 1][columns].
//
// No block is both read and written in one step, so every row works by itself.
#include "functions.cuh"

constexpr int KEPT = TAPS - 1;

KERNEL(128) convolve(Step step, View x, const float *weights, View bias, int activation, float *states, View out) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (column >= x.width || is_idle(step, row)) return;
    const Segment segment = segment_of(step, row);
    const int block = row_at(step, row).state;
    const auto place_in = [&](long long number, int kept) { return states + (number * KEPT + kept) * x.width + column; };

    float window[TAPS], sum = bias.data ? bias.data[column] : 0;
    UNROLLED for (int t = 0; t < TAPS; t++) {
        const int in_segment = row - KEPT + t - segment.first_row;
        if (in_segment >= 0)
            window[t] = row_of(x, row - KEPT + t)[column];
        else
            window[t] = segment.state == NO_BLOCK ? 0 : *place_in(segment.state, KEPT + in_segment);
        sum += weights[t * x.width + column] * window[t];
    }
    row_of(out, row)[column] = activate(activation, sum);
    UNROLLED for (int t = 0; t < KEPT; t++)
        if (block != NO_BLOCK) *place_in(block, t) = window[t + 1];
}
