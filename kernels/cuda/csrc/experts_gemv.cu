// Experts in float32 arithmetic, one choice of one row at a time. Grid (pair groups, choices, rows).
#include "experts.cuh"
#include "gemv.cuh"

KERNEL(MAX_WARPS * WARP, RESIDENT_BLOCKS) experts_gemv(Step step, Linear op, Routing routing) {
    const int choice = blockIdx.y, row = blockIdx.z;
    if (is_idle(step, row)) return;
    turn_to_expert(op, expert_of(routing, row, choice));
    op.x.data += choice * routing.x_step;
    op.out.data += choice * op.out.width;
    multiply_rows(op, row, row + 1);
}
