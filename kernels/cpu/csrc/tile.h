// The one matrix product behind linear layers, attention scores and attention outputs.
#pragma once

#include "kernel.h"
#include "simd.h"

// A panel is PANEL columns of a matrix, stored [depth][PANEL]; in bfloat16 and I16, [depth / 2][PANEL][2].
// The left operand is stored in blocks of PANEL along the depth: [depth / PANEL][TILE_ROWS][PANEL].
enum { PANEL = 32, PANEL_VECTORS = PANEL / LANES, CACHE_LINE = 64 };
_Static_assert((int)PANEL == (int)PAGE_TOKENS, "a page of keys is a panel");

typedef struct {
    _Alignas(64) float at[TILE_ROWS][PANEL];
} tile;

INLINE void clear_rows(int rows, tile *out) {
    UNROLLED for (int r = 0; r < rows; r++)
        for (int i = 0; i < PANEL; i += LANES) {
            vec zeros = {0};
            KEEP_IN_REGISTER(zeros);  // or this becomes a call to memset, which is slow to start
            store(&out->at[r][i], zeros);
        }
}

enum { FEW_ROWS = 12 };
static inline bool waits_for_memory(const step *step) { return step->rows <= FEW_ROWS; }

// More rows have too few registers for a panel's width, and take half of it at a time.
static inline bool takes_one_pass(int rows) { return rows * PANEL_VECTORS <= ACCUMULATORS; }

// How far ahead of a product its panel is fetched. The processor's own prefetcher does best if left the long view: Zen 4
// reads one stream a fifth slower at FAR than at NEAR, and Zen 3 several streams too.
enum { NEAR_BYTES = 256, FAR_BYTES = 1024 };
static inline int bytes_ahead(const step *step) {
    return takes_one_pass(step->rows) && (!step->in_streams || LANES == 8) ? NEAR_BYTES : FAR_BYTES;
}

// Runs `call` with `rows` as the constant HEIGHT, so that the compiler can keep the sums in registers.
#define WITH_CONSTANT_HEIGHT(rows, call)                                                          \
    switch (rows) {                                                                               \
        AT_HEIGHT(1, call) AT_HEIGHT(2, call) AT_HEIGHT(3, call) AT_HEIGHT(4, call)               \
        AT_HEIGHT(5, call) AT_HEIGHT(6, call) AT_HEIGHT(7, call) AT_HEIGHT(8, call)               \
        AT_HEIGHT(9, call) AT_HEIGHT(10, call) AT_HEIGHT(11, call) AT_HEIGHT(12, call)            \
    }
#define AT_HEIGHT(n, call)             \
    case n: {                          \
        const int HEIGHT = n;          \
        if (HEIGHT <= TILE_ROWS) call; \
    } break;

// out = left @ the panels, stacked; each is PANEL deep but the last. For F32, F16 and I16.
void multiply_stack(number_format format, int rows, const tile *left, const char *const *panels, int depth, int ahead,
                    tile *out);

// out (+)= left @ panel, for the first `rows` rows. Each lane sums one output in order of depth,
// so a row's result is the same whatever `rows` is. In bfloat16 and I16, `depth` is even.
// In I16, `out` holds the bits of integers.
void multiply_tile(number_format format, int rows, const void *left, const void *panel, int depth, bool accumulate,
                   int ahead, tile *out);
