// Normalize. Grid (rows, runs of norm.size columns). Each warp finds the run's moments for itself,
// from the cache, which is quicker than a barrier.
#include "norm.cuh"

KERNEL(256) normalize(Step step, View x, Norm norm, View residual, View out) {
    const int row = blockIdx.x, first = blockIdx.y * norm.size;
    if (is_idle(step, row)) return;
    const float *run = row_of(x, row) + first;
    const Moments moments = moments_of(run, norm);
    for (int i = threadIdx.x; i < norm.size; i += blockDim.x)
        row_of(out, row)[first + i] = normalized(run[i], i, norm, moments) + (residual.data ? row_of(residual, row)[first + i] : 0);
}
