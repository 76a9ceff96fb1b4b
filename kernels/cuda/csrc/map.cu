// Map. Grid (rows, column groups). Constant: FUNCTION.
#include "functions.cuh"

static_assert(FUNCTION < FUNCTIONS, "this function has no CUDA form");

KERNEL(256) map(Step step, View a, View b, View c, View out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x, row = blockIdx.x;
    if (column >= out.width || is_idle(step, row)) return;
    const auto at = [&](View operand) { return operand.data ? row_of(operand, row)[operand.width > 1 ? column : 0] : 0; };
    row_of(out, row)[column] = apply(FUNCTION, at(a), at(b), at(c));
}
