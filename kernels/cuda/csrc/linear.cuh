// What the matrix products share. Constants: NORM, ALIGNED.
//
// `weights` has one line for each output column. Lines come in pairs: two adjacent columns, or one
// column's gate and up.
#include "functions.cuh"
#include "matrix.cuh"
#include "norm.cuh"

// RMS has its weight applied to x as it is read, and 1 / rms to the sums, so x is read once.
// With a mean or a bias, the moments must come first.
enum { NO_NORM, RMS, MOMENTS_FIRST, ONLY_WEIGHS };

struct Linear {
    View x;
    View out;
    View bias;
    View residual;
    Norm norm;
    Matrix weights;
    int pairs;
    int gated;
    int activation;
    float alpha;  // these three are plan.Swiglu's, if the limit is not 0
    float beta;
    float limit;
};

// Columns k to k + 7, with zeros past the width.
DEVICE void load_columns(const float *row, int width, int k, float (&values)[8]) {
    if constexpr (ALIGNED) {
        const Octet<float> octet = load_octet(row + min(k, width - 8));
        UNROLLED for (int i = 0; i < 8; i++) values[i] = k < width ? octet[i] : 0;
    } else {
        UNROLLED for (int i = 0; i < 8; i++) values[i] = k + i < width ? row[k + i] : 0;
    }
}

// A row of x, and what its norm keeps track of.
struct Input {
    const float *row;
    Moments moments;
    float squares;

    METHOD void load(const Linear &op, int k, float (&x)[8]) {
        load_columns(row, op.x.width, k, x);
        float gains[8], biases[8] = {};
        if constexpr (NORM != NO_NORM) load_columns(op.norm.weight, op.x.width, k, gains);
        if constexpr (NORM == RMS) {
            UNROLLED for (int i = 0; i < 8; i++) {
                squares += x[i] * x[i];
                x[i] *= gains[i];
            }
        } else if constexpr (NORM == MOMENTS_FIRST) {
            if (op.norm.bias) load_columns(op.norm.bias, op.x.width, k, biases);
            UNROLLED for (int i = 0; i < 8; i++) x[i] = (x[i] - moments.mean) * moments.scale * gains[i] + biases[i];
        } else if constexpr (NORM == ONLY_WEIGHS) {
            UNROLLED for (int i = 0; i < 8; i++) x[i] *= gains[i];
        }
    }
};

struct Pair {
    float first, second;
};

// Loaded early and added late, so that nothing waits for them.
struct Addends {
    Pair bias, residual;
};

DEVICE Addends load_addends(const Linear &op, int row, int pair) {
    const int first = op.gated ? pair : 2 * pair, second = min(first + 1, op.out.width - 1);
    const auto from = [&](View view, int other) { return view.data ? Pair{row_of(view, row)[first], row_of(view, row)[other]} : Pair{}; };
    return {from(op.bias, op.gated ? op.out.width + pair : second), from(op.residual, second)};
}

DEVICE float gate_by(const Linear &op, float gate, float up) {
    if (!op.limit) return activate(op.activation, gate) * up;
    gate = apply(MIN, gate, op.limit, 0);
    up = apply(MAX, apply(MIN, up, op.limit, 0), -op.limit, 0);
    return gate * sigmoid(op.alpha * gate) * (up + op.beta);
}

DEVICE void store_outputs(const Linear &op, float *out, int pair, Pair sums, float squares, Addends addends) {
    const float scale = NORM == RMS ? rsqrtf(squares / op.x.width + op.norm.epsilon) : 1;
    const float first = sums.first * scale + addends.bias.first, second = sums.second * scale + addends.bias.second;
    if (op.gated) {
        out[pair] = gate_by(op, first, second) + addends.residual.first;
    } else {
        out[2 * pair] = activate(op.activation, first) + addends.residual.first;
        if (2 * pair + 1 < op.out.width) out[2 * pair + 1] = activate(op.activation, second) + addends.residual.second;
    }
}

// For a product whose x was normalised beforehand, and divided by `scale`.
DEVICE void store_scaled(const Linear &op, int row, int first_column, int pair, Pair sums, float scale) {
    store_outputs(op, row_of(op.out, row) + first_column, pair, {sums.first * scale, sums.second * scale}, 0, load_addends(op, row, pair));
}
