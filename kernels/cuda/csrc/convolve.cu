// Convolve. Grid (column groups, rows). Constant: TAPS. The state is [slots][TAPS - 1][columns].
//
// A sequence's first row does all that touches the state: the first TAPS - 1 rows, and the update.
// So one thread reads and then writes each number of it, and the other rows run side by side.
#include "functions.cuh"
#include "sequence.cuh"

constexpr int KEPT = TAPS - 1;

KERNEL(128) convolve(Step step, View x, const float *weights, View bias, int activation, float *states, View out) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (column >= x.width || is_idle(step, row)) return;
    const Record &record = record_of(step, row);
    if (row > record.owner && row < record.owner + KEPT) return;

    float taps[TAPS], window[TAPS];
    UNROLLED for (int t = 0; t < TAPS; t++) taps[t] = weights[t * x.width + column];
    const float first_term = bias.data ? bias.data[column] : 0;
    const auto keep_rows_before = [&](int end) {
        UNROLLED for (int t = 1; t < TAPS; t++) window[t] = row_of(x, end - TAPS + t)[column];
    };
    const auto advance_to = [&](int next) {
        float sum = first_term;
        UNROLLED for (int t = 0; t < KEPT; t++) window[t] = window[t + 1];
        window[KEPT] = row_of(x, next)[column];
        UNROLLED for (int t = 0; t < TAPS; t++) sum += taps[t] * window[t];
        row_of(out, next)[column] = activate(activation, sum);
    };
    if (row > record.owner) {
        keep_rows_before(row);
        return advance_to(row);
    }

    float *state = states + (long long)record.slot * KEPT * x.width + column;
    UNROLLED for (int t = 0; t < KEPT; t++) window[t + 1] = record.position ? state[t * x.width] : 0;
    const int count = rows_owned_by(step, row);
    for (int n = 0; n < min(count, KEPT); n++) advance_to(row + n);
    if (count > KEPT) keep_rows_before(row + count);
    UNROLLED for (int t = 0; t < KEPT; t++) state[t * x.width] = window[t + 1];
}
