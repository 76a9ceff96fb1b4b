// A product in float32 arithmetic, for ROWS rows at a time. With one row it is bound by memory alone.
//
// Block (32, splits, sets of PAIRS pairs). A lane loads STRIPS strips of each of its warp's lines before
// it uses any, and `splits` warps share the depth, so a small matrix is wholly in flight. Quantised
// lines are short, so there a warp takes more of them.
#include "linear.cuh"

constexpr int MAX_WARPS = 8;
constexpr int LINES = 2 * PAIRS;
constexpr int RESIDENT_BLOCKS = ROWS > 1 || !ALIGNED ? 1 : PAIRS == 1 && NORM != MOMENTS_FIRST ? 3 : 2;

DEVICE void multiply_rows(const Linear &op, int first_row, int end_row) {
    __shared__ float warp_sums[MAX_WARPS][ROWS * LINES];
    __shared__ float warp_squares[MAX_WARPS][ROWS];
    const int lane = threadIdx.x, split = threadIdx.y, splits = blockDim.y, warp = threadIdx.z * splits + split;
    const int first_pair = (blockIdx.x * blockDim.z + threadIdx.z) * PAIRS;

    Input inputs[ROWS] = {};
    UNROLLED for (int r = 0; r < ROWS; r++) {
        inputs[r].row = row_of(op.x, min(first_row + r, end_row - 1));
        if (NORM == MOMENTS_FIRST) inputs[r].moments = moments_of(inputs[r].row, op.norm);
    }

    float sums[ROWS * LINES] = {};
    for (int start = split * STRIPS * WARP; start < op.weights.strips; start += splits * STRIPS * WARP) {
        Strip weights[STRIPS][LINES];
        UNROLLED for (int s = 0; s < STRIPS; s++)
            UNROLLED for (int l = 0; l < LINES; l++)
                weights[s][l] = load_strip<ROWS == 1 ? ONCE : AGAIN>(op.weights, 2 * first_pair + l, start + s * WARP + lane);
        __syncwarp();  // or the assembler puts off half the loads, and pays the memory's latency twice
        UNROLLED for (int s = 0; s < STRIPS; s++)
            UNROLLED for (int o = 0; o < Strip::OCTETS; o++)
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    float x[8];
                    inputs[r].load(op, depth_of(start + s * WARP + lane, o), x);
                    UNROLLED for (int l = 0; l < LINES; l++) {
                        float &sum = sums[r * LINES + l], dot = Strip::IS_SCALED ? 0 : sum;
                        UNROLLED for (int i = 0; i < 8; i++) dot += x[i] * weights[s][l].step(o, i);
                        sum = Strip::IS_SCALED ? sum + dot * weights[s][l].scale(o) : dot;
                    }
                }
    }

    const int down = lane / PAIRS, row = first_row + down, pair = first_pair + lane % PAIRS;
    const bool stores = split == 0 && down < ROWS && row < end_row && pair < op.pairs;
    const Addends addends = stores ? load_addends(op, row, pair) : Addends{};
    float squares[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) squares[r] = inputs[r].squares;
    const float own_sum = lane_sums(sums), own_squares = NORM == RMS ? lane_sums(squares) : 0;
    if (lane < ROWS * LINES) warp_sums[warp][lane] = own_sum;
    if (lane < ROWS) warp_squares[warp][lane] = own_squares;
    __syncthreads();
    if (!stores) return;

    Pair sum = {};
    float square = 0;
    for (int w = warp; w < warp + splits; w++) {
        sum.first += warp_sums[w][2 * lane];
        sum.second += warp_sums[w][2 * lane + 1];
        square += warp_squares[w][down];
    }
    store_outputs(op, row_of(op.out, row), pair, sum, square, addends);
}
