// The rest of a Linear whose sums cuBLAS has made: bias, activation, gate and residual. Grid (rows, pair groups).
#include "linear.cuh"
#include "narrowed.cuh"

KERNEL(256) finish_product(Step step, Linear op, Narrowed x, View sums) {
    const int row = blockIdx.x, pair = blockIdx.y * blockDim.x + threadIdx.x;
    if (row >= step.rows || pair >= op.pairs) return;
    store_scaled(op, row, 0, pair, reinterpret_cast<const Pair *>(row_of(sums, row))[pair], x.scales[row]);
}
