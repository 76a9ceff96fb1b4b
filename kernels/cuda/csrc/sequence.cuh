// For kernels that keep state: a sequence's rows are adjacent, and the first of them owns the rest.
#include "common.cuh"

DEVICE bool belongs_to(Step step, int row, int owner) { return !is_idle(step, row) && record_of(step, row).owner == owner; }

DEVICE int rows_owned_by(Step step, int owner) {
    if (!belongs_to(step, owner + 1, owner)) return 1;  // as in every decode step
    int inside = owner + 1, outside = step.rows;
    while (outside - inside > 1) {
        const int middle = (inside + outside) / 2;
        if (belongs_to(step, middle, owner))
            inside = middle;
        else
            outside = middle;
    }
    return outside - owner;
}
