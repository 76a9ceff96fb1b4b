// Linear, staged. Grid (row groups, line groups, splits): blocks that read the same weights run together.
//
// Where tiles are too few to fill the chip, several blocks split the depth of each. The last to finish
// adds up their parts, always in the same order.
#include "staged.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) staged_gemm(Step step, Linear op, Narrowed x, Pair *parts, unsigned *tickets) {
    LAUNCH_MEMORY(memory);
    const int first_row = blockIdx.x * TILE_ROWS, count = min(TILE_ROWS, step.rows - first_row);
    const int split = blockIdx.z, splits = gridDim.z, slabs = slabs_of(x);
    if (count <= 0) return;
    const auto input_of = [&](int down) { return first_row + min(down, count - 1); };
    const TileSums &sums = multiply_tile(memory, op.weights, blockIdx.y * TILE_LINES, x, input_of, slabs * split / splits, slabs * (split + 1) / splits);

    const int tile = blockIdx.y * gridDim.x + blockIdx.x, across = threadIdx.x % TILE_PAIRS, pair = blockIdx.y * TILE_PAIRS + across;
    const auto part_at = [&](int number, int down) { return parts + ((tile * splits + number) * TILE_ROWS + down) * TILE_PAIRS + across; };
    constexpr int AT_ONCE = THREADS / TILE_PAIRS;
    if (splits > 1) {
        for (int down = threadIdx.x / TILE_PAIRS; down < count; down += AT_ONCE) *part_at(split, down) = sums[down][across];
        if (!is_last_to_arrive(tickets + tile, splits)) return;
    }
    if (pair >= op.pairs) return;
    for (int down = threadIdx.x / TILE_PAIRS; down < count; down += AT_ONCE) {
        Pair sum = splits > 1 ? Pair{} : sums[down][across];
        UNROLLED_BY(8) for (int number = 0; splits > 1 && number < splits; number++) {
            const volatile Pair &part = *part_at(number, down);  // another block wrote it
            sum = {sum.first + part.first, sum.second + part.second};
        }
        store_scaled(op, first_row + down, 0, pair, sum, x.scales[first_row + down]);
    }
}
