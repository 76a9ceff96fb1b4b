// Reading a matrix of floats where it lies, with a column in each lane.
#pragma once

#include "kernel.h"
#include "simd.h"

typedef struct {
    const char *data;
    int64_t depth_stride, column_stride;  // in bytes
    int32_t depth, columns, format;
} matrix_view;

INLINE vec widen_halves(number_format format, uvec bits) {
    return format == BF16 ? (vec)(bits << 16) : from_f16(__builtin_convertvector(bits, hvec));
}

INLINE void read_in_format(number_format format, const matrix_view *m, int first_column, int block, vec *numbers) {
    const int size = format_bytes(format), depths = min(BLOCK, m->depth - block * BLOCK);
    const int lanes = min(LANES, m->columns - first_column);
    const char *from = m->data + first_column * m->column_stride + block * BLOCK * m->depth_stride;
    const bool is_whole = depths == BLOCK && lanes == LANES;

    if (is_whole && m->column_stride == size) {
        for (int i = 0; i < BLOCK; i++, from += m->depth_stride) {
            __builtin_prefetch(from + 128, 0, 2);
            numbers[i] = format == F32 ? load(from) : format == F16 ? from_f16(load_halves(from)) : from_bf16(load_halves(from));
        }
        return;
    }

    uint32_t words[BLOCK][LANES];  // for 16 bits, two depths in each
    if (is_whole && m->depth_stride == size) {
        for (int lane = 0; lane < LANES; lane++, from += m->column_stride) {
            __builtin_prefetch(from + 4 * BLOCK * size);
            _Pragma("GCC unroll 32") for (int i = 0; i < BLOCK * size / 4; i++) memcpy(&words[i][lane], from + 4 * i, 4);
        }
    } else {
        memset(words, 0, sizeof words);
        for (int i = 0; i < depths; i++, from += m->depth_stride)
            for (int lane = 0; lane < lanes; lane++)
                memcpy((char *)&words[i * size / 4][lane] + i * size % 4, from + lane * m->column_stride, size);
    }
    for (int i = 0; i < BLOCK * size / 4; i++) {
        const uvec bits = (uvec)load(words[i]);
        if (format == F32)
            numbers[i] = (vec)bits;
        else
            numbers[2 * i] = widen_halves(format, bits), numbers[2 * i + 1] = widen_halves(format, bits >> 16);
    }
}

// One block of depths. Past the matrix's edges there are zeros.
static inline void read_block(const matrix_view *m, int first_column, int block, vec numbers[BLOCK]) {
    if (m->format == F32) read_in_format(F32, m, first_column, block, numbers);
    if (m->format == F16) read_in_format(F16, m, first_column, block, numbers);
    if (m->format == BF16) read_in_format(BF16, m, first_column, block, numbers);
}
