// Linear on tensor cores: a block computes ROW_TILES x 16 rows by LINE_TILES x 8 lines of weights.
//
// The operands are tf32, which holds either 16-bit format exactly and has float32's range. The warps
// share out the depth, so no operand is read twice and none passes through shared memory. A sum does
// not care which depth meets which slot of an mma, so a lane feeds one octet to four of them.
//
// Grid (row groups x line groups), rows fastest: blocks that read the same weights run together.
#include "linear.cuh"

constexpr int WARPS = 8;
constexpr int OCTETS = ceil_div(4, ROW_TILES * LINE_TILES);  // of each line, in flight for each lane
constexpr int SPAN = OCTETS * 4 * 8;
constexpr int TILE_PAIRS = LINE_TILES * 4;

DEVICE float as_tf32(float weight) { return sizeof(Weight) == 4 ? round_to_tf32(weight) : weight; }

KERNEL(WARPS * WARP, 1) gemm(Step step, Linear op, int row_groups) {
    __shared__ Pair warp_sums[WARPS][16][TILE_PAIRS + 4];  // the padding spreads a warp's rows over the banks
    __shared__ float warp_squares[WARPS][16];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const int first_row = blockIdx.x % row_groups * ROW_TILES * 16, first_pair = blockIdx.x / row_groups * TILE_PAIRS;
    if (first_row >= step.rows) return;

    float sums[ROW_TILES][LINE_TILES][4] = {}, squares[ROW_TILES][2] = {};
    for (int start = warp * SPAN; start < op.x.width; start += WARPS * SPAN) {
        const auto depth_of = [&](int octet) { return start + (octet * 4 + t) * 8; };
        Octet<Weight> weights[OCTETS][LINE_TILES];
        UNROLLED for (int o = 0; o < OCTETS; o++)
            UNROLLED for (int l = 0; l < LINE_TILES; l++)
                weights[o][l] = load_octet(weights_at(op, 2 * first_pair + 8 * l + g, depth_of(o)));

        float x[OCTETS][ROW_TILES][2][8];
        UNROLLED for (int o = 0; o < OCTETS; o++)
            UNROLLED for (int r = 0; r < 2 * ROW_TILES; r++) {
                float(&octet)[8] = x[o][r / 2][r % 2];
                load_inputs(op, min(first_row + 8 * r + g, step.rows - 1), depth_of(o), octet, squares[r / 2][r % 2]);
                UNROLLED for (int i = 0; i < 8; i++) octet[i] = round_to_tf32(octet[i]);
            }

        UNROLLED for (int o = 0; o < OCTETS; o++)
            UNROLLED for (int i = 0; i < 8; i += 2)
                UNROLLED for (int l = 0; l < LINE_TILES; l++)
                    UNROLLED for (int r = 0; r < ROW_TILES; r++) {
                        const float *upper = x[o][r][0], *lower = x[o][r][1];
                        mma_tf32(sums[r][l], upper[i], lower[i], upper[i + 1], lower[i + 1],
                                 as_tf32(weights[o][l][i]), as_tf32(weights[o][l][i + 1]));
                    }
    }

    UNROLLED for (int r = 0; r < ROW_TILES; r++) {
        if (r) __syncthreads();
        UNROLLED for (int half = 0; half < 2; half++) {
            UNROLLED for (int l = 0; l < LINE_TILES; l++)
                warp_sums[warp][8 * half + g][4 * l + t] = {sums[r][l][2 * half], sums[r][l][2 * half + 1]};
            const float square = NORMED ? lane_sum<1, 4>(squares[r][half]) : 0;
            if (t == 0) warp_squares[warp][8 * half + g] = square;
        }
        __syncthreads();

        for (int item = threadIdx.x; item < 16 * TILE_PAIRS; item += WARPS * WARP) {
            const int down = item / TILE_PAIRS, across = item % TILE_PAIRS;
            const int row = first_row + 16 * r + down, pair = first_pair + across;
            if (row >= step.rows || pair >= op.pairs) continue;
            const Addends addends = load_addends(op, row, pair);
            Pair sum = {};
            float square = 0;
            UNROLLED for (int w = 0; w < WARPS; w++) {
                sum.first += warp_sums[w][down][across].first;
                sum.second += warp_sums[w][down][across].second;
                square += warp_squares[w][down];
            }
            store_outputs(op, row, pair, sum, square, addends);
        }
    }
}
