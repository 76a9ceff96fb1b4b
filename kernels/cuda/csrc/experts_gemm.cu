// Experts on tensor cores, for steps in which rows share experts. Grid (line groups, experts, runs).
//
// A block finds which choices of its run name its expert, so nothing is sorted first, and an expert
// that nobody chose is not read. They are listed in any order: a result does not depend on its place.
#include "experts.cuh"
#include "gemm.cuh"

constexpr int RUN = 2048;

KERNEL(WARPS * WARP, 1) experts_gemm(Step step, Linear op, Routing routing) {
    __shared__ unsigned short members[RUN];
    __shared__ int count;
    const int expert = blockIdx.y, first = blockIdx.z * RUN, choices = routing.choices.width;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();

    bool is_member[RUN / (WARPS * WARP)];
    const auto index_of = [](int turn) -> int { return turn * WARPS * WARP + threadIdx.x; };
    UNROLLED for (int turn = 0; turn < RUN / (WARPS * WARP); turn++) {
        const int wanted = first + index_of(turn), number = min(wanted, step.rows * choices - 1), row = number / choices;
        is_member[turn] = (number == wanted) & !is_idle(step, row) & (expert_of(routing, row, number % choices) == expert);
    }
    UNROLLED for (int turn = 0; turn < RUN / (WARPS * WARP); turn++)
        if (is_member[turn]) members[atomicAdd(&count, 1)] = index_of(turn);
    __syncthreads();

    turn_to_expert(op, expert);
    for (int start = 0; start < count; start += TILE_ROWS) {
        multiply_tile(op, count - start, blockIdx.x * TILE_PAIRS, [&](int down) {
            const int number = first + members[start + down], choice = number % choices;
            return Place{number / choices, choice * routing.x_step, choice * op.out.width};
        });
        __syncthreads();
    }
}
