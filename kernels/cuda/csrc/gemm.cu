// Linear for up to 16 rows, on tensor cores. Grid (groups of LINE_TILES x 8 lines of weights).
//
// So few rows are bound by memory and by launches, so x is taken as it is, norm and all, as tf32. The
// warps share out the depth, so no operand is read twice and none passes through shared memory. A sum
// does not care which depth meets which slot of an mma, so a lane feeds one octet to four of them.
#include "linear.cuh"

constexpr int WARPS = 8;
constexpr int STRIPS = ceil_div(4, LINE_TILES * Strip::OCTETS);  // of each line, in flight for each lane
constexpr int TILE_ROWS = 16;
constexpr int TILE_PAIRS = LINE_TILES * 4;

DEVICE float as_tf32(const Strip &strip, int octet, int index) {
    const float weight = strip.step(octet, index) * strip.scale(octet);
    return Strip::FITS_TF32 ? weight : round_to_tf32(weight);
}

KERNEL(WARPS * WARP, 1) gemm(Step step, Linear op) {
    __shared__ Pair warp_sums[WARPS][16][TILE_PAIRS + 4];  // the padding spreads a warp's rows over the banks
    __shared__ float warp_squares[WARPS][16];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const int first_pair = blockIdx.x * TILE_PAIRS;

    const auto x_row = [&](int row) { return row_of(op.x, min(row, step.rows - 1)); };
    Input inputs[2] = {};
    UNROLLED for (int r = 0; r < 2; r++) inputs[r].row = x_row(8 * r + g);
    if constexpr (NORM == MOMENTS_FIRST) {
        __shared__ Moments moments[TILE_ROWS];
        for (int down = warp; down < TILE_ROWS; down += WARPS) {
            const Moments found = moments_of(x_row(down), op.norm);
            if (threadIdx.x % WARP == 0) moments[down] = found;
        }
        __syncthreads();
        UNROLLED for (int r = 0; r < 2; r++) inputs[r].moments = moments[8 * r + g];
    }

    float sums[LINE_TILES][4] = {};
    for (int start = warp * STRIPS * 4; start < op.weights.strips; start += WARPS * STRIPS * 4) {
        Strip weights[STRIPS][LINE_TILES];
        UNROLLED for (int s = 0; s < STRIPS; s++)
            UNROLLED for (int l = 0; l < LINE_TILES; l++)
                weights[s][l] = load_strip(op.weights, 2 * first_pair + 8 * l + g, start + 4 * s + t);

        UNROLLED for (int o = 0; o < Strip::OCTETS; o++) {
            float x[STRIPS][2][8];
            UNROLLED for (int s = 0; s < STRIPS; s++)
                UNROLLED for (int r = 0; r < 2; r++) {
                    inputs[r].load(op, depth_of(start + 4 * s + t, o), x[s][r]);
                    UNROLLED for (int i = 0; i < 8; i++) x[s][r][i] = round_to_tf32(x[s][r][i]);
                }

            UNROLLED for (int s = 0; s < STRIPS; s++)
                UNROLLED for (int i = 0; i < 8; i += 2)
                    UNROLLED for (int l = 0; l < LINE_TILES; l++) {
                        const float even = as_tf32(weights[s][l], o, i), odd = as_tf32(weights[s][l], o, i + 1);
                        mma_tf32(sums[l], x[s][0][i], x[s][1][i], x[s][0][i + 1], x[s][1][i + 1], even, odd);
                    }
        }
    }

    UNROLLED for (int half = 0; half < 2; half++) {
        UNROLLED for (int l = 0; l < LINE_TILES; l++) warp_sums[warp][8 * half + g][4 * l + t] = {sums[l][2 * half], sums[l][2 * half + 1]};
        const float square = NORM == RMS ? lane_sum<1, 4>(inputs[half].squares) : 0;
        if (t == 0) warp_squares[warp][8 * half + g] = square;
    }
    __syncthreads();

    for (int item = threadIdx.x; item < step.rows * TILE_PAIRS; item += WARPS * WARP) {
        const int row = item / TILE_PAIRS, across = item % TILE_PAIRS, pair = first_pair + across;
        if (pair >= op.pairs) continue;
        const Addends addends = load_addends(op, row, pair);
        Pair sum = {};
        float square = 0;
        UNROLLED for (int w = 0; w < WARPS; w++) {
            sum.first += warp_sums[w][row][across].first;
            sum.second += warp_sums[w][row][across].second;
            square += warp_squares[w][row];
        }
        store_outputs(op, row_of(op.out, row), pair, sum, square, addends);
    }
}
