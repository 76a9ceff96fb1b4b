// What every kernel shares. abi.py mirrors the structures that are passed as arguments.
//
// A grid is sized for a bucket of rows, so every kernel stops at `step.rows` by itself.
#include "ptx.cuh"

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define PRAGMA(words) _Pragma(#words)
#define UNROLLED PRAGMA(unroll)
#define UNROLLED_BY(count) PRAGMA(unroll count)

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int PADDING = -1, FED_BACK = -1, NO_BLOCK = -1, NO_TOKEN = -1;

// In the head, the rows are the wanted ones.
struct Step {
    const char *records;
    int record_bytes;
    int rows;
    int segments;
    int is_in_head;
};

// Float32 rows. A stride of 0 repeats one row, and `data` is null for an operand that is absent.
struct View {
    float *data;
    int stride;
    int width;
};

// One row of integers for each lane, or for each wanted row.
struct Table {
    int *data;
    int width;
};

// The records of a step, as step.py fills them. A segment that only fills a bucket has no rows.
struct Row {
    int position, token, segment, first_key, last_key, state;
};

struct Segment {
    int first_row, count, lane, state, is_supplied, adapter;
};

struct Want {
    int row;
    float temperature;
    unsigned long long key;
    int top_k;
    float top_p, min_p, repetition, presence, frequency;
    int answer_start, has_bias, has_mask, rivals_from, alternatives, scored, scores_adjusted;
};

struct Record {
    Row row;
    Segment segment;
    Want want;
};

DEVICE const Record &record_at(Step step, int number) {
    return *reinterpret_cast<const Record *>(step.records + (long long)number * step.record_bytes);
}

DEVICE const Row &row_at(Step step, int row) { return record_at(step, row).row; }
DEVICE const Want &want_at(Step step, int number) { return record_at(step, number).want; }
DEVICE const Segment &segment_at(Step step, int number) { return record_at(step, number).segment; }
DEVICE const Segment &segment_of(Step step, int row) { return segment_at(step, row_at(step, row).segment); }
DEVICE int rows_in(Step step, int segment) { return segment < step.segments ? segment_at(step, segment).count : 0; }

DEVICE bool is_idle(Step step, int row) {
    return row >= step.rows || (step.is_in_head ? want_at(step, row).row : row_at(step, row).position) == PADDING;
}

DEVICE int *line_of(Table table, int line) { return table.data + (long long)line * table.width; }
DEVICE float *row_of(View view, int row) { return view.data + (long long)row * view.stride; }

DEVICE constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// Over the lanes whose numbers differ only in the bits from FIRST up to END.
template <int FIRST = 1, int END = WARP> DEVICE float lane_sum(float value) {
    UNROLLED for (int bit = FIRST; bit < END; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
    return value;
}

// The warp's total of values[lane % COUNT]. Lanes trade halves, so all the sums cost about as much as two.
template <int COUNT> DEVICE float lane_sums(float (&values)[COUNT]) {
    UNROLLED for (int half = COUNT / 2; half; half /= 2) {
        const bool is_upper = threadIdx.x & half;
        UNROLLED for (int i = 0; i < COUNT / 2; i++) {
            if (i >= half) continue;
            const float lower = values[i], upper = values[i + half];
            values[i] = (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, half);
        }
    }
    return lane_sum<COUNT>(values[0]);
}

template <int FIRST = 1, int END = WARP> DEVICE float lane_max(float value) {
    UNROLLED for (int bit = FIRST; bit < END; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

// The power of two that puts numbers of up to this size just inside float16's range.
DEVICE float float16_gain(float largest) {
    const int exponent = max((int)(__float_as_uint(largest) >> 23), 27) - 127;
    return __uint_as_float((127 + 14 - exponent) << 23);
}

// True in exactly one of `blocks` blocks, which then sees what all of them wrote. That saves a second
// kernel for the merge. The ticket wraps to 0, ready for the next launch.
DEVICE bool is_last_to_arrive(unsigned *ticket, unsigned blocks) {
    __shared__ unsigned arrived_before;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        arrived_before = atomicInc(ticket, blocks - 1);
        __threadfence();
    }
    __syncthreads();
    return arrived_before == blocks - 1;
}
