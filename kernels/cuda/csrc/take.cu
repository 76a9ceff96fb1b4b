// Take. Grid (wanted rows, column groups).
#include "common.cuh"

KERNEL(256) take(Step step, View x, View out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x, number = blockIdx.x;
    if (column < out.width && !is_idle(step, number)) row_of(out, number)[column] = row_of(x, want_at(step, number).row)[column];
}
