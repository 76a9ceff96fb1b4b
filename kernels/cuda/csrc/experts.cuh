// What the two forms of Experts share. Their Linear is expert 0's, on a row's first choice, and the
// other experts' lines and biases follow its own.
#include "linear.cuh"
#include "routing.cuh"

DEVICE void turn_to_expert(Linear &op, long long expert) {
    op.weights.data += expert * op.weights.lines * op.weights.line_bytes;
    if (op.bias.data) op.bias.data += expert * op.weights.lines;
}
