// Loops that do nothing but read, or nothing but multiply: what no kernel can beat.
#include "dots.h"
#include "tile.h"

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

// Instructions that no kernel uses.
#if defined(__AVX2__) && defined(__linux__) && __GNUC__ >= 12
#define HAS_UNUSED_INSTRUCTIONS
#include <sys/syscall.h>
#include <unistd.h>

#if defined(GR_AVX2)
ROUNDS_OF(vnni_words, __attribute__((target("avxvnni"))), _mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x))
ROUNDS_OF(vnni_bytes, __attribute__((target("avxvnni"))), _mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)x))
static bool has_vnni(void) { return __builtin_cpu_supports("avxvnni"); }
#else
// Palette 1, and then six tiles of 16 rows of 64 bytes.
static const _Alignas(64) uint8_t TILE_SHAPES[64] = {1, [16] = 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, [48] = 16, 16, 16, 16, 16, 16};

#define TILE_ROUNDS_OF(name, product)                                                                       \
    __attribute__((target("amx-tile,amx-int8,amx-bf16"))) static void name(const void *numbers, int64_t rounds) { \
        _tile_loadconfig(TILE_SHAPES);                                                                      \
        for (; rounds; rounds--) {                                                                          \
            product(0, 4, 5);                                                                               \
            product(1, 4, 5);                                                                               \
            product(2, 4, 5);                                                                               \
            product(3, 4, 5);                                                                               \
        }                                                                                                   \
        _tile_release();                                                                                    \
    }

TILE_ROUNDS_OF(tile_bfloats, _tile_dpbf16ps)
TILE_ROUNDS_OF(tile_bytes, _tile_dpbssd)

static bool has_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("amx-bf16") &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#endif
#endif

enum { IN_ROUND = 2 * ACCUMULATORS * LANES, IN_TILE_ROUND = 2 * 4 * 16 * 16 * 16 };  // for numbers of 32 bits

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
#if defined(HAS_UNUSED_INSTRUCTIONS) && defined(GR_AVX2)
    {16, 2 * IN_ROUND, vnni_words, has_vnni},
    {8, 4 * IN_ROUND, vnni_bytes, has_vnni},
#elif defined(HAS_UNUSED_INSTRUCTIONS)
    {16, 2 * IN_TILE_ROUND, tile_bfloats, has_tiles},
    {8, 4 * IN_TILE_ROUND, tile_bytes, has_tiles},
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
