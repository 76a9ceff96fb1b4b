// Mix. Grid (rows, column groups).
#include "common.cuh"

KERNEL(256) mix(Step step, View parts, View weights, View residual, int sums, View out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x, row = blockIdx.x;
    if (column >= out.width || is_idle(step, row)) return;
    float sum = residual.data ? row_of(residual, row)[column] : 0;
    const int width = out.width / sums, count = weights.width / sums;
    const float *own = row_of(weights, row) + column / width * count, *first = row_of(parts, row) + column % width;
    UNROLLED_BY(8) for (int part = 0; part < count; part++) sum += own[part] * first[part * width];
    row_of(out, row)[column] = sum;
}
