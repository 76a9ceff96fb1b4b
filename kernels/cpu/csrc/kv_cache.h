// One layer's pages. Both halves are panels for multiply_tile:
//   keys    [heads][pages][head_size][PAGE_TOKENS]         a lane is a token
//   values  [heads][pages][strips][PAGE_TOKENS][PANEL]     a lane is a column of the head
// In I16 neighbouring depths lie in pairs, as tile.h says, and a page of keys starts with the scales of both.
// BF16, which is for AMX, has pairs too, and its keys are padded with zeros to whole strips.
#pragma once

#include "tile.h"

enum { STRETCH_PAGES = 8, STRETCH_TOKENS = STRETCH_PAGES * PAGE_TOKENS };  // what Attend takes at once

typedef struct {
    float scales[PAGE_TOKENS], value_scales[PAGE_TOKENS];
    int16_t codes[][PAGE_TOKENS][2];
} word_keys;

typedef struct {
    char *keys, *values;
    int_table tables;                         // each lane's pages
    int32_t pages, heads, head_size, format;  // F32, F16, BF16, I16, or Q8 as byte_kv.h has it
    int32_t length;                           // of cross KV, which every row sees whole; else 0
} kv_cache;

// One head's columns lie too far apart from row to row for the processor to foresee.
static inline void prefetch_head(const kv_cache *cache, rows_view view, int row, int head) {
    const int width = view.width / cache->heads;
    for (int i = 0; i < width; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(row_of(view, row) + head * width + i);
}

static inline int value_strips(const kv_cache *cache) { return ceil_div(cache->head_size, PANEL); }

static inline char *key_panel(const kv_cache *cache, int head, int page) {
    size_t panel = (size_t)head * cache->pages + page;
    if (cache->format == I16) return cache->keys + panel * (sizeof(word_keys) + ceil_div(cache->head_size, 2) * PAGE_TOKENS * 4);
#if defined(GR_AMX)
    if (cache->format == BF16) return cache->keys + panel * value_strips(cache) * PANEL * PAGE_TOKENS * 2;
#endif
    return cache->keys + panel * cache->head_size * PAGE_TOKENS * format_bytes(cache->format);
}

static inline char *value_panel(const kv_cache *cache, int head, int page, int strip) {
    size_t panel = ((size_t)head * cache->pages + page) * value_strips(cache) + strip;
    return cache->values + panel * PAGE_TOKENS * PANEL * format_bytes(cache->format);
}

// Where the `index`th page of the row's sequence is.
static inline int page_of(const kv_cache *cache, const step *step, int row, int index) {
    return line_of(cache->tables, segment_of(step, row)->lane)[index];
}
