// What the two forms of Experts share. Their Linear is expert 0's, on a row's first choice, and the
// other experts' lines and biases follow its own.
#include "linear.cuh"

struct Routing {
    View choices;
    int experts;
    int x_step;  // from one choice's input to the next
};

DEVICE int expert_of(const Routing &routing, int row, int choice) {
    const float wanted = row_of(routing.choices, row)[choice];
    return wanted >= 0 && wanted < routing.experts ? (int)wanted : 0;
}

DEVICE void turn_to_expert(Linear &op, long long expert) {
    op.weights.data += expert * op.weights.lines * op.weights.line_bytes;
    if (op.bias.data) op.bias.data += expert * op.weights.lines;
}
