// KV in 8 bits. Each token has a scale for every PANEL columns of its key, and of its value.
// A panel is widened to float32 in the first-level cache, and then multiplied as any other.
#pragma once

#include <math.h>

#include "kv_cache.h"

typedef struct {
    float scales[PAGE_TOKENS];
    int8_t codes[PANEL * PAGE_TOKENS];  // of keys [column][token], of values [token][column]
} byte_panel;

// Either half of the pool is [heads][pages][strips] of these.
static inline byte_panel *byte_panels(const kv_cache *cache, char *half, int head, int page) {
    return (byte_panel *)half + ((size_t)head * cache->pages + page) * value_strips(cache);
}

static inline void encode_bytes(const float *x, int count, byte_panel *panel, int token, int first, int stride) {
    float largest = 0;
    for (int i = 0; i < count; i++) largest = fabsf(x[i]) <= largest || isnan(largest) ? largest : fabsf(x[i]);
    const float scale = panel->scales[token] = largest / INT8_MAX;  // it carries any NaN on
    for (int i = 0; i < count; i++) panel->codes[first + i * stride] = isnormal(scale) ? lrintf(x[i] / scale) : 0;
}

static inline void append_bytes(const kv_cache *cache, int head, int page, int token, const float *key, const float *value) {
    byte_panel *keys = byte_panels(cache, cache->keys, head, page), *values = byte_panels(cache, cache->values, head, page);
    for (int i = 0; i < cache->head_size; i += PANEL) {
        const int count = min(PANEL, cache->head_size - i);
        encode_bytes(key + i, count, keys++, token, token, PAGE_TOKENS);
        encode_bytes(value + i, count, values++, token, token * PANEL, 1);
    }
}

// out (+)= left @ the panel's first `depth` lines.
INLINE void multiply_bytes(int rows, const tile *left, const byte_panel *panel, bool is_keys, int depth, bool accumulate, tile *out) {
    _Alignas(CACHE_LINE) float wide[PANEL][PANEL];
    for (int line = 0; line < depth; line++)
        for (int i = 0; i < PANEL; i++) wide[line][i] = panel->codes[line * PANEL + i] * panel->scales[is_keys ? i : line];
    multiply_tile(F32, rows, left, wide, depth, accumulate, 0, out);
}

static inline void score_bytes(const kv_cache *cache, int head, int page, int rows, const tile *q, tile *scores) {
    const byte_panel *keys = byte_panels(cache, cache->keys, head, page);
    for (int strip = 0; strip < value_strips(cache); strip++)
        multiply_bytes(rows, &q[strip], &keys[strip], true, min(PANEL, cache->head_size - strip * PANEL), strip > 0, scores);
}

// Over the first `tokens` of these pages, into a tile for each strip.
static inline void weigh_bytes(const kv_cache *cache, int head, const int *pages, int tokens, int rows, const tile *weights, tile *out) {
    for (int p = 0; p * PAGE_TOKENS < tokens; p++) {
        const byte_panel *values = byte_panels(cache, cache->values, head, pages[p]);
        for (int strip = 0; strip < value_strips(cache); strip++)
            multiply_bytes(rows, &weights[p], &values[strip], false, min(PAGE_TOKENS, tokens - p * PAGE_TOKENS), p > 0, &out[strip]);
    }
}
