// Loops that do nothing but read, or nothing but multiply: what no kernel can beat.
#include "block_tile.h"
#include "dots.h"

typedef struct {
    const char *data;
    int64_t amount;  // for each thread: bytes to read, or rounds of ACCUMULATORS products
    int32_t streams, format;
    float *results;  // one for each thread, so that the work cannot be left out
} ceiling_args;

static int one_for_each_thread(const void *args, const step *step) { return step->threads; }

static void scan(const void *args, const step *step, int task) {
    const ceiling_args *op = args;
    const char *own = op->data + task * op->amount;
    const int64_t part = op->amount / op->streams;
    ivec seen = {0};
    for (int64_t at = 0; at + 2 * CACHE_LINE <= part; at += 2 * CACHE_LINE)
        for (int s = 0; s < op->streams; s++)
            UNROLLED for (int i = 0; i < 2 * CACHE_LINE; i += sizeof(vec)) seen ^= (ivec)load(own + s * part + at + i);
    for (int lane = 0; lane < LANES; lane++) op->results[task] += seen[lane];
}

#define FOR_EACH_SUM(i) _Pragma("GCC unroll 24") for (int i = 0; i < ACCUMULATORS; i++)

INLINE ivec add_product(number_format format, ivec sum, ivec x) {
#if defined(GR_BF16)
    if (format == BF16_DOT) return (ivec)dot_bf16((vec)x, (vec)x, (vec)sum);
#endif
    if (is_quantized(format)) return dot_codes(stages_words(format), sum, sum, x);
    return (ivec)fmadd((vec)sum, (vec)x, (vec)x);
}

// Every index of `sums` must be a constant, or the compiler keeps them in memory and halves the peak.
INLINE float multiply_in_registers(number_format format, const ceiling_args *op) {
    const vec x = load(op->data);
    ivec sums[ACCUMULATORS], all = {0};
    FOR_EACH_SUM(i) sums[i] = (ivec)(x + (float)i);
    for (int64_t round = op->amount; round; round--) {
        FOR_EACH_SUM(i) {
            sums[i] = add_product(format, sums[i], (ivec)x);
            KEEP_IN_REGISTER(sums[i]);
        }
    }
    FOR_EACH_SUM(i) all ^= sums[i];
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += all[lane];
    return total;
}

static void multiply(const void *args, const step *step, int task) {
    const ceiling_args *op = args;
    switch (op->format) {
        case BF16_DOT: op->results[task] = multiply_in_registers(BF16_DOT, op); break;
        case Q8: op->results[task] = multiply_in_registers(Q8, op); break;
        case Q4: op->results[task] = multiply_in_registers(Q4, op); break;
        default: op->results[task] = multiply_in_registers(F32, op);
    }
}

// Multiplications and additions in one round.
EXPORT int gr_round_operations(number_format format) {
    const int in_lane = is_quantized(format) && !stages_words(format) ? 4 : format >= BF16_DOT ? 2 : 1;
    return 2 * ACCUMULATORS * LANES * in_lane;
}

EXPORT const kernel gr_scan = {one_for_each_thread, scan};
EXPORT const kernel gr_multiply = {one_for_each_thread, multiply};
