// CumSum. Grid (rows); a warp adds up its segment's rows so far.
#include "common.cuh"

KERNEL(WARP) cumsum(Step step, View x, View out) {
    const int row = blockIdx.x;
    if (is_idle(step, row)) return;
    float total = 0;
    for (int earlier = segment_of(step, row).first_row + threadIdx.x; earlier <= row; earlier += WARP) total += *row_of(x, earlier);
    total = lane_sum(total);
    if (threadIdx.x == 0) *row_of(out, row) = total;
}
