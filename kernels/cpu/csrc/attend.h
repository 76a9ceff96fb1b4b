// Attend. The queries that share a KV head and a sequence go through the pages together, a tile at
// a time. Each stretch of pages gets a softmax of its own, and stretches are merged in order. They sit
// at fixed positions, and a position that a query cannot see adds an exact zero, so a query's bits
// depend neither on its companions nor on whether threads shared its stretches.
//
// This is all of it but the arithmetic of one stretch. The file that includes it adds that, and has defined
// QUERY_ROWS and `query_tile`, which is that many rows of PANEL floats.
#pragma once

#include "kv_cache.h"
#include "vector_math.h"

enum {
    MAX_STRIPS = MAX_HEAD_SIZE / PANEL,
    PARTS_IN_TASK = 16,  // to merge: fewer are not worth sharing out
};

typedef struct {
    rows_view q, out;
    kv_cache cache;
    float scale;
    int32_t window, sinks;  // without a window, `window` is INT32_MAX
    int32_t is_causal;
    float softcap;
    const float *sink_scores;  // for each query head; may be null
    char *parts;  // where threads leave their stretches' sums for gr_merge_attention
    int64_t parts_bytes;
} attend_args;

// The keys from `first` to `last`, less those that lie between the sinks and `oldest`.
typedef struct {
    int first, oldest, last;
} key_range;

// Up to QUERY_ROWS queries of one segment.
typedef struct {
    int count, head;
    int row;                         // any of the segment's
    key_range seen[QUERY_ROWS], any;  // by each query, and by them all together
    float *out[QUERY_ROWS];
    int query_head[QUERY_ROWS];
    query_tile q[MAX_STRIPS];
} queries;

// The softmax of some positions, before its division. Only the head's own strips are touched.
typedef struct {
    float top_score[QUERY_ROWS], total_weight[QUERY_ROWS];
    query_tile weighted_values[MAX_STRIPS];
} softmax_sums;

static void stage_query(const attend_args *op, const float *q, queries *block, int query);

// The softmax of some pages of one stretch. Only their first `written` tokens hold numbers.
static void attend_pages(const attend_args *op, const step *step, const queries *block, const int *pages,
                         const int *first_tokens, int page_count, int written, softmax_sums *sums);

static const float NO_SCORE = -0x1p127f;  // finite, so that a fully masked stretch gives no NaN

static int query_group(const attend_args *op) { return op->q.width / (op->cache.heads * op->cache.head_size); }

// Where each row is a segment, or may be, it is also a task.
static int rows_in_task(const attend_args *op, const step *step) {
    return step->is_in_head || step->rows == step->segments ? 1 : max(1, QUERY_ROWS / query_group(op));
}

static key_range keys_seen(const attend_args *op, const step *step, int row) {
    if (op->cache.length) return (key_range){0, 0, op->cache.length - 1};
    const row_record *own = row_at(step, origin_of(step, row));
    const int last = op->is_causal ? own->position : own->last_key;
    return (key_range){own->first_key, max(own->first_key, own->position - op->window + 1), last};
}

static bool sees_page(key_range range, int first_token) { return first_token >= range.oldest && first_token + PAGE_TOKENS - 1 <= range.last; }

// Sets the scores of what a query cannot see to -inf, whatever the page held there.
static void mask_page(const attend_args *op, key_range range, int first_token, float *scores) {
    if (sees_page(range, first_token)) return;
    for (int i = 0; i < PAGE_TOKENS; i += LANES) {
        ivec token = lane_numbers() + (first_token + i);
        ivec seen = (token >= range.first) & (token <= range.last) & ((token >= range.oldest) | (token < op->sinks));
        store(scores + i, blend(seen, load(scores + i), splat(-INFINITY)));
    }
}

static void cap_scores(float cap, float *scores) {
    for (int i = 0; i < PAGE_TOKENS; i += LANES) store(scores + i, cap * hyperbolic_tangent(load(scores + i) / cap));
}

INLINE void adjust_scores(const attend_args *op, const queries *block, int first_token, query_tile *scores) {
    for (int query = 0; query < block->count; query++) {
        if (op->softcap) cap_scores(op->softcap, scores->at[query]);
        mask_page(op, block->seen[query], first_token, scores->at[query]);
    }
}

INLINE void find_top_scores(const query_tile *scores, int page_count, int count, softmax_sums *sums) {
    for (int query = 0; query < count; query++) {
        vec top = splat(NO_SCORE);
        for (int p = 0; p < page_count; p++) {
            vec page_top = load(scores[p].at[query]);
            for (int i = LANES; i < PAGE_TOKENS; i += LANES) page_top = larger(load(scores[p].at[query] + i), page_top);
            top = larger(page_top, top);
        }
        sums->top_score[query] = lane_max(top);
    }
}

static void clear_sums(const attend_args *op, int count, softmax_sums *sums) {
    for (int query = 0; query < count; query++) {
        sums->top_score[query] = NO_SCORE;
        sums->total_weight[query] = 0;
        for (int strip = 0; strip < value_strips(&op->cache); strip++)
            for (int i = 0; i < PANEL; i += LANES) store(sums->weighted_values[strip].at[query] + i, (vec){0});
    }
}

static void attend_stretch(const attend_args *op, const step *step, const queries *block, int stretch,
                           softmax_sums *sums) {
    const kv_cache *cache = &op->cache;
    const int oldest = block->any.oldest, end = block->any.last + 1;

    // Pages that slid out of the window may have been given away: they must not be read.
    int first_tokens[STRETCH_PAGES], pages[STRETCH_PAGES], page_count = 0;
    for (int token = stretch * STRETCH_TOKENS; token < min((stretch + 1) * STRETCH_TOKENS, end); token += PAGE_TOKENS) {
        if (token + PAGE_TOKENS <= oldest && token >= op->sinks) continue;
        first_tokens[page_count] = token;
        pages[page_count++] = page_of(cache, step, block->row, token / PAGE_TOKENS);
    }
    if (!page_count) {
        clear_sums(op, block->count, sums);
        return;
    }

    const int written = (page_count - 1) * PAGE_TOKENS + min(PAGE_TOKENS, end - first_tokens[page_count - 1]);
    attend_pages(op, step, block, pages, first_tokens, page_count, written, sums);
}

static void merge_sums(const attend_args *op, int count, const softmax_sums *more, softmax_sums *sums) {
    for (int query = 0; query < count; query++) {
        const float ours = sums->top_score[query], theirs = more->top_score[query], top = ours > theirs ? ours : theirs;
        const vec decays = exponential((vec){ours, theirs} - top);
        sums->top_score[query] = top;
        sums->total_weight[query] = sums->total_weight[query] * decays[0] + more->total_weight[query] * decays[1];
        for (int strip = 0; strip < value_strips(&op->cache); strip++) {
            float *values = sums->weighted_values[strip].at[query];
            for (int i = 0; i < PANEL; i += LANES)
                store(values + i, load(values + i) * decays[0] + load(more->weighted_values[strip].at[query] + i) * decays[1]);
        }
    }
}

static void write_answer(const attend_args *op, const queries *block, const softmax_sums *sums, int query) {
    const int size = op->cache.head_size;
    float total = sums->total_weight[query];
    if (op->sink_scores) total += exponential(splat(op->sink_scores[block->query_head[query]] - sums->top_score[query]))[0];
    for (int i = 0; i < size; i += LANES) {
        vec values = load(&sums->weighted_values[i / PANEL].at[query][i % PANEL]);
        store_some(block->out[query] + i, values / total, size - i);
    }
}

static void add_query(const attend_args *op, const step *step, queries *block, int row, int query_head) {
    const int size = op->cache.head_size, query = block->count++;
    stage_query(op, row_of(op->q, row) + query_head * size, block, query);
    block->head = query_head / query_group(op);
    block->query_head[query] = query_head;
    block->row = origin_of(step, row);
    const key_range own = block->seen[query] = keys_seen(op, step, row), others = query ? block->any : own;
    block->any = (key_range){min(own.first, others.first), min(own.oldest, others.oldest), max(own.last, others.last)};
    block->out[query] = row_of(op->out, row) + query_head * size;
}

static void answer_queries(const attend_args *op, const step *step, queries *block) {
    if (!block->count) return;
    softmax_sums sums, more;
    const int first = block->any.first / STRETCH_TOKENS;
    attend_stretch(op, step, block, first, &sums);
    for (int stretch = first + 1; stretch * STRETCH_TOKENS <= block->any.last; stretch++) {
        attend_stretch(op, step, block, stretch, &more);
        merge_sums(op, block->count, &more, &sums);
    }
    for (int query = 0; query < block->count; query++) write_answer(op, block, &sums, query);
    block->count = 0;
}

static void attend_rows(const attend_args *op, const step *step, int task) {
    const int rows = rows_in_task(op, step), runs = ceil_div(step->rows, rows), group = query_group(op);
    const int first = (runs - 1 - task % runs) * rows;  // late rows see the most, so they go first
    const int head = task / runs;

    const int soon = first - rows * step->threads;  // where this thread's next task is likely to start
    for (int n = 0; rows > 1 && n < min(rows, step->rows - first); n++) {
        prefetch_head(&op->cache, op->out, first + n, head);
        if (soon >= 0) prefetch_head(&op->cache, op->q, soon + n, head);
    }

    queries block;
    block.count = 0;
    for (int row = first; row < min(first + rows, step->rows); row++) {
        if (segment_of(step, row)->first_row == row) answer_queries(op, step, &block);
        for (int member = 0; member < group; member++) {
            if (block.count == QUERY_ROWS) answer_queries(op, step, &block);
            add_query(op, step, &block, row, head * group + member);
        }
    }
    answer_queries(op, step, &block);
}

// A few rows have too few heads to keep the threads busy. Then each tile of a row's queries is cut by stretch.

static int tiles_in_head(const attend_args *op) { return ceil_div(query_group(op), QUERY_ROWS); }
static int query_tiles(const attend_args *op, const step *step) { return step->rows * op->cache.heads * tiles_in_head(op); }
static size_t part_bytes(const attend_args *op) { return offsetof(softmax_sums, weighted_values) + value_strips(&op->cache) * sizeof(query_tile); }
static softmax_sums *part_at(const attend_args *op, int part) { return (softmax_sums *)(op->parts + part * part_bytes(op)); }

// Into how many stretches each tile of queries is cut; 0 if it is not.
static int shared_stretches(const attend_args *op, const step *step) {
    if (step->threads == 1 || query_tiles(op, step) >= 4 * step->threads) return 0;
    int last = 0;
    for (int row = 0; row < step->rows; row++) last = max(last, keys_seen(op, step, row).last);
    const int stretches = last / STRETCH_TOKENS + 1;
    const bool fits = (size_t)query_tiles(op, step) * stretches * part_bytes(op) <= (size_t)op->parts_bytes;
    return stretches > 1 && fits ? stretches : 0;
}

static void fill_query_tile(const attend_args *op, const step *step, int number, queries *block) {
    const int tiles = tiles_in_head(op), group = query_group(op), first = number % tiles * QUERY_ROWS;
    const int head = number / tiles % op->cache.heads, row = number / tiles / op->cache.heads;
    block->count = 0;
    for (int member = first; member < min(first + QUERY_ROWS, group); member++)
        add_query(op, step, block, row, head * group + member);
}

static int count_tasks(const void *args, const step *step) {
    const attend_args *op = args;
    const int stretches = shared_stretches(op, step);
    return stretches ? query_tiles(op, step) * stretches : ceil_div(step->rows, rows_in_task(op, step)) * op->cache.heads;
}

static void run_task(const void *args, const step *step, int task) {
    const attend_args *op = args;
    if (shared_stretches(op, step)) {
        queries block;
        fill_query_tile(op, step, task % query_tiles(op, step), &block);
        attend_stretch(op, step, &block, task / query_tiles(op, step), part_at(op, task));
    } else {
        attend_rows(op, step, task);
    }
}

static int count_merges(const void *args, const step *step) {
    const int tiles = query_tiles(args, step);
    return min(min(tiles, step->threads), ceil_div(tiles * shared_stretches(args, step), PARTS_IN_TASK));
}

static void merge_parts(const void *args, const step *step, int task) {
    const attend_args *op = args;
    const int tiles = query_tiles(op, step), tasks = count_merges(op, step);
    for (int number = task; number < tiles; number += tasks) {
        queries block;
        fill_query_tile(op, step, number, &block);
        const int last = keys_seen(op, step, number / (tiles / step->rows)).last;
        for (int stretch = 1; stretch * STRETCH_TOKENS <= last; stretch++)
            merge_sums(op, block.count, part_at(op, stretch * tiles + number), part_at(op, number));
        for (int query = 0; query < block.count; query++) write_answer(op, &block, part_at(op, number), query);
    }
}
