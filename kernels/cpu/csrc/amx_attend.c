// Attend on AMX, for KV in BF16. Queries and the softmax's weights are rounded to match.
#include "amx.h"

#if defined(GR_AMX)

enum { QUERY_ROWS = AMX_ROWS };
typedef struct {
    _Alignas(CACHE_LINE) float at[QUERY_ROWS][PANEL];
} query_tile;
#include "attend.h"

static size_t query_bytes(const attend_args *op) { return value_strips(&op->cache) * CACHE_LINE; }

static void stage_query(const attend_args *op, const float *q, queries *block, int query) {
    const int size = op->cache.head_size;
    char *line = (char *)block->q + query * query_bytes(op);
    for (int i = 0; i < size; i += PANEL, line += CACHE_LINE)
        store_bf16(line, load_some(q + i, size - i) * op->scale, load_some(q + i + LANES, size - i - LANES) * op->scale);
}

// For x up to 0, to 13 bits. It is exact at 0 and at -inf.
INLINE vec coarse_exponential(vec x) {
    const vec power = x * (1 / LN_2), fraction = (vec)_mm512_reduce_ps((__m512)power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vec series = splat(0.0770670f);
    const float terms[] = {0.2276450f, 0.6951168f, 1};
    for (int i = 0; i < 3; i++) series = fmadd(series, fraction, splat(terms[i]));
    return (vec)_mm512_scalef_ps((__m512)series, (__m512)power);
}

typedef char weight_row[STRETCH_PAGES + 1][CACHE_LINE];  // an odd number of lines, as in amx_row_bytes

static void weigh(const query_tile *scores, int page_count, int count, softmax_sums *sums, weight_row *weights) {
    find_top_scores(scores, page_count, count, sums);
    for (int query = 0; query < count; query++) {
        const float top_score = sums->top_score[query];
        vec total = {0};
        for (int p = 0; p < page_count; p++) {
            const vec a = coarse_exponential(load(scores[p].at[query]) - top_score);
            const vec b = coarse_exponential(load(scores[p].at[query] + LANES) - top_score);
            total += a + b;
            store_bf16(weights[query][p], a, b);
        }
        sums->total_weight[query] = lane_sum(total);
    }
}

// A product takes a whole page of values, and even a weight of zero would not hide a NaN that was left in it.
static const void *first_values(const amx_block *page, int tokens, amx_block *copy) {
    if (tokens == PAGE_TOKENS) return page;
    for (int line = 0; line < AMX_LINES; line++) {
        const uint32_t kept = 2 * line + 1 < tokens ? UINT32_MAX : 2 * line < tokens ? UINT16_MAX : 0;
        for (int i = 0; i < PANEL; i += LANES) store((float *)copy->lines[line][i], (vec)((uvec)load(page->lines[line][i]) & kept));
    }
    return copy;
}

// While a page is scored, its values and the next page's keys are fetched.
static void prefetch_pages(const kv_cache *cache, int head, int page, int next_page) {
    const char *values = value_panel(cache, head, page, 0), *keys = key_panel(cache, head, next_page);
    for (size_t i = 0; i < value_strips(cache) * sizeof(amx_block); i += CACHE_LINE) {
        __builtin_prefetch(keys + i);
        __builtin_prefetch(values + i, 0, 2);
    }
}

static void attend_pages(const attend_args *op, const step *step, const queries *block, const int *pages,
                         const int *first_tokens, int page_count, int written, softmax_sums *sums) {
    const kv_cache *cache = &op->cache;
    const int strips = value_strips(cache), last = page_count - 1;
    query_tile scores[STRETCH_PAGES];
    const amx_left q = {(const char *)block->q, query_bytes(op), block->count};
    for (int p = 0; p < page_count; p++) {
        if (rows_in_task(op, step) == 1) prefetch_pages(cache, block->head, pages[p], pages[min(p + 1, last)]);
        amx_multiply(BF16_DOT, q, key_panel(cache, block->head, pages[p]), strips, false, NULL, (float *)&scores[p]);
    }

    key_range by_all = block->seen[0];
    for (int query = 1; query < block->count; query++)
        by_all.oldest = max(by_all.oldest, block->seen[query].oldest), by_all.last = min(by_all.last, block->seen[query].last);
    for (int p = 0; p < page_count; p++)
        if (op->softcap || !sees_page(by_all, first_tokens[p])) adjust_scores(op, block, first_tokens[p], &scores[p]);

    _Alignas(CACHE_LINE) weight_row weights[QUERY_ROWS];
    weigh(scores, page_count, block->count, sums, weights);

    for (int strip = 0; strip < strips; strip++) {
        const void *values[STRETCH_PAGES];
        for (int p = 0; p < page_count; p++) values[p] = value_panel(cache, block->head, pages[p], strip);
        _Alignas(CACHE_LINE) amx_block copy;
        values[last] = first_values(values[last], written - last * PAGE_TOKENS, &copy);
        const amx_left left = {(const char *)weights, sizeof(weight_row), block->count};
        amx_multiply_stack(left, values, page_count, (float *)&sums->weighted_values[strip]);
    }
}

static void run_on_amx(const void *args, const step *step, int task) {
    amx_open(min(step->rows, rows_in_task(args, step)) * query_group(args));
    run_task(args, step, task);
    amx_close();
}

EXPORT const kernel gr_amx_attend = {count_tasks, run_on_amx};
EXPORT const kernel gr_amx_merge_attention = {count_merges, merge_parts};

#endif
