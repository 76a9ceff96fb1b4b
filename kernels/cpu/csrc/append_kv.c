// AppendKV. A task is one KV head, with its query heads, for up to a page's worth of rows.
#include "byte_kv.h"
#include "rotary.h"
#include "word_kv.h"

enum { ROWS_AHEAD = 2 };

typedef struct {
    rows_view q, k, v, cos, sin, out;  // without rotary, cos and sin have width 0
    kv_cache cache;
    row_norm q_norm, k_norm;
    int32_t interleaved;
} append_args;

static void prepare_head(const append_args *op, const float *x, const row_norm *norm, int row, float *restrict out) {
    rotate_head(x, op->cache.head_size, norm, row_of(op->cos, row), row_of(op->sin, row), op->cos.width, op->interleaved, out);
}

// Writes x[i] to slot `first + i * stride` of a panel.
INLINE void scatter(const float *x, int count, number_format format, void *panel, int first, int stride) {
    if (format == F32) {
        for (int i = 0; i < count; i++) ((float *)panel)[first + i * stride] = x[i];
        return;
    }
    for (int i = 0; i < count; i += LANES) {
        hvec halves = to_f16(larger(splat(-65504), smaller(splat(65504), load_some(x + i, count - i))));
        for (int lane = 0; lane < min(LANES, count - i); lane++)
            ((uint16_t *)panel)[first + (i + lane) * stride] = halves[lane];
    }
}

#if defined(GR_AMX)
static void append_pairs(const kv_cache *cache, int head, int page, int token, const float *key, const float *value) {
    uint32_t(*keys)[PAGE_TOKENS] = (void *)key_panel(cache, head, page);
    for (int i = 0, left = cache->head_size; left > 0; i += PANEL, left -= PANEL) {
        uint32_t pairs[PANEL / 2];
        store_bf16(pairs, load_some(key + i, left), load_some(key + i + LANES, left - LANES));
        UNROLLED for (int pair = 0; pair < PANEL / 2; pair++) keys[i / 2 + pair][token] = pairs[pair];

        // The other token of the pair may be another thread's, so its halves are not touched.
        uint16_t(*line)[2] = (void *)(value_panel(cache, head, page, i / PANEL) + token / 2 * PANEL * 4);
        for (int half = 0; half < PANEL; half += LANES) {
            const uvec numbers = __builtin_convertvector(to_bf16(load_some(value + i + half, left - half)), uvec);
            _mm512_mask_storeu_epi16(line[half], 0x55555555u << token % 2, (__m512i)(numbers | numbers << 16));
        }
    }
}
#endif

static void append_row(const append_args *op, const step *step, int row, int head) {
    const kv_cache *cache = &op->cache;
    const int size = cache->head_size, group = op->q.width / op->k.width;
    const int position = row_at(step, row)->position;
    const int page = page_of(cache, step, row, position / PAGE_TOKENS), token = position % PAGE_TOKENS;

    for (int column = head * group * size; column < (head + 1) * group * size; column += size)
        prepare_head(op, row_of(op->q, row) + column, &op->q_norm, row, row_of(op->out, row) + column);

    float key[MAX_HEAD_SIZE];
    prepare_head(op, row_of(op->k, row) + head * size, &op->k_norm, row, key);
    const float *value = row_of(op->v, row) + head * size;
    if (cache->format == Q8) {
        append_bytes(cache, head, page, token, key, value);
        return;
    }
    if (cache->format == I16) {
        append_words(cache, head, page, token, key, value);
        return;
    }
#if defined(GR_AMX)
    if (cache->format == BF16) {
        append_pairs(cache, head, page, token, key, value);
        return;
    }
#endif
    scatter(key, size, cache->format, key_panel(cache, head, page), token, PAGE_TOKENS);
    for (int i = 0; i < size; i += PANEL) {
        char *panel = value_panel(cache, head, page, i / PANEL);
        scatter(value + i, min(PANEL, size - i), cache->format, panel, token * PANEL, 1);
    }
}

// Rows that share a page share its cache lines, so only separate sequences are worth spreading more thinly.
static int rows_in_task(const append_args *op, const step *step) {
    return step->rows == step->segments ? max(1, min(PAGE_TOKENS, step->rows * op->cache.heads / (4 * step->threads))) : PAGE_TOKENS;
}

static int count_tasks(const void *args, const step *step) {
    const append_args *op = args;
    return ceil_div(step->rows, rows_in_task(op, step)) * op->cache.heads;
}

static void run_task(const void *args, const step *step, int task) {
    const append_args *op = args;
    const int rows = rows_in_task(op, step), first = task / op->cache.heads * rows, end = min(first + rows, step->rows);
    const int head = task % op->cache.heads;
    const rows_view views[] = {op->q, op->k, op->v, op->out};
    for (int row = first; row < end; row++) {
        for (int i = 0; row + ROWS_AHEAD < end && i < 4; i++) prefetch_head(&op->cache, views[i], row + ROWS_AHEAD, head);
        append_row(op, step, row, head);
    }
}

EXPORT const kernel gr_append_kv = {count_tasks, run_task};
