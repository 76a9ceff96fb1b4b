// Linear in float32 arithmetic, for ROWS rows at a time. With one row it is bound by memory alone.
//
// Block (32, splits, pairs), grid (pair groups, row groups). A warp reads 2 KiB of each line of one
// pair before it uses any, and `splits` warps share the depth, so a small matrix is wholly in flight.
#include "linear.cuh"

constexpr int MAX_WARPS = 8;
constexpr int OCTETS = 8 / sizeof(Weight);  // of each line, for each lane
constexpr int SPAN = OCTETS * WARP * 8;

KERNEL(MAX_WARPS * WARP, ROWS == 1 && ALIGNED ? 3 : 1) gemv(Step step, Linear op) {
    __shared__ Pair warp_sums[MAX_WARPS][ROWS];
    __shared__ float warp_squares[MAX_WARPS][ROWS];
    const int lane = threadIdx.x, split = threadIdx.y, splits = blockDim.y, warp = threadIdx.z * splits + split;
    const int pair = blockIdx.x * blockDim.z + threadIdx.z, first_row = blockIdx.y * ROWS;
    if (first_row >= step.rows) return;

    Pair sums[ROWS] = {};
    float squares[ROWS] = {};
    for (int start = split * SPAN; start < op.x.width; start += splits * SPAN) {
        const auto depth_of = [&](int octet) { return start + (octet * WARP + lane) * 8; };
        Octet<Weight> first[OCTETS], second[OCTETS];
        UNROLLED for (int o = 0; o < OCTETS; o++) {
            first[o] = load_octet<ROWS == 1 ? ONCE : AGAIN>(weights_at(op, 2 * pair, depth_of(o)));
            second[o] = load_octet<ROWS == 1 ? ONCE : AGAIN>(weights_at(op, 2 * pair + 1, depth_of(o)));
        }
        __syncwarp();  // or the assembler puts off half the loads, and pays the memory's latency twice
        UNROLLED for (int r = 0; r < ROWS; r++) {
            UNROLLED for (int o = 0; o < OCTETS; o++) {
                float x[8];
                load_inputs(op, min(first_row + r, step.rows - 1), depth_of(o), x, squares[r]);
                UNROLLED for (int i = 0; i < 8; i++) {
                    sums[r].first += x[i] * first[o][i];
                    sums[r].second += x[i] * second[o][i];
                }
            }
        }
    }

    const bool stores = split == 0 && lane < ROWS && first_row + lane < step.rows && pair < op.pairs;
    const Addends addends = stores ? load_addends(op, first_row + lane, pair) : Addends{};
    UNROLLED for (int r = 0; r < ROWS; r++) {
        const Pair sum = {lane_sum(sums[r].first), lane_sum(sums[r].second)};
        const float square = NORMED ? lane_sum(squares[r]) : 0;
        if (lane == 0) warp_sums[warp][r] = sum, warp_squares[warp][r] = square;
    }
    __syncthreads();
    if (!stores) return;

    Pair sum = {};
    float square = 0;
    for (int w = warp; w < warp + splits; w++) {
        sum.first += warp_sums[w][lane].first;
        sum.second += warp_sums[w][lane].second;
        square += warp_squares[w][lane];
    }
    store_outputs(op, first_row + lane, pair, sum, square, addends);
}
