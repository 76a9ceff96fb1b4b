// What the two matrix products share. Constants: Weight, NORMED, ALIGNED.
//
// `weights` has one line for each output column, padded with zeros to whole octets. Lines come in
// pairs: two adjacent columns, or one column's gate and up.
//
// The norm's weight is applied to x as it is read, and 1 / rms to the sums, so x is read once.
#include "numbers.cuh"

struct Linear {
    View x;
    View out;
    View bias;
    View residual;
    Norm norm;
    const void *weights;
    int pairs;
    int gated;
};

DEVICE int padded_depth(const Linear &op) { return ceil_div(op.x.width, 8) * 8; }

// Here and below, a place past the end is clamped and not skipped: without branches between them,
// the compiler puts all of a loop's loads in flight at once.
DEVICE const Weight *weights_at(const Linear &op, int line, int k) {
    const int depth = padded_depth(op);
    return static_cast<const Weight *>(op.weights) + (long long)min(line, 2 * op.pairs - 1) * depth + min(k, depth - 8);
}

// Columns k to k + 7, with zeros past the width.
DEVICE void load_columns(const float *row, int width, int k, float (&values)[8]) {
    if constexpr (ALIGNED) {
        const Octet<float> octet = load_octet(row + min(k, width - 8));
        UNROLLED for (int i = 0; i < 8; i++) values[i] = k < width ? octet[i] : 0;
    } else {
        UNROLLED for (int i = 0; i < 8; i++) values[i] = k + i < width ? row[k + i] : 0;
    }
}

DEVICE void load_inputs(const Linear &op, int row, int k, float (&x)[8], float &squares) {
    load_columns(row_of(op.x, row), op.x.width, k, x);
    if constexpr (NORMED) {
        float gains[8];
        load_columns(op.norm.weight, op.x.width, k, gains);
        UNROLLED for (int i = 0; i < 8; i++) {
            squares += x[i] * x[i];
            x[i] *= gains[i];
        }
    }
}

struct Pair {
    float first, second;
};

// Loaded early and added late, so that nothing waits for them.
struct Addends {
    Pair bias, residual;
};

DEVICE Addends load_addends(const Linear &op, int row, int pair) {
    const int first = op.gated ? pair : 2 * pair, second = min(first + 1, op.out.width - 1);
    const auto from = [&](View view) { return view.data ? Pair{row_of(view, row)[first], row_of(view, row)[second]} : Pair{}; };
    return {from(op.bias), from(op.residual)};
}

DEVICE void store_outputs(const Linear &op, int row, int pair, Pair sums, float squares, Addends addends) {
    const float scale = NORMED ? rsqrtf(squares / op.x.width + op.norm.epsilon) : 1;
    const float first = sums.first * scale, second = sums.second * scale;
    const Pair extra = {addends.bias.first + addends.residual.first, addends.bias.second + addends.residual.second};
    float *out = row_of(op.out, row);
    if (op.gated) {
        out[pair] = first * sigmoid(first) * second + extra.first;
    } else {
        out[2 * pair] = first + extra.first;
        if (2 * pair + 1 < op.out.width) out[2 * pair + 1] = second + extra.second;
    }
}
