// Experts, staged, for steps in which rows share them. Grid (line groups, experts).
//
// An expert that nobody chose is not read.
#include "experts.cuh"
#include "staged.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) staged_experts(Step step, Linear op, Narrowed x, Routing routing, Members members) {
    LAUNCH_MEMORY(memory);
    const int expert = blockIdx.y, end = members.starts[expert + 1], choices = routing.choices.width;
    const int across = threadIdx.x % TILE_PAIRS, pair = blockIdx.x * TILE_PAIRS + across;
    turn_to_expert(op, expert);
    for (int start = members.starts[expert]; start < end; start += TILE_ROWS) {
        const auto member = [&](int down) { return members.choices[min(start + down, end - 1)]; };
        const auto input_of = [&](int down) { return routing.x_step ? member(down) : member(down) / choices; };
        const TileSums &sums = multiply_tile(memory, op.weights, blockIdx.x * TILE_LINES, x, input_of, 0, slabs_of(x));
        for (int down = threadIdx.x / TILE_PAIRS; down < min(TILE_ROWS, end - start) && pair < op.pairs; down += THREADS / TILE_PAIRS)
            store_scaled(op, member(down) / choices, member(down) % choices * op.out.width, pair, sums[down][across], x.scales[input_of(down)]);
        __syncthreads();
    }
}
