// Laying rows out as the left side of a product, in the number format that its weights call for.
#include "linear.h"
#include "vector_math.h"

typedef vec block_vectors[BLOCK / LANES];

INLINE void quantize_block(bool words, const block_vectors x, staged_block *out, int row) {
    vec top = splat(0x1p-100f), sum = {0}, spoiled = {0};
    for (int v = 0; v < BLOCK / LANES; v++) {
        top = larger((vec)((uvec)x[v] & 0x7fffffff), top);
        spoiled += x[v] * 0;  // NaN or infinity must reach the result
    }
    const float scale = lane_max(top) / (words ? INT16_MAX : INT8_MAX);

    int32_t codes[BLOCK];
    for (int v = 0; v < BLOCK / LANES; v++) {
        const vec shifted = fmadd(x[v], splat(1 / scale), splat(ROUNDER));
        memcpy(codes + v * LANES, &shifted, sizeof shifted);
        sum += shifted - ROUNDER;
    }
    out->scale[row] = scale;
    out->sum[row] = lane_sum(sum + spoiled) * scale;
    if (words) {
        int16_t narrow[BLOCK];
        for (int i = 0; i < BLOCK; i++) narrow[i] = codes[i];
        uint64_t fours[BLOCK / 4];
        memcpy(fours, narrow, sizeof fours);
        for (int i = 0; i < BLOCK / 4; i++) {
            const uint64_t differing = (fours[i] ^ fours[i] >> 16) & 0xffff0000;
            fours[i] ^= differing | differing << 16;  // swaps the middle two
        }
        memcpy(out->words[row], fours, sizeof fours);
    } else {
        for (int i = 0; i < BLOCK; i++) out->bytes[row][i] = codes[i];
    }
}

static void stage_words(const float *x, int depth, const row_norm *norm, row_moments moments, span blocks, float *staged, int row) {
    block_vectors squares = {0};
    for (int b = 0; b * BLOCK < depth; b++) {
        UNROLLED for (int v = 0; v < BLOCK / LANES; v++) {
            const vec numbers = prepared(x, b * BLOCK + v * LANES, depth, norm, moments);
            squares[v] = fmadd(numbers, numbers, squares[v]);
        }
    }
    const float scale = word_scale(squares);
    if (blocks.first == 0) staged[row] = scale;

    for (int b = blocks.first; b < blocks.end; b++) {
        float block[BLOCK];
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) store(block + i, prepared(x, b * BLOCK + i, depth, norm, moments));
        store_words((int16_t *)(staged + PANEL) + (b * TILE_ROWS + row) * BLOCK, block, 1 / scale);
    }
}

static inline void stage_for_shorts(number_format format, const float *x, int depth, const row_norm *norm, row_moments moments,
                                    span blocks, char *staged, int row) {
    vec numbers[16 * BLOCK / LANES];
    const int size = block_depth(format), at_once = 16 * BLOCK / size;
    const row_norm own = *norm;  // the compiler cannot tell that the stores leave it alone
    for (int b = blocks.first; b < blocks.end; b += at_once) {
        const int count = min(at_once, blocks.end - b);
        for (int i = 0; i < count * size; i += LANES) numbers[i / LANES] = prepared(x, b * size + i, depth, &own, moments);
        stage_shorts(format, numbers, count, staged + staged_offset(format, b), row);
    }
}

void stage_blocks(number_format format, const float *x, int depth, const row_norm *norm, span blocks, void *staged, int row) {
    const row_moments moments = norm->weight ? moments_of(x, norm) : (row_moments){0};
    if (format == I16) {
        stage_words(x, depth, norm, moments, blocks, staged, row);
        return;
    }
    if (sums_in_shorts(format)) {
        stage_for_shorts(format, x, depth, norm, moments, blocks, staged, row);
        return;
    }
    for (int b = blocks.first; b < blocks.end; b++) {
        block_vectors block;
        UNROLLED for (int v = 0; v < BLOCK / LANES; v++) block[v] = prepared(x, b * BLOCK + v * LANES, depth, norm, moments);
        if (is_quantized(format) && stages_words(format)) {
            quantize_block(true, block, (staged_block *)staged + b, row);
        } else if (is_quantized(format)) {
            quantize_block(false, block, (staged_block *)staged + b, row);
        } else if (format == BF16_DOT) {
            hvec *halves = (hvec *)staged + (b * TILE_ROWS + row) * (BLOCK / LANES);
            for (int v = 0; v < BLOCK / LANES; v++) halves[v] = to_bf16(block[v]);
        } else {
            for (int v = 0; v < BLOCK / LANES; v++) store(((tile *)staged)[b].at[row] + v * LANES, block[v]);
        }
    }
}
