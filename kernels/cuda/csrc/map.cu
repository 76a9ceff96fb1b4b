// Map. Grid (column groups, rows). Constant: FUNCTION.
#include "common.cuh"

enum Function { COPY, SIGMOID, SILU, ADD, SUB, MUL, DIV, EQUAL, WHERE };  // plan.MAP_ARITY's order
static_assert(FUNCTION <= WHERE, "this function has no CUDA form");

DEVICE float apply(float a, float b, float c) {
    switch (FUNCTION) {
    case COPY: return a;
    case SIGMOID: return sigmoid(a);
    case SILU: return a * sigmoid(a);
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case EQUAL: return a == b;
    default: return a != 0 ? b : c;
    }
}

KERNEL(256) map(Step step, View a, View b, View c, View out) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (column >= out.width || is_idle(step, row)) return;
    const auto at = [&](View operand) { return operand.data ? row_of(operand, row)[operand.width > 1 ? column : 0] : 0; };
    row_of(out, row)[column] = apply(at(a), at(b), at(c));
}
