// Linear on AMX, as two kernels. The first rounds the rows, and the second multiplies them by the panels.
#include "amx.h"

#if defined(GR_AMX)
#include "linear_op.h"

enum {
    BAND_ROWS = 9 * AMX_ROWS,  // a usual chunk of a prompt, with some running answers
    SLICE_BLOCKS = 32,         // a band's rows for so many, and its sums for a group, fill half the second-level cache
    GROUP_PANELS = 12,
    STAGED_IN_TASK = 4096,  // numbers: fewer are not worth sharing out
};

typedef float block_sums[AMX_ROWS * PANEL];

// Too large for a stack.
static _Thread_local struct {
    _Alignas(CACHE_LINE) block_sums sums[GROUP_PANELS][BAND_ROWS / AMX_ROWS];
    amx_block widened[SLICE_BLOCKS];
} scratch;

static size_t row_bytes(const linear_args *op) { return amx_row_bytes(op->format, op->x.width); }
static char *staged_row(const linear_args *op, int row) { return op->staged + row * row_bytes(op); }
static const char *panel_at(const linear_args *op, int panel) { return op->panels + panel * amx_panel_bytes(op->format, op->x.width); }

static int count_stagers(const void *args, const step *step) {
    const int worthwhile = ceil_div(step->rows, ceil_div(STAGED_IN_TASK, ((const linear_args *)args)->x.width));
    return min(worthwhile, 4 * step->threads);
}

static void stage_rows(const void *args, const step *step, int task) {
    const linear_args *op = args;
    const span rows = share(step->rows, count_stagers(op, step), task);
    for (int row = rows.first; row < rows.end; row++) {
        const float *next = row_of(op->x, min(row + 1, rows.end - 1));
        amx_stage(op->format, row_of(op->x, row), next, op->x.width, &op->norm, (amx_row *)staged_row(op, row));
    }
}

static void finish_rows(const linear_args *op, span rows, int panel, float *sums) {
    for (int row = rows.first; row < rows.end; row += TILE_ROWS, sums += TILE_ROWS * PANEL) {
        const int height = min(TILE_ROWS, rows.end - row);
        if (op->adapters.packed) {
            adapted_rows adapted;
            find_adapted(&op->adapters, row, height, &adapted);
            add_low_rank(&adapted, panel, (tile *)sums);
        }
        finish_tile(op, (const tile *)sums, row, height, panel);
    }
}

// For rows that the registers take at once: each panel is used as it arrives from memory.
static void stream_panels(const linear_args *op, int rows, span run) {
    _Alignas(CACHE_LINE) block_sums sums;
    amx_errand errand = amx_read_ahead(op->format, panel_at(op, run.first), panel_at(op, run.end));
    for (int panel = run.first; panel < run.end; panel++) {
        amx_multiply_panel(op->format, rows, op->staged, panel_at(op, panel), op->x.width, &errand, sums);
        finish_rows(op, (span){0, rows}, panel, sums);
    }
}

static int length(span span) { return span.end - span.first; }

// A slice of a panel, which stays in the cache while all of a band's rows pass it.
typedef struct {
    int panel;
    span blocks;
    const char *first, *end;  // null past a run's last
} patch;

// A group's panels take one slice of the depth before the next, so that this much of the rows stays in the cache too.
static patch patch_at(const linear_args *op, span run, int number) {
    const int blocks = amx_blocks(op->format, op->x.width), slices = ceil_div(blocks, SLICE_BLOCKS);
    if (number == length(run) * slices) return (patch){0};
    const int first = run.first + number / (slices * GROUP_PANELS) * GROUP_PANELS, place = number % (slices * GROUP_PANELS);
    const int count = min(GROUP_PANELS, run.end - first), panel = first + place % count;
    const span own = share(blocks, slices, place / count);
    return (patch){panel, own, panel_at(op, panel) + amx_offset(op->format, own.first), panel_at(op, panel) + amx_offset(op->format, own.end)};
}

// Fetches a patch over so many blocks of products.
static amx_errand errand_for(patch patch, int blocks) {
    if (!patch.first) return (amx_errand){0};
    const int bytes = patch.end - patch.first, stride = ceil_div(bytes, ERRAND_RUNS * CACHE_LINE) * CACHE_LINE;
    return (amx_errand){patch.first, patch.first + stride, patch.end, stride, ceil_div(bytes, blocks)};
}

static void multiply_patch(const linear_args *op, span band, patch own, patch next) {
    const bool widens = op->format == Q4_AMX, is_last = own.blocks.end == amx_blocks(op->format, op->x.width);
    const int blocks = length(own.blocks), passes = ceil_div(length(band), AMX_ROWS);
    amx_errand errand = errand_for(next, passes * blocks);
    if (widens) amx_widen((const amx_nibbles *)own.first, blocks, scratch.widened);
    for (int pass = 0; pass < passes; pass++) {
        const span rows = {band.first + pass * AMX_ROWS, min(band.first + (pass + 1) * AMX_ROWS, band.end)};
        const amx_row *first_row = (const amx_row *)staged_row(op, rows.first);
        const amx_left left = {first_row->lines[own.blocks.first], row_bytes(op), length(rows)};
        float *sums = is_last && !own.blocks.first ? scratch.sums[0][0] : scratch.sums[own.panel % GROUP_PANELS][pass];
        if (is_last) prefetch_results(op, rows.first, length(rows), own.panel);
        amx_multiply(widens ? Q8_AMX : op->format, left, widens ? (const char *)scratch.widened : own.first, blocks,
                     own.blocks.first > 0, &errand, sums);
        if (!is_last) continue;
        amx_scale(op->format, length(rows), (const char *)first_row, left.stride, panel_at(op, own.panel), sums);
        finish_rows(op, rows, own.panel, sums);
    }
}

static void sweep_panels(const linear_args *op, span band, span run) {
    patch own = patch_at(op, run, 0);
    amx_read_ahead(op->format, own.first, own.end);
    for (int number = 1; own.first; number++) {
        const patch next = patch_at(op, run, number);
        multiply_patch(op, band, own, next);
        own = next;
    }
}

// A task is a run of panels for a band of rows. Bands stay in the cache, and make tasks where panels are too few.
static int band_count(const linear_args *op, const step *step) {
    const int for_threads = min(ceil_div(2 * step->threads, panel_count(op)), step->rows / AMX_ROWS);
    return max(ceil_div(step->rows, BAND_ROWS), for_threads);
}

static int run_count(const linear_args *op, const step *step) {
    const int tasks = (step->rows <= AMX_ROWS ? 2 : 4) * step->threads;
    return min(panel_count(op), max(2, ceil_div(tasks, band_count(op, step))));
}

static int count_products(const void *args, const step *step) { return step->rows ? band_count(args, step) * run_count(args, step) : 0; }

static void multiply_panels(const void *args, const step *step, int task) {
    const linear_args *op = args;
    const int runs = run_count(op, step);
    const span run = {first_panel(op, runs, task % runs), first_panel(op, runs, task % runs + 1)};
    const span passes = share(ceil_div(step->rows, AMX_ROWS), band_count(op, step), task / runs);
    amx_open(step->rows);
    if (step->rows <= AMX_ROWS)
        stream_panels(op, step->rows, run);
    else
        sweep_panels(op, (span){passes.first * AMX_ROWS, min(passes.end * AMX_ROWS, step->rows)}, run);
    amx_close();
}

EXPORT const kernel gr_amx_stage = {count_stagers, stage_rows};
EXPORT const kernel gr_amx_linear = {count_products, multiply_panels};

#endif
