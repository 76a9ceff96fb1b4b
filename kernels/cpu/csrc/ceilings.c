// Loops that do nothing but read, or nothing but multiply: what no kernel can beat.
#include "amx.h"
#include "dots.h"

typedef struct {
    const char *data;
    int64_t amount;  // for each thread: bytes to read, or rounds of products
    int32_t streams, instruction;
    float *results;  // one for each thread, so that a scan cannot be left out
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

// A function of many products that wait for nothing. Each index is a constant, so that the sums stay in registers.
#define ROUNDS_OF(name, attributes, product)                        \
    attributes static void name(const void *numbers, int64_t rounds) { \
        const ivec x = (ivec)load(numbers);                         \
        ivec sums[ACCUMULATORS];                                    \
        FOR_EACH_SUM(i) sums[i] = x + i;                            \
        for (; rounds; rounds--) {                                  \
            FOR_EACH_SUM(i) {                                       \
                const ivec sum = sums[i];                           \
                sums[i] = (ivec)(product);                          \
                KEEP_IN_REGISTER(sums[i]);                          \
            }                                                       \
        }                                                           \
        volatile ivec kept;                                         \
        FOR_EACH_SUM(i) kept = sums[i];                             \
        (void)kept;                                                 \
    }

ROUNDS_OF(floats, , fmadd((vec)sum, (vec)x, (vec)x))
ROUNDS_OF(words, , dot_words(sum, sum, x))
ROUNDS_OF(bytes, , dot_bytes(sum, sum, x))
#if defined(GR_BF16)
ROUNDS_OF(bfloats, , dot_bf16((vec)x, (vec)x, (vec)sum))
#endif

#if defined(GR_AMX)
// A processor may slow these down by the power that they draw, so they get numbers of every kind rather than zeros.
#define AMX_ROUNDS_OF(name, product)                                                          \
    static void name(const void *numbers, int64_t rounds) {                                   \
        uint32_t lines[AMX_LINES * LANES];                                                    \
        for (int i = 0; i < AMX_LINES * LANES; i++) lines[i] = (i * 0x9e3779b1u & 0x81ff81ff) | 0x3c003c00; \
        amx_open(AMX_LINES);                                                                  \
        SETTLE(lines);                                                                        \
        _tile_loadd(4, lines, CACHE_LINE);                                                    \
        _tile_loadd(6, lines, CACHE_LINE);                                                    \
        for (; rounds; rounds--) {                                                            \
            product(0, 4, 6);                                                                 \
            product(1, 4, 6);                                                                 \
            product(2, 4, 6);                                                                 \
            product(3, 4, 6);                                                                 \
        }                                                                                     \
        amx_close();                                                                          \
    }

AMX_ROUNDS_OF(amx_bfloats, _tile_dpbf16ps)
AMX_ROUNDS_OF(amx_bytes, _tile_dpbsud)
#endif

// Instructions that no kernel uses.
#if defined(GR_AVX2) && defined(__AVX2__) && __GNUC__ >= 12
#define HAS_UNUSED_INSTRUCTIONS
ROUNDS_OF(vnni_words, __attribute__((target("avxvnni"))), _mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x))
ROUNDS_OF(vnni_bytes, __attribute__((target("avxvnni"))), _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x))
static bool has_vnni(void) { return __builtin_cpu_supports("avxvnni"); }
#endif

enum { IN_ROUND = 2 * ACCUMULATORS * LANES, IN_AMX_ROUND = 2 * 4 * 16 * 16 * 16 };  // for numbers of 32 bits

static const struct {
    int bits, operations;
    void (*run)(const void *numbers, int64_t rounds);
    bool (*is_extra_here)(void);  // null for what the build itself needs
} INSTRUCTIONS[] = {
    {32, IN_ROUND, floats},
    {16, 2 * IN_ROUND, words},
    {8, 4 * IN_ROUND, bytes},
#if defined(GR_BF16)
    {16, 2 * IN_ROUND, bfloats},
#endif
#if defined(HAS_UNUSED_INSTRUCTIONS)
    {16, 2 * IN_ROUND, vnni_words, has_vnni},
    {8, 4 * IN_ROUND, vnni_bytes, has_vnni},
#elif defined(GR_AMX)
    {16, 2 * IN_AMX_ROUND, amx_bfloats},
    {8, 4 * IN_AMX_ROUND, amx_bytes},
#endif
};

static void multiply(const void *args, const step *step, int task) {
    const ceiling_args *op = args;
    INSTRUCTIONS[op->instruction].run(op->data, op->amount);
}

EXPORT const int gr_instruction_count = sizeof INSTRUCTIONS / sizeof *INSTRUCTIONS;

// Multiplications and additions in one round; 0 if the instruction is too narrow for `bits`, or cannot be used.
EXPORT int gr_round_operations(int instruction, int bits, bool with_extras) {
    bool (*is_extra_here)(void) = INSTRUCTIONS[instruction].is_extra_here;
    const bool is_usable = !is_extra_here || (with_extras && is_extra_here());
    return is_usable && INSTRUCTIONS[instruction].bits >= bits ? INSTRUCTIONS[instruction].operations : 0;
}

EXPORT const kernel gr_scan = {one_for_each_thread, scan};
EXPORT const kernel gr_multiply = {one_for_each_thread, multiply};
