// Asking one block about a whole vocabulary, without reading most of it.
//
// The grid is (parts of the vocabulary, wanted rows). Each warp first sums up its own run of tokens.
// The last block to finish then opens only the runs whose top is high enough to matter.
#include "bid.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int THREAD_TOKENS = 8;
constexpr int RUN = WARP * THREAD_TOKENS;
constexpr int PART = WARPS * RUN;
constexpr float LOWEST = -3.402823466e38f;  // as a floor it lets in all but -inf and NaN

DEVICE int token_in(int run, int i) { return run * RUN + i * WARP + threadIdx.x % WARP; }
DEVICE int own_run() { return blockIdx.x * WARPS + threadIdx.x / WARP; }

// The same in every thread, and always summed in the same order.
template <class T, class Combine> DEVICE T over_block(T value, Combine combine) {
    __shared__ unsigned long long words[WARPS];
    T *partial = reinterpret_cast<T *>(words);
    UNROLLED for (int bit = 1; bit < WARP; bit *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, bit));
    __syncthreads();
    if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = value;
    __syncthreads();
    value = partial[0];
    UNROLLED for (int warp = 1; warp < WARPS; warp++) value = combine(value, partial[warp]);
    return value;
}

DEVICE float block_sum(float value) { return over_block(value, [](float a, float b) { return a + b; }); }
DEVICE float block_max(float value) { return over_block(value, [](float a, float b) { return fmaxf(a, b); }); }
DEVICE Bid best_in_block(Bid bid) { return over_block(bid, [](Bid a, Bid b) { return max(a, b); }); }

// The kth largest of the numbers that `each` shows to its argument, or LOWEST if there are fewer.
// It is found a byte at a time, from a tally of the numbers that agree with it so far.
template <class Each> DEVICE float kth_largest(int k, Each each) {
    __shared__ unsigned tally[THREADS];
    unsigned found = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        tally[threadIdx.x] = 0;
        __syncthreads();
        each([&](float number, int) {
            if (const unsigned byte = (rank_of(number) ^ found) >> shift; byte < THREADS) atomicAdd(tally + byte, 1u);
        });
        __syncthreads();
        unsigned above = 0;
        for (int byte = threadIdx.x + 1; byte < THREADS; byte++) above += tally[byte];
        const bool is_here = above < k && k <= above + tally[threadIdx.x];
        const Bid place = best_in_block(is_here ? (Bid)(k - above) << 32 | threadIdx.x : 0);
        if (!place) return LOWEST;
        k = place >> 32, found |= (unsigned)place << shift;
    }
    return score_at(found);
}

// One row. Volatile, because other blocks wrote most of it.
struct Logits {
    volatile float *values, *tops, *masses;  // a run's mass is relative to its top
    int size;
    float sharpness;  // one over the temperature

    // `summaries` has two numbers for each run of each row.
    __device__ Logits(View rows, float *summaries, float sharpness)
        : values(row_of(rows, blockIdx.y)), tops(summaries + 2 * blockIdx.y * gridDim.x * WARPS), masses(tops + gridDim.x * WARPS),
          size(rows.width), sharpness(sharpness) {}

    METHOD int runs() const { return ceil_div(size, RUN); }
    METHOD float weight(float logit, float top) const { return logit == top ? 1 : expf((logit - top) * sharpness); }

    // The warp's share of a run, with -inf for NaN and past the end.
    METHOD void load(int run, float (&own)[THREAD_TOKENS]) const {
        UNROLLED for (int i = 0; i < THREAD_TOKENS; i++) own[i] = values[min(token_in(run, i), size - 1)];
        UNROLLED for (int i = 0; i < THREAD_TOKENS; i++)
            if (token_in(run, i) >= size || !(own[i] >= LOWEST)) own[i] = minus_infinity();
    }

    METHOD void summarise(int run, const float (&own)[THREAD_TOKENS]) const {
        float top = minus_infinity(), mass = 0;
        UNROLLED for (int i = 0; i < THREAD_TOKENS; i++) top = fmaxf(top, own[i]);
        top = lane_max(top);
        UNROLLED for (int i = 0; i < THREAD_TOKENS; i++) mass += own[i] >= LOWEST ? weight(own[i], top) : 0;
        mass = lane_sum(mass);
        if (threadIdx.x % WARP == 0) tops[run] = top, masses[run] = mass;
    }

    template <class Visit> METHOD void each_top(Visit visit) const {
        for (int run = threadIdx.x; run < runs(); run += THREADS)
            if (const float top = tops[run]; top >= LOWEST) visit(top, run);
    }

    // Neighbouring runs go to different warps, since the likely tokens tend to lie together.
    template <class Visit> METHOD void each_from(float floor, Visit visit) const {
        for (int first = threadIdx.x / WARP; first < runs(); first += THREADS) {
            const int asked = first + threadIdx.x % WARP * WARPS;
            for (unsigned open = __ballot_sync(ALL_LANES, asked < runs() && tops[asked] >= floor); open; open &= open - 1) {
                const int run = first + (__ffs(open) - 1) * WARPS;
                float own[THREAD_TOKENS];
                load(run, own);
                UNROLLED for (int i = 0; i < THREAD_TOKENS; i++)
                    if (own[i] >= floor) visit(own[i], token_in(run, i));
            }
        }
    }

    METHOD float top() const {
        float best = minus_infinity();
        each_top([&](float top, int) { best = fmaxf(best, top); });
        return block_max(best);
    }

    METHOD float mass_from(float floor, float top) const {
        float mass = 0;
        if (floor == LOWEST)
            each_top([&](float own, int run) { mass += masses[run] * weight(own, top); });
        else
            each_from(floor, [&](float logit, int) { mass += weight(logit, top); });
        return block_sum(mass);
    }

    // At least k tokens reach this, as k runs have a top that does.
    METHOD float floor_for(int k) const {
        return kth_largest(k, [&](auto visit) { each_top(visit); });
    }
};
