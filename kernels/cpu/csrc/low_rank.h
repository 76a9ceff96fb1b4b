// A product's adapters, as low_rank.py lays them out.
#pragma once

#include "tile.h"

enum { STRIP = 16 };
_Static_assert(PANEL == 2 * STRIP, "a panel is a pair of strips");

typedef struct {
    int64_t at;
    int32_t first, depth;
    float scale;
} strip;

typedef struct {
    const char *packed;  // null: the product has none
    rows_view low;       // LowRank's result, whose last column is the row's adapter
    int32_t strips, format;
} low_rank;

// Some rows that have one adapter: where each is read, and how far into the output its results go.
typedef struct {
    const strip *strips;
    int count;
    const float *in[TILE_ROWS];
    int64_t out[TILE_ROWS];
} row_group;

// Those among a few rows of a product that have an adapter.
typedef struct {
    const low_rank *adapters;
    int count;
    row_group groups[FEW_ROWS];
} adapted_rows;

void find_adapted(const low_rank *adapters, int first_row, int rows, adapted_rows *found);

// Adds what their adapters change in a panel to its sums, whose tiles lie one after another.
void add_low_rank(const adapted_rows *rows, int panel, tile *sums);

// Fetches the strips that a panel will need, over some turns. All at once, they would stall the processor.
static inline void prefetch_low_rank(const adapted_rows *rows, int panel, int turn, int turns) {
    for (; turn < 2 * rows->count; turn += turns) {
        const strip *own = rows->groups[turn / 2].strips + 2 * panel + turn % 2;
        const char *line = rows->adapters->packed + own->at, *end = line + own->depth * STRIP * format_bytes(rows->adapters->format);
        for (; line < end; line += CACHE_LINE) __builtin_prefetch(line);
    }
}
