// Take. Grid (column groups, wanted rows).
#include "common.cuh"

KERNEL(256) take(Step step, View x, View out) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, number = blockIdx.y;
    if (column < out.width && !is_idle(step, number)) row_of(out, number)[column] = row_of(x, want_at(step, number).row)[column];
}
