// out = bias + low @ up, which the product then takes as a bias for each row. Grid (row groups, column groups).
#include "low_rank.cuh"

KERNEL(256, 1) low_rank_up(Step step, LowRank adapters, int gated, View bias, View out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= out.width) return;
    const int width = out.width >> gated, within = column % width;
    const int number = adapters.low.width / STRIP + (within / STRIP << gated) + column / width;
    for_each_run(step, [&](int adapter, int first, int count) {
        const Strip strip = strip_of(adapters, adapter, number);
        float sums[ROWS] = {};
        UNROLLED_BY(4) for (int k = 0; k < strip.depth; k++) {
            const float weight = widen(numbers_of(adapters, strip)[k * STRIP + within % STRIP]);
            UNROLLED for (int r = 0; r < ROWS; r++) sums[r] += row_of(adapters.low, first + min(r, count - 1))[strip.first + k] * weight;
        }
        UNROLLED for (int r = 0; r < ROWS; r++)
            if (r < count) row_of(out, first + r)[column] = sums[r] * strip.scale + (bias.data ? bias.data[column] : 0);
    });
}
