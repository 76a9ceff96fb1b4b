// Attention's two products in I16. As in a linear layer, each left row has a Euclidean length of INT16_MAX.
// Keys and values have a scale for each token, which keeps the columns that meet such rows below twice that length.
#pragma once

#include "kv_cache.h"
#include "words.h"

// Leaves the codes in the low halves of `codes`, and returns their scale. A product will sum `depth` such codes.
static inline float as_words(const float *x, int count, int depth, int32_t *codes) {
    vec top = splat(0x1p-100f), spoiled = {0};
    for (int i = 0; i < count; i += LANES) {
        const vec numbers = load_some(x + i, count - i);
        top = larger(larger(-numbers, numbers), top);
        spoiled += numbers * 0;  // NaN or infinity must reach the result
    }
    const float scale = lane_max(top) * sqrtf(max(depth, 4)) / 65000;
    for (int i = 0; i < count; i += LANES) {
        const vec shifted = fmadd(load_some(x + i, count - i), splat(1 / scale), splat(ROUNDER));
        memcpy(codes + i, &shifted, sizeof shifted);
    }
    return scale + lane_sum(spoiled);
}

static inline void append_words(const kv_cache *cache, int head, int page, int token, const float *key, const float *value) {
    const int size = cache->head_size;
    word_keys *keys = (word_keys *)key_panel(cache, head, page);
    int32_t codes[MAX_HEAD_SIZE];
    keys->scales[token] = as_words(key, size, size, codes);
    int16_t narrow[MAX_HEAD_SIZE];
    for (int i = 0; i < size + size % 2; i++) narrow[i] = codes[i];
    for (int i = 0; i < size; i += 2) memcpy(keys->codes[i / 2][token], narrow + i, 4);

    keys->value_scales[token] = as_words(value, size, STRETCH_TOKENS, codes);
    for (int i = 0; i < size; i += PANEL) {  // word by word, since the other token of the pair may be another thread's
        int16_t *pairs = (int16_t *)value_panel(cache, head, page, i / PANEL) + token / 2 * 2 * PANEL + token % 2;
        for (int column = 0; column < min(PANEL, size - i); column++) pairs[2 * column] = codes[i + column];
    }
}

// Each query's weights take up their values' scales, and become its row of `left`, with a scale of its own.
static inline void weights_as_words(tile *weights, const char *const *keys, int page_count, int count, tile *left, float *scales) {
    for (int query = 0; query < count; query++) {
        vec squares[PANEL_VECTORS] = {0};
        for (int p = 0; p < page_count; p++) {
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                float *at = weights[p].at[query] + v * LANES;
                const vec value_scales = load(((const word_keys *)keys[p])->value_scales + v * LANES);
                const vec scaled = blend(load(at) != 0, load(at) * value_scales, splat(0));  // an unseen scale may be anything
                store(at, scaled);
                squares[v] = fmadd(scaled, scaled, squares[v]);
            }
        }
        scales[query] = word_scale(squares);
    }
    for (int query = 0; query < count; query++)
        for (int p = 0; p < page_count; p++)
            store_words((int16_t *)left + (p * TILE_ROWS + query) * PANEL, weights[p].at[query], 1 / scales[query]);
}
