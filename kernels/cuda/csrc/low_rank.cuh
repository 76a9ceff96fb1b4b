// What LowRank's two kernels share. low_rank.py lays out the factors. Constants: Weight, ROWS.
//
// A block has ROWS rows. It reads the factors once for each run of them that has one adapter.
#include "numbers.cuh"

constexpr int STRIP = 16;

struct Piece {
    long long down, up;
    int rank, first, width;
    float scale;
};

struct LowRank {
    View x;
    View out;
    View bias;
    View low;
    const char *packed;
    int parts;
};

DEVICE int adapter_of(Step step, int row) {
    return is_idle(step, row) ? 0 : segment_of(step, step.is_in_head ? want_at(step, row).row : row).adapter;
}

// Calls `multiply(piece, first row, count)` for the block's part of each run.
template <class Multiply> DEVICE void for_each_run(Step step, const LowRank &op, Multiply multiply) {
    const int start = blockIdx.x * ROWS, end = min(start + ROWS, step.rows);
    for (int first = start, count; first < end; first += count) {
        const int adapter = adapter_of(step, first);
        for (count = 1; first + count < end && adapter_of(step, first + count) == adapter;) count++;
        multiply(reinterpret_cast<const Piece *>(op.packed)[adapter * op.parts + blockIdx.z], first, count);
    }
}

DEVICE float *low_row(const LowRank &op, int row) { return row_of(op.low, row) + blockIdx.z * (op.low.width / op.parts); }

DEVICE const Weight *strip_at(const LowRank &op, long long matrix, int strip, int depth) {
    return reinterpret_cast<const Weight *>(op.packed + matrix) + (long long)strip * depth * STRIP;
}
