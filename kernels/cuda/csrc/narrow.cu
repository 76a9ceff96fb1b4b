// The input of a product on tensor cores. Grid (rows, inputs in a row). Constant: Operand.
//
// bfloat16 and tf32 have float32's range. For float16, each row is scaled by a power of two.
#include "narrowed.cuh"
#include "norm.cuh"
#include "numbers.cuh"

constexpr int WARPS = 8;
constexpr int WORD_NUMBERS = 4 / sizeof(Operand);

template <class Number> constexpr bool IS_SCALED = false;
template <> constexpr bool IS_SCALED<Float16> = true;

template <class Number> DEVICE unsigned to_word(float first, float second) {
    if (sizeof(Number) == 4) return __float_as_uint(round_to_tf32(first));
    return IS_SCALED<Number> ? to_halves(first, second) : to_bfloats(first, second);
}

// A lane of the staged product reads four adjacent words of weights, but every fourth word of x.
DEVICE int dealt(int word) { return word / 16 * 16 + word % 4 * 4 + word % 16 / 4; }

KERNEL(WARPS * WARP) narrow(Step step, View x, Norm norm, Narrowed out, int is_dealt) {
    if (blockIdx.x >= step.rows) return;
    const int line = blockIdx.x * gridDim.y + blockIdx.y;
    const float *run = row_of(x, blockIdx.x) + blockIdx.y * x.width;
    const Moments moments = norm.weight ? moments_of(run, norm) : Moments{};
    const auto at = [&](int k) { return k >= x.width ? 0 : norm.weight ? normalized(run[k], k, norm, moments) : run[k]; };

    float gain = 1;
    if constexpr (IS_SCALED<Operand>) {
        __shared__ float warp_largest[WARPS];
        float largest = 0;
        UNROLLED_BY(4) for (int k = threadIdx.x; k < x.width; k += WARPS * WARP) largest = fmaxf(largest, fabsf(at(k)));
        largest = lane_max(largest);
        if (threadIdx.x % WARP == 0) warp_largest[threadIdx.x / WARP] = largest;
        __syncthreads();
        gain = float16_gain(lane_max<1, WARPS>(warp_largest[threadIdx.x % WARPS]));
    }
    if (threadIdx.x == 0) out.scales[line] = 1 / gain;

    unsigned *words = reinterpret_cast<unsigned *>(line_of(out, line));
    UNROLLED_BY(4) for (int word = threadIdx.x; word < out.line_bytes / 4; word += WARPS * WARP)
        words[is_dealt ? dealt(word) : word] = to_word<Operand>(gain * at(word * WORD_NUMBERS), gain * at(word * WORD_NUMBERS + 1));
}
