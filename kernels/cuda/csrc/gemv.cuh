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
    __shared__ Pair warp_sums[MAX_WARPS][ROWS][PAIRS];
    __shared__ float warp_squares[MAX_WARPS][ROWS];
    const int lane = threadIdx.x, split = threadIdx.y, splits = blockDim.y, warp = threadIdx.z * splits + split;
    const int first_pair = (blockIdx.x * blockDim.z + threadIdx.z) * PAIRS;

    Input inputs[ROWS] = {};
    UNROLLED for (int r = 0; r < ROWS; r++) {
        inputs[r].row = row_of(op.x, min(first_row + r, end_row - 1));
        if (NORM == MOMENTS_FIRST) inputs[r].moments = moments_of(inputs[r].row, op.norm);
    }

    float sums[ROWS][LINES] = {};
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
                        float dot = Strip::IS_SCALED ? 0 : sums[r][l];
                        UNROLLED for (int i = 0; i < 8; i++) dot += x[i] * weights[s][l].step(o, i);
                        sums[r][l] = Strip::IS_SCALED ? sums[r][l] + dot * weights[s][l].scale(o) : dot;
                    }
                }
    }

    const int down = lane / PAIRS, across = lane % PAIRS, row = first_row + down, pair = first_pair + across;
    const bool stores = split == 0 && down < ROWS && row < end_row && pair < op.pairs;
    const Addends addends = stores ? load_addends(op, row, pair) : Addends{};
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int p = 0; p < PAIRS; p++) {
            const Pair sum = {lane_sum(sums[r][2 * p]), lane_sum(sums[r][2 * p + 1])};
            if (lane == 0) warp_sums[warp][r][p] = sum;
        }
        const float square = NORM == RMS ? lane_sum(inputs[r].squares) : 0;
        if (lane == 0) warp_squares[warp][r] = square;
    }
    __syncthreads();
    if (!stores) return;

    Pair sum = {};
    float square = 0;
    for (int w = warp; w < warp + splits; w++) {
        sum.first += warp_sums[w][down][across].first;
        sum.second += warp_sums[w][down][across].second;
        square += warp_squares[w][down];
    }
    store_outputs(op, row_of(op.out, row), pair, sum, square, addends);
}
