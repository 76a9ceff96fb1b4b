// A product on tensor cores: a block computes ROW_TILES x 16 rows by LINE_TILES x 8 lines of weights.
//
// The operands are tf32, which holds either 16-bit format exactly and has float32's range. The warps
// share out the depth, so no operand is read twice and none passes through shared memory. A sum does
// not care which depth meets which slot of an mma, so a lane feeds one octet to four of them.
#include "linear.cuh"

constexpr int WARPS = 8;
constexpr int STRIPS = ceil_div(4, ROW_TILES * LINE_TILES * Strip::OCTETS);  // of each line, in flight for each lane
constexpr int TILE_ROWS = ROW_TILES * 16;
constexpr int TILE_PAIRS = LINE_TILES * 4;

// Where one of the tile's rows comes from and goes to.
struct Place {
    int row, x_column = 0, out_column = 0;
};

DEVICE float as_tf32(const Strip &strip, int octet, int index) {
    const float weight = strip.step(octet, index) * strip.scale(octet);
    return Strip::FITS_TF32 ? weight : round_to_tf32(weight);
}

// The tile's rows from `count` on do not exist.
template <class Find> DEVICE void multiply_tile(const Linear &op, int count, int first_pair, Find place_of) {
    __shared__ Pair warp_sums[WARPS][16][TILE_PAIRS + 4];  // the padding spreads a warp's rows over the banks
    __shared__ float warp_squares[WARPS][16];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;

    const auto x_row = [&](int down) {
        const Place place = place_of(min(down, count - 1));
        return row_of(op.x, place.row) + place.x_column;
    };
    Input inputs[2 * ROW_TILES] = {};
    UNROLLED for (int r = 0; r < 2 * ROW_TILES; r++) inputs[r].row = x_row(8 * r + g);
    if constexpr (NORM == MOMENTS_FIRST) {
        __shared__ Moments moments[TILE_ROWS];
        for (int down = warp; down < TILE_ROWS; down += WARPS) {
            const Moments found = moments_of(x_row(down), op.norm);
            if (threadIdx.x % WARP == 0) moments[down] = found;
        }
        __syncthreads();
        UNROLLED for (int r = 0; r < 2 * ROW_TILES; r++) inputs[r].moments = moments[8 * r + g];
    }

    float sums[ROW_TILES][LINE_TILES][4] = {};
    for (int start = warp * STRIPS * 4; start < op.weights.strips; start += WARPS * STRIPS * 4) {
        Strip weights[STRIPS][LINE_TILES];
        UNROLLED for (int s = 0; s < STRIPS; s++)
            UNROLLED for (int l = 0; l < LINE_TILES; l++)
                weights[s][l] = load_strip(op.weights, 2 * first_pair + 8 * l + g, start + 4 * s + t);

        UNROLLED for (int o = 0; o < Strip::OCTETS; o++) {
            float x[STRIPS][2 * ROW_TILES][8];
            UNROLLED for (int s = 0; s < STRIPS; s++)
                UNROLLED for (int r = 0; r < 2 * ROW_TILES; r++) {
                    inputs[r].load(op, depth_of(start + 4 * s + t, o), x[s][r]);
                    UNROLLED for (int i = 0; i < 8; i++) x[s][r][i] = round_to_tf32(x[s][r][i]);
                }

            UNROLLED for (int s = 0; s < STRIPS; s++)
                UNROLLED for (int i = 0; i < 8; i += 2)
                    UNROLLED for (int l = 0; l < LINE_TILES; l++) {
                        const float even = as_tf32(weights[s][l], o, i), odd = as_tf32(weights[s][l], o, i + 1);
                        UNROLLED for (int r = 0; r < ROW_TILES; r++) {
                            const float *upper = x[s][2 * r], *lower = x[s][2 * r + 1];
                            mma_tf32(sums[r][l], upper[i], lower[i], upper[i + 1], lower[i + 1], even, odd);
                        }
                    }
        }
    }

    UNROLLED for (int r = 0; r < ROW_TILES; r++) {
        if (r) __syncthreads();
        UNROLLED for (int half = 0; half < 2; half++) {
            UNROLLED for (int l = 0; l < LINE_TILES; l++)
                warp_sums[warp][8 * half + g][4 * l + t] = {sums[r][l][2 * half], sums[r][l][2 * half + 1]};
            const float square = NORM == RMS ? lane_sum<1, 4>(inputs[2 * r + half].squares) : 0;
            if (t == 0) warp_squares[warp][8 * half + g] = square;
        }
        __syncthreads();

        for (int item = threadIdx.x; item < 16 * TILE_PAIRS; item += WARPS * WARP) {
            const int down = item / TILE_PAIRS, across = item % TILE_PAIRS;
            const int pair = first_pair + across;
            if (16 * r + down >= count || pair >= op.pairs) continue;
            const Place place = place_of(16 * r + down);
            const Addends addends = load_addends(op, place.row, pair);
            Pair sum = {};
            float square = 0;
            UNROLLED for (int w = 0; w < WARPS; w++) {
                sum.first += warp_sums[w][down][across].first;
                sum.second += warp_sums[w][down][across].second;
                square += warp_squares[w][down];
            }
            store_outputs(op, row_of(op.out, place.row) + place.out_column, pair, sum, square, addends);
        }
    }
}
