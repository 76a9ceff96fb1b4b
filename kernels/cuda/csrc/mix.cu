// Mix. Grid (column groups, rows).
#include "common.cuh"

KERNEL(256) mix(Step step, View parts, View weights, View residual, View out) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (column >= out.width || is_idle(step, row)) return;
    float sum = residual.data ? row_of(residual, row)[column] : 0;
    UNROLLED_BY(8) for (int part = 0; part < weights.width; part++)
        sum += row_of(weights, row)[part] * row_of(parts, row)[part * out.width + column];
    row_of(out, row)[column] = sum;
}
