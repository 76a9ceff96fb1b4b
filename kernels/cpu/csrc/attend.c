// Attend with vector instructions, for KV in F32, F16, I16 or Q8.
#include "byte_kv.h"
#include "linear.h"
#include "word_kv.h"

enum { QUERY_ROWS = TILE_ROWS };
typedef tile query_tile;
#include "attend.h"

static void stage_query(const attend_args *op, const float *q, queries *block, int query) {
    const int size = op->cache.head_size;
    if (op->cache.format == I16) {
        stage_row(I16, q, size, &(row_norm){0}, block->q, query);
        ((float *)block->q)[query] *= op->scale;
    } else {
        for (int i = 0; i < size; i += LANES)
            store(&block->q[i / PANEL].at[query][i % PANEL], load_some(q + i, size - i) * op->scale);
    }
}

// Turns scores into weights. All the tops come first, so that no exponential waits for one.
INLINE void weigh(bool roughly, tile *scores, int page_count, int count, softmax_sums *sums) {
    find_top_scores(scores, page_count, count, sums);
    for (int query = 0; query < count; query++) {
        const float top_score = sums->top_score[query];
        vec total = {0};
        for (int p = 0; p < page_count; p++) {
            vec weights[PANEL_VECTORS];
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                const vec below = load(scores[p].at[query] + v * LANES) - top_score;
                total += weights[v] = roughly ? rough_exponential(below) : exponential(below);
            }
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) store(scores[p].at[query] + v * LANES, weights[v]);
        }
        sums->total_weight[query] = lane_sum(total);
    }
}

static void score_page(const kv_cache *cache, const step *step, const queries *block, const char *keys, tile *scores) {
    const char *q = (const char *)block->q + staged_offset(cache->format, 0);
    const word_keys *words = cache->format == I16 ? (const word_keys *)keys : NULL;
    multiply_tile(cache->format, block->count, q, words ? (const char *)words->codes : keys, cache->head_size, false,
                  bytes_ahead(step), scores);
    if (words) scale_sums(block->count, (const float *)block->q, words->scales, scores);
}

static void attend_pages(const attend_args *op, const step *step, const queries *block, const int *pages,
                         const int *first_tokens, int page_count, int written, softmax_sums *sums) {
    const kv_cache *cache = &op->cache;
    tile scores[STRETCH_PAGES];
    const char *keys[STRETCH_PAGES];
    for (int p = 0; p < page_count; p++) {
        keys[p] = key_panel(cache, block->head, pages[p]);
        if (cache->format == Q8)
            score_bytes(cache, block->head, pages[p], block->count, block->q, &scores[p]);
        else
            score_page(cache, step, block, keys[p], &scores[p]);
        adjust_scores(op, block, first_tokens[p], &scores[p]);
    }
    const bool in_words = cache->format == I16;
    if (in_words)
        weigh(true, scores, page_count, block->count, sums);
    else
        weigh(false, scores, page_count, block->count, sums);

    if (cache->format == Q8) {
        weigh_bytes(cache, block->head, pages, written, block->count, scores, sums->weighted_values);
        return;
    }

    tile words[STRETCH_PAGES / 2];
    float scales[TILE_ROWS];
    if (in_words) weights_as_words(scores, keys, page_count, block->count, words, scales);

    for (int strip = 0; strip < value_strips(cache); strip++) {
        const char *values[STRETCH_PAGES];
        for (int p = 0; p < page_count; p++) values[p] = value_panel(cache, block->head, pages[p], strip);
        tile *out = &sums->weighted_values[strip];
        multiply_stack(cache->format, block->count, in_words ? words : scores, values, written, bytes_ahead(step), out);
        if (in_words) scale_sums(block->count, scales, NULL, out);
    }
}

EXPORT const kernel gr_attend = {count_tasks, run_task};
EXPORT const kernel gr_merge_attention = {count_merges, merge_parts};
