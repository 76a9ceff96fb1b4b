// The output's norm and gate, after delta_chunks. Grid (groups of 16 rows, heads).
#include "delta.cuh"

KERNEL(THREADS) delta_finish(Step step, DeltaRule op) {
    const int first = blockIdx.x * TEAMS;
    finish(op, blockIdx.y, first, min(first + TEAMS, step.rows));
}
