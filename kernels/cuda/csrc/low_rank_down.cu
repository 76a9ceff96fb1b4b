// low = x @ down. Grid (row groups, strips, parts). Two lanes load a line of the strip, and the pairs share the depth.
#include "low_rank.cuh"

constexpr int WARPS = 8;

KERNEL(WARPS * WARP, 1) low_rank_down(Step step, LowRank op) {
    __shared__ float warp_sums[WARPS][ROWS][STRIP];
    const int strip = blockIdx.y, half = threadIdx.x % 2;
    for_each_run(step, op, [&](const Piece &piece, int first, int count) {
        if (strip * STRIP >= piece.rank) return;
        const Weight *numbers = strip_at(op, piece.down, strip, op.x.width);
        float sums[ROWS][8] = {};
        UNROLLED_BY(4) for (int k = threadIdx.x / 2; k < op.x.width; k += WARPS * WARP / 2) {
            const Octet<Weight> weights = load_octet(numbers + k * STRIP + 8 * half);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const float x = row_of(op.x, first + min(r, count - 1))[k];
                UNROLLED for (int i = 0; i < 8; i++) sums[r][i] += x * weights[i];
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int i = 0; i < 8; i++) {
                const float sum = lane_sum<2>(sums[r][i]);
                if (threadIdx.x % WARP < 2) warp_sums[threadIdx.x / WARP][r][8 * half + i] = sum;
            }
        __syncthreads();
        if (const int r = threadIdx.x / STRIP, column = threadIdx.x % STRIP; r < count) {
            float sum = 0;
            UNROLLED for (int w = 0; w < WARPS; w++) sum += warp_sums[w][r][column];
            low_row(op, first + r)[strip * STRIP + column] = sum;
        }
        __syncthreads();
    });
}
