// The one matrix product behind linear layers, attention scores and attention outputs.
#pragma once

#include "kernel.h"
#include "simd.h"

// A panel is PANEL columns of a matrix, stored [depth][PANEL]; in bfloat16, [depth / 2][PANEL][2].
// The left operand is stored in blocks of PANEL along the depth: [depth / PANEL][TILE_ROWS][PANEL].
enum { PANEL = 32, PANEL_VECTORS = PANEL / LANES };
_Static_assert((int)PANEL == (int)PAGE_TOKENS, "a page of keys is a panel");

typedef struct {
    _Alignas(64) float at[TILE_ROWS][PANEL];
} tile;

// out (+)= left @ panel, for the first `rows` rows. Each lane sums one output in order of depth,
// so a row's result is the same whatever `rows` is. In bfloat16, `depth` is even.
void multiply_tile(number_format format, int rows, const void *left, const void *panel, int depth, bool accumulate,
                   tile *out);
