// Linear on AMX, as two kernels. The first rounds the rows, and the second multiplies them by the panels.
#include "amx.h"

#if defined(GR_AMX)
#include "linear_op.h"

enum {
    BAND_ROWS = 9 * AMX_ROWS,  // a usual chunk of a prompt, with some running answers
    GROUP_PANELS = 8,          // two patches and their rows fit a second-level cache of 2 MiB
    SLICE_BLOCKS = 32,
    STAGED_IN_TASK = 4096,  // numbers: fewer are not worth sharing out
};

typedef float block_sums[AMX_ROWS * PANEL];

// Too large for a stack.
static _Thread_local struct {
    _Alignas(CACHE_LINE) block_sums sums[BAND_ROWS / AMX_ROWS][GROUP_PANELS];
    amx_block widened[GROUP_PANELS][SLICE_BLOCKS];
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
    for (int row = rows.first; row < rows.end; row++)
        amx_stage(op->format, row_of(op->x, row), op->x.width, &op->norm, (amx_row *)staged_row(op, row));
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

// A slice of a group of panels, which stays in the second-level cache while a band's rows pass it.
typedef struct {
    span panels, blocks;
} patch;

static int length(span span) { return span.end - span.first; }
static const char *weights_of(const linear_args *op, patch patch, int panel) {
    return panel_at(op, panel) + amx_offset(op->format, patch.blocks.first);
}

// Patches go down the depth, and then on to the next group.
static patch patch_at(const linear_args *op, span run, int number) {
    const int blocks = amx_blocks(op->format, op->x.width), slices = ceil_div(blocks, SLICE_BLOCKS);
    const int first = run.first + number / slices * GROUP_PANELS;
    return (patch){{first, min(first + GROUP_PANELS, run.end)}, share(blocks, slices, number % slices)};
}

// Fetches one panel's part of a patch over so many blocks of products.
static amx_errand errand_for(const linear_args *op, patch patch, int panel, int blocks) {
    if (panel >= patch.panels.end) return (amx_errand){0};
    const int bytes = length(patch.blocks) * amx_block_bytes(op->format), stride = ceil_div(bytes, ERRAND_RUNS * CACHE_LINE) * CACHE_LINE;
    const char *first = weights_of(op, patch, panel);
    return (amx_errand){first, first + stride, first + bytes, stride, ceil_div(bytes, blocks)};
}

static void multiply_patch(const linear_args *op, span band, patch own, patch next) {
    const bool widens = op->format == Q4_AMX, is_last = own.blocks.end == amx_blocks(op->format, op->x.width);
    const int count = length(own.panels), blocks = length(own.blocks), passes = ceil_div(length(band), AMX_ROWS);
    amx_errand errand;
    for (int pass = 0, turn = 0; pass < passes; pass++) {
        const span rows = {band.first + pass * AMX_ROWS, min(band.first + (pass + 1) * AMX_ROWS, band.end)};
        const amx_row *first_row = (const amx_row *)staged_row(op, rows.first);
        const amx_left left = {first_row->lines[own.blocks.first], row_bytes(op), length(rows)};
        for (int p = 0, panel = own.panels.first; p < count; p++, panel++, turn++) {
            if (turn % passes == 0) errand = errand_for(op, next, next.panels.first + turn / passes, passes * blocks);
            const void *weights = weights_of(op, own, panel);
            float *sums = is_last && !own.blocks.first ? scratch.sums[0][0] : scratch.sums[pass][p];
            if (widens && pass == 0) amx_widen(weights, blocks, scratch.widened[p]);
            if (is_last) prefetch_results(op, rows.first, length(rows), panel);
            amx_multiply(widens ? Q8_AMX : op->format, left, widens ? scratch.widened[p] : weights, blocks, own.blocks.first > 0,
                         &errand, sums);
            if (!is_last) continue;
            amx_scale(op->format, length(rows), (const char *)first_row, left.stride, panel_at(op, panel), sums);
            finish_rows(op, rows, panel, sums);
        }
    }
}

static void sweep_panels(const linear_args *op, span band, span run) {
    for (int number = 0; length(patch_at(op, run, number).panels) > 0; number++)
        multiply_patch(op, band, patch_at(op, run, number), patch_at(op, run, number + 1));
}

// A task is a run of panels for a band of rows. Bands stay in the cache, and make tasks where panels are too few.
static int band_count(const linear_args *op, const step *step) {
    const int for_threads = min(ceil_div(2 * step->threads, panel_count(op)), step->rows / AMX_ROWS);
    return max(ceil_div(step->rows, BAND_ROWS), for_threads);
}

static int run_count(const linear_args *op, const step *step) {
    return min(panel_count(op), ceil_div(2 * step->threads, band_count(op, step)));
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
