// The rotation that AppendKV and Rotate share.
#pragma once

#include "vector_math.h"

// Normalises a head, if `norm` has a weight, and rotates its first 2 * pairs columns.
static inline void rotate_head(const float *x, int size, const row_norm *norm, const float *cos, const float *sin,
                               int pairs, bool interleaved, float *restrict out) {
    normalize_or_copy(x, size, norm, out);
    if (interleaved) {
        for (int i = 0; i < pairs; i++) {
            float a = out[2 * i], b = out[2 * i + 1];
            out[2 * i] = a * cos[i] - b * sin[i];
            out[2 * i + 1] = b * cos[i] + a * sin[i];
        }
        return;
    }
    for (int i = 0; i < pairs; i += LANES) {
        const int left = pairs - i;
        vec a = load_some(out + i, left), b = load_some(out + pairs + i, left);
        vec c = load_some(cos + i, left), s = load_some(sin + i, left);
        store_some(out + i, a * c - b * s, left);
        store_some(out + pairs + i, b * c + a * s, left);
    }
}
