// Attend. The queries that share a KV head and a sequence go through the pages together, a tile
// at a time, under a running softmax. Its segments sit at fixed positions, and a position that a
// query cannot see adds an exact zero, so a query's bits do not depend on its companions.
#include "kv_cache.h"
#include "vector_math.h"

enum { SEGMENT_PAGES = 8, MAX_STRIPS = MAX_HEAD_SIZE / PANEL };

typedef struct {
    rows_view q, out;
    kv_cache cache;
    float scale;
    int32_t window, sinks;  // without a window, `window` is INT32_MAX
    float softcap;
} attend_args;

// Up to TILE_ROWS queries of one sequence, in order of position.
typedef struct {
    int count, head, position[TILE_ROWS];  // the last that each query sees
    const step *step;
    int row;  // any of the sequence's
    float *out[TILE_ROWS];
    float top_score[TILE_ROWS], total_weight[TILE_ROWS];
    tile q[MAX_STRIPS], weighted_values[MAX_STRIPS];
} queries;

static int query_group(const attend_args *op) { return op->q.width / (op->cache.heads * op->cache.head_size); }

// Sets the scores of what a query at `position` cannot see to -inf, whatever the page held there.
static void mask_page(const attend_args *op, int position, int first_token, float *scores) {
    const int oldest = position - op->window + 1;
    if (first_token >= oldest && first_token + PAGE_TOKENS - 1 <= position) return;
    for (int i = 0; i < PAGE_TOKENS; i += LANES) {
        ivec token = lane_numbers() + (first_token + i);
        ivec seen = (token <= position) & ((token >= oldest) | (token < op->sinks));
        store(scores + i, blend(seen, load(scores + i), splat(-INFINITY)));
    }
}

// Turns one query's scores into weights, and rescales what it has summed to the new maximum.
static void weigh(const attend_args *op, queries *block, int query, tile *scores, const int *pages, int page_count) {
    vec top = splat(block->top_score[query]);
    for (int p = 0; p < page_count; p++) {
        float *page_scores = scores[p].at[query];
        for (int i = 0; op->softcap && i < PAGE_TOKENS; i += LANES)
            store(page_scores + i, op->softcap * hyperbolic_tangent(load(page_scores + i) / op->softcap));
        mask_page(op, block->position[query], pages[p] * PAGE_TOKENS, page_scores);
        for (int i = 0; i < PAGE_TOKENS; i += LANES) top = larger(load(page_scores + i), top);
    }
    const float new_top = lane_max(top);

    vec total = {0};
    for (int p = 0; p < page_count; p++) {
        for (int i = 0; i < PAGE_TOKENS; i += LANES) {
            vec weights = exponential(load(scores[p].at[query] + i) - new_top);
            store(scores[p].at[query] + i, weights);
            total += weights;
        }
    }

    if (new_top > block->top_score[query]) {
        vec decay = exponential(splat(block->top_score[query] - new_top));
        block->top_score[query] = new_top;
        block->total_weight[query] *= decay[0];
        for (int strip = 0; strip < value_strips(&op->cache); strip++) {
            float *sums = block->weighted_values[strip].at[query];
            for (int i = 0; i < PANEL; i += LANES) store(sums + i, load(sums + i) * decay);
        }
    }
    block->total_weight[query] += lane_sum(total);
}

static void attend_segment(const attend_args *op, queries *block, int first_page) {
    const kv_cache *cache = &op->cache;
    const int oldest = block->position[0] - op->window + 1, end = block->position[block->count - 1] + 1;

    // Pages that slid out of the window may have been given away: they must not be read.
    int pages[SEGMENT_PAGES], page_count = 0;
    for (int page = first_page; page < first_page + SEGMENT_PAGES && page * PAGE_TOKENS < end; page++)
        if ((page + 1) * PAGE_TOKENS > oldest || page * PAGE_TOKENS < op->sinks) pages[page_count++] = page;
    if (!page_count) return;

    tile scores[SEGMENT_PAGES];
    for (int p = 0; p < page_count; p++) {
        const char *keys = key_panel(cache, block->head, page_of(cache, block->step, block->row, pages[p]));
        multiply_tile(cache->format, block->count, block->q, keys, cache->head_size, false, &scores[p]);
    }
    for (int query = 0; query < block->count; query++) weigh(op, block, query, scores, pages, page_count);
    for (int p = 0; p < page_count; p++) {
        const int written = min(PAGE_TOKENS, end - pages[p] * PAGE_TOKENS);
        for (int strip = 0; strip < value_strips(cache); strip++) {
            const char *values = value_panel(cache, block->head, page_of(cache, block->step, block->row, pages[p]), strip);
            multiply_tile(cache->format, block->count, &scores[p], values, written, true,
                          &block->weighted_values[strip]);
        }
    }
}

static void add_query(const attend_args *op, const step *step, queries *block, int row, int query_head) {
    const int size = op->cache.head_size, query = block->count++;
    const float *q = row_of(op->q, row) + query_head * size;
    for (int i = 0; i < value_strips(&op->cache) * PANEL; i += LANES) {
        store(&block->q[i / PANEL].at[query][i % PANEL], load_some(q + i, size - i) * op->scale);
        store(&block->weighted_values[i / PANEL].at[query][i % PANEL], (vec){0});
    }
    block->step = step;
    block->row = row;
    block->position[query] = op->cache.length ? op->cache.length - 1 : record_of(step, row)->position;
    block->out[query] = row_of(op->out, row) + query_head * size;
    block->top_score[query] = -0x1p127f;  // finite, so that a fully masked segment gives no NaN
    block->total_weight[query] = 0;
}

static void answer_queries(const attend_args *op, queries *block) {
    if (!block->count) return;
    const int size = op->cache.head_size, last_page = block->position[block->count - 1] / PAGE_TOKENS;
    for (int page = 0; page <= last_page; page += SEGMENT_PAGES) attend_segment(op, block, page);
    for (int query = 0; query < block->count; query++) {
        for (int i = 0; i < size; i += LANES) {
            vec sums = load(&block->weighted_values[i / PANEL].at[query][i % PANEL]);
            store_some(block->out[query] + i, sums / block->total_weight[query], size - i);
        }
    }
    block->count = 0;
}

// In a decode step each row is its own sequence, and so its own task.
static int rows_in_task(const attend_args *op, const step *step) {
    const int last = step->rows - 1;
    return record_of(step, last)->owner == last ? 1 : max(1, TILE_ROWS / query_group(op));
}

static int count_tasks(const void *args, const step *step) {
    const attend_args *op = args;
    return ceil_div(step->rows, rows_in_task(op, step)) * op->cache.heads;
}

static void run_task(const void *args, const step *step, int task) {
    const attend_args *op = args;
    const int rows = rows_in_task(op, step), runs = ceil_div(step->rows, rows), group = query_group(op);
    const int first = (runs - 1 - task % runs) * rows;  // late rows see the most, so they go first

    queries block;
    block.count = 0;
    block.head = task / runs;
    for (int row = first; row < min(first + rows, step->rows); row++) {
        if (record_of(step, row)->owner == row) answer_queries(op, &block);
        for (int member = 0; member < group; member++) {
            if (block.count == TILE_ROWS) answer_queries(op, &block);
            add_query(op, step, &block, row, block.head * group + member);
        }
    }
    answer_queries(op, &block);
}

EXPORT const kernel gr_attend = {count_tasks, run_task};
