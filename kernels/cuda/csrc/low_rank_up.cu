// out = bias + scale * low @ up. Grid (row groups, column groups, parts).
#include "low_rank.cuh"

KERNEL(256) low_rank_up(Step step, LowRank op) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    for_each_run(step, op, [&](const Piece &piece, int first, int count) {
        if (column >= piece.width) return;
        const Weight *numbers = strip_at(op, piece.up, column / STRIP, piece.rank) + column % STRIP;
        float sums[ROWS] = {};
        UNROLLED_BY(4) for (int k = 0; k < piece.rank; k++) {
            const float weight = widen(numbers[k * STRIP]);
            UNROLLED for (int r = 0; r < ROWS; r++) sums[r] += low_row(op, first + min(r, count - 1))[k] * weight;
        }
        const float bias = op.bias.data ? op.bias.data[piece.first + column] : -0.f;
        UNROLLED for (int r = 0; r < ROWS; r++)
            if (r < count) row_of(op.out, first + r)[piece.first + column] = sums[r] * piece.scale + bias;
    });
}
