// LowRank. Grid (row groups, strips). Two lanes load a line of the strip, and the pairs share the depth.
#include "low_rank.cuh"

constexpr int WARPS = 8;

KERNEL(WARPS * WARP, 1) low_rank_down(Step step, View x, LowRank adapters) {
    __shared__ float warp_sums[WARPS][ROWS][STRIP];
    const int half = threadIdx.x % 2;
    for_each_run(step, [&](int adapter, int first, int count) {
        const Strip strip = strip_of(adapters, adapter, blockIdx.y);
        float sums[ROWS][8] = {};
        UNROLLED_BY(4) for (int k = threadIdx.x / 2; k < strip.depth; k += WARPS * WARP / 2) {
            const Octet<Weight> weights = load_octet(numbers_of(adapters, strip) + k * STRIP + 8 * half);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const float input = row_of(x, first + min(r, count - 1))[k];
                UNROLLED for (int i = 0; i < 8; i++) sums[r][i] += input * weights[i];
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int i = 0; i < 8; i++) {
                const float sum = lane_sum<2>(sums[r][i]);
                if (threadIdx.x % WARP < 2) warp_sums[threadIdx.x / WARP][r][8 * half + i] = sum;
            }
        __syncthreads();
        if (const int r = threadIdx.x / STRIP, column = threadIdx.x % STRIP; r < count) {
            float sum = 0, *low = row_of(adapters.low, first + r);
            UNROLLED for (int w = 0; w < WARPS; w++) sum += warp_sums[w][r][column];
            low[blockIdx.y * STRIP + column] = sum * strip.scale;
            if (blockIdx.y == 0 && column == 0) low[adapters.low.width - 1] = adapter;
        }
        __syncthreads();
    });
}
