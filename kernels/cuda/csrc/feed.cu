// Feed. A thread for each row.
#include "common.cuh"

KERNEL(WARP) feed(Step step, Table history, View out) {
    const int row = blockIdx.x * WARP + threadIdx.x;
    if (is_idle(step, row)) return;
    const Row own = row_at(step, row);
    const Segment segment = segment_of(step, row);
    int *place = line_of(history, segment.lane) + own.position;
    const int token = *place = own.token == FED_BACK ? max(*place, 0) : own.token;
    float *numbers = row_of(out, row);
    numbers[0] = token, numbers[1] = own.position, numbers[2] = segment.is_supplied;
}
