// Linear, as two kernels. The first normalises the rows and lays them out as tiles; the second
// multiplies the tiles by the panels, reading each weight from memory once for a whole band of rows.
#include "linear.h"

#include "linear_op.h"

enum {
    STREAMS = 4,               // some cores fetch more from several places than from one, and some less
    CACHED_BYTES = 192 << 10,  // of panels, to stay in any second-level cache
    BAND_ROWS = 264,           // a usual chunk of a prompt, in whole tiles
    BAND_TILES = BAND_ROWS / TILE_ROWS,
    SPREAD_BLOCKS = 16,     // of Q4_SHORT, at once
    FEWEST_TO_SPREAD = 4,   // tiles, for that to pay
    STAGED_IN_TASK = 2048,  // numbers: fewer are not worth sharing out
};

static int tile_count(const step *step) { return ceil_div(step->rows, TILE_ROWS); }
static int tile_height(const step *step, int number) { return min(TILE_ROWS, step->rows - number * TILE_ROWS); }
static char *staged_tile(const linear_args *op, int number) { return op->staged + number * staged_tile_bytes(op->format, op->x.width); }
static const char *panel_at(const linear_args *op, int panel) { return op->panels + panel * panel_bytes(op->format, op->x.width); }

// With fewer tiles than threads, each is cut along its depth.
static int parts_in_tile(const linear_args *op, const step *step) {
    return max(1, min(step->threads / max(1, tile_count(step)), min(TILE_ROWS, step->rows) * op->x.width / STAGED_IN_TASK));
}

static int count_stagers(const void *args, const step *step) { return tile_count(step) * parts_in_tile(args, step); }

static void stage_tile(const void *args, const step *step, int task) {
    const linear_args *op = args;
    const int parts = parts_in_tile(op, step), number = task / parts;
    const span blocks = share(block_count(op->format, op->x.width), parts, task % parts);
    for (int r = 0; r < tile_height(step, number); r++)
        stage_blocks(op->format, row_of(op->x, number * TILE_ROWS + r), op->x.width, &op->norm, blocks, staged_tile(op, number), r);
}

// `products` and `adapted` are those of these tiles.
static void end_products(const linear_args *op, const step *step, span tiles, int panel, const adapted_rows *adapted, tile *products) {
    for (int t = tiles.first; t < tiles.end; t++)
        apply_scales(op->format, tile_height(step, t), staged_tile(op, t), panel_at(op, panel), &products[t - tiles.first]);
    if (adapted->count) add_low_rank(adapted, panel, products);
    for (int t = tiles.first; t < tiles.end; t++) finish_tile(op, &products[t - tiles.first], t * TILE_ROWS, tile_height(step, t), panel);
}

// For few rows. All their tiles take a slice of a panel while the next is on its way from memory.
// In streams, the run is cut into STREAMS parts, which give a slice each in turn.
static void stream_panels(const linear_args *op, const step *step, span run) {
    const int part = ceil_div(run.end - run.first, step->in_streams ? STREAMS : 1), tiles = tile_count(step);
    const bool in_one_pass = takes_one_pass(step->rows), has_small_blocks = is_quantized(op->format);
    const int blocks = block_count(op->format, op->x.width);
    const int slice = step->in_streams ? 1 : in_one_pass ? blocks : has_small_blocks ? 4 : 1, turns = ceil_div(blocks, slice);
    // A first pass races through its block, all of which must have been sent for already.
    const int ahead = in_one_pass ? bytes_ahead(step) : (has_small_blocks ? 2 : 1) * block_bytes(op->format);
    const size_t bytes = panel_bytes(op->format, op->x.width), tile_bytes = staged_tile_bytes(op->format, op->x.width);
    adapted_rows adapted;
    find_adapted(&op->adapters, 0, step->rows, &adapted);
    for (int lead = run.first; lead < run.first + part; lead++) {
        const int streams = ceil_div(run.end - lead, part);
        tile products[STREAMS][FEW_ROWS / TILE_ROWS];
        for (int first = 0, turn = 0; first < blocks; first += slice, turn++) {
            const span own = {first, min(first + slice, blocks)};
            const char *weights = op->panels + lead * bytes + panel_offset(op->format, first);
            for (int s = 0; turn < 2 * adapted.count && s < streams; s++) prefetch_low_rank(&adapted, lead + s * part, turn, turns);
            for (int s = 0; s < streams; s++, weights += part * bytes)
                for (int t = 0; t < tiles; t++)
                    multiply_blocks(op->format, tile_height(step, t), op->staged + t * tile_bytes, weights, own, ahead, &products[s][t]);
        }
        for (int s = 0; s < streams; s++) end_products(op, step, (span){0, tiles}, lead + s * part, &adapted, products[s]);
    }
}

static void prefetch_lines(const char *from, span lines) {
    for (int line = lines.first; line < lines.end; line++) __builtin_prefetch(from + line * CACHE_LINE, 0, 2);
}

// For many rows. All of a band's tiles pass a few panels, which stay in the cache, and then the next few. A panel that is
// too deep for the cache, or whose nibbles are spread first, is taken alone and in slices.
static void sweep_panels(const linear_args *op, const step *step, span band, span run) {
    const int tiles = band.end - band.first, blocks = block_count(op->format, op->x.width);
    const size_t bytes = panel_bytes(op->format, op->x.width);
    const bool spreads = sums_in_shorts(op->format) && op->format == Q4_SHORT && tiles >= FEWEST_TO_SPREAD;
    const int slices = spreads ? ceil_div(blocks, SPREAD_BLOCKS) : ceil_div(bytes, CACHED_BYTES);
    const int together = spreads ? 1 : max(1, CACHED_BYTES / bytes);
    _Alignas(CACHE_LINE) char spread[SPREAD_BLOCKS * short_panel_bytes(Q4_SPREAD)];
    tile sums[BAND_TILES];

    for (int first = run.first; first < run.end; first += together) {
        const int count = min(together, run.end - first);
        for (int slice = 0; slice < slices; slice++) {
            const span own = share(blocks, slices, slice);
            const char *weights = panel_at(op, first) + panel_offset(op->format, own.first);
            const char *next = panel_at(op, first + count - 1) + panel_offset(op->format, own.end);
            if (sums_in_shorts(op->format) && spreads) spread_nibbles(weights, own.end - own.first, spread);
            for (int t = 0; t < tiles; t++) {
                const int number = band.first + t, height = tile_height(step, number);
                tile *products = &sums[slices > 1 ? t : 0];
                adapted_rows adapted;
                find_adapted(&op->adapters, number * TILE_ROWS, height, &adapted);
                for (int p = 0; p < count; p++) {
                    prefetch_lines(next, share((next - weights) / CACHE_LINE, tiles * count, t * count + p));
                    if (own.end == blocks) prefetch_results(op, number * TILE_ROWS, height, first + p);
                    if (own.end == blocks) prefetch_low_rank(&adapted, first + p, 0, 1);
                    multiply_blocks(spreads ? Q4_SPREAD : op->format, height, staged_tile(op, number),
                                    spreads ? spread : weights + p * bytes, own, FAR_BYTES, products);
                    if (own.end == blocks) end_products(op, step, (span){number, number + 1}, first + p, &adapted, products);
                }
            }
        }
    }
}

// A task is a run of panels for a band of rows. Bands stay in the cache, and make tasks where panels are too few.
static int band_count(const linear_args *op, const step *step) {
    const int for_threads = min(ceil_div(4 * step->threads, panel_count(op)), step->rows / (2 * FEW_ROWS));
    return max(ceil_div(tile_count(step), BAND_TILES), for_threads);
}

static int run_count(const linear_args *op, const step *step) {
    return min(panel_count(op), (waits_for_memory(step) ? 2 : 6) * step->threads);
}

static int count_products(const void *args, const step *step) { return band_count(args, step) * run_count(args, step); }

static void multiply_panels(const void *args, const step *step, int task) {
    const linear_args *op = args;
    const int runs = run_count(op, step);
    const span run = {first_panel(op, runs, task % runs), first_panel(op, runs, task % runs + 1)};
    if (waits_for_memory(step))
        stream_panels(op, step, run);
    else
        sweep_panels(op, step, share(tile_count(step), band_count(op, step), task / runs), run);
}

EXPORT const int gr_tile_rows = TILE_ROWS, gr_few_rows = FEW_ROWS;
EXPORT const kernel gr_stage_rows = {count_stagers, stage_tile};
EXPORT const kernel gr_linear = {count_products, multiply_panels};
