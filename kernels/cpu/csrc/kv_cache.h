// One layer's pages. Both halves are panels for multiply_tile:
//   keys    [heads][pages][head_size][PAGE_TOKENS]         a lane is a token
//   values  [heads][pages][strips][PAGE_TOKENS][PANEL]     a lane is a column of the head
#pragma once

#include "tile.h"

typedef struct {
    char *keys, *values;
    int_table tables;                         // each lane's pages
    int32_t pages, heads, head_size, format;  // F32 or F16
    int32_t length;                           // of cross KV, which every row sees whole; else 0
} kv_cache;

static inline int value_strips(const kv_cache *cache) { return ceil_div(cache->head_size, PANEL); }

static inline char *key_panel(const kv_cache *cache, int head, int page) {
    size_t panel = (size_t)head * cache->pages + page;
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
