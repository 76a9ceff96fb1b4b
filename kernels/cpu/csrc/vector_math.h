// Reductions and elementary functions, each with one fixed order of operations.
#pragma once

#include <math.h>

#include "kernel.h"
#include "simd.h"

#define LN_2 0.69314718f
#define ROUNDER 0x1.8p23f  // adding it leaves the nearest integer in the low bits

INLINE vec nearest(vec x) { return (x + ROUNDER) - ROUNDER; }
INLINE vec within(vec x, vec low, vec high) { return smaller(larger(x, low), high); }

// Each lane changes places with the one `distance` away, which is a power of two.
INLINE vec swap_lanes(vec v, int distance) {
#if defined(__clang__)
    vec swapped;
    for (int i = 0; i < LANES; i++) swapped[i] = v[i ^ distance];
    return swapped;
#else
    return __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
}

INLINE float lane_sum(vec v) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) v += swap_lanes(v, half);
    return v[0];
}

INLINE float lane_max(vec v) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) v = larger(swap_lanes(v, half), v);
    return v[0];
}

// Exactly 0 below -87 and exactly 1 at 0; it saturates above 88.
INLINE vec exponential(vec x) {
    vec bounded = smaller(splat(88), x);
    vec shifted = fmadd(bounded, splat(1 / LN_2), splat(ROUNDER)), n = shifted - ROUNDER;
    vec r = fmadd(n, splat(-0.693359375f), bounded);  // ln 2 in two parts: the first is exact
    r = fmadd(n, splat(2.12194440e-4f), r);
    vec series = splat(1.f / 5040);
    const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    for (int i = 0; i < 7; i++) series = fmadd(series, r, splat(taylor[i]));
    vec power_of_two = (vec)(((uvec)shifted + 127) << 23);
    return blend(x < -87.f, splat(0), series * power_of_two);
}

// For x up to 0, where 15 bits will do. It has the same exact values.
INLINE vec rough_exponential(vec x) {
    vec shifted = fmadd(x, splat(1 / LN_2), splat(ROUNDER)), r = fmadd(shifted - ROUNDER, splat(-LN_2), x);
    vec series = splat(0.04127774f);
    const float terms[] = {0.16753514f, 0.50005116f, 1, 1};
    for (int i = 0; i < 4; i++) series = fmadd(series, r, splat(terms[i]));
    return blend(x < -87.f, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

// For positive, normal x.
INLINE vec logarithm(vec x) {
    ivec exponent = ((ivec)x - 0x3f3504f3) >> 23;  // leaves a mantissa in [sqrt 1/2, sqrt 2)
    vec mantissa = (vec)((uvec)x - ((uvec)exponent << 23));
    vec s = (mantissa - 1) / (mantissa + 1), series = splat(2.f / 9);
    const float atanh_terms[] = {2.f / 7, 2.f / 5, 2.f / 3, 2};
    for (int i = 0; i < 4; i++) series = fmadd(series, s * s, splat(atanh_terms[i]));
    return fmadd(__builtin_convertvector(exponent, vec), splat(LN_2), series * s);
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }
INLINE vec silu(vec x) { return x / (1 + exponential(-x)); }
INLINE vec hyperbolic_tangent(vec x) { return 1 - 2 / (1 + exponential(x + x)); }
INLINE vec gelu_tanh(vec x) { return x / (1 + exponential(x * fmadd(x * x, splat(-0.071354816f), splat(-1.5957691f)))); }

// The logarithm of 1 + e, corrected for the rounding of that sum, so that a small e keeps its digits.
INLINE vec softplus(vec x) {
    vec e = exponential(smaller(x, -x)), sum = 1 + e;
    return larger(splat(0), x) + (logarithm(sum) + (e - (sum - 1)) / sum);
}

// The normal distribution's tail is Abramowitz and Stegun's 26.2.17, good to 1e-7.
INLINE vec gelu(vec x) {
    vec t = 1 / fmadd(larger(-x, x), splat(0.2316419f), splat(1)), series = splat(1.330274429f);
    const float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    for (int i = 0; i < 4; i++) series = fmadd(series, t, splat(terms[i]));
    vec tail = series * t * 0.39894228f * exponential(x * x * -0.5f);
    return x * blend(x > 0, 1 - tail, tail);
}

typedef enum { NO_ACTIVATION, ACTIVATE_SILU, ACTIVATE_GELU, ACTIVATE_GELU_TANH, ACTIVATE_TANH } activation;  // plan.ACTIVATIONS

INLINE vec activate(activation function, vec x) {
    switch (function) {
        case ACTIVATE_SILU: return silu(x);
        case ACTIVATE_GELU: return gelu(x);
        case ACTIVATE_GELU_TANH: return gelu_tanh(x);
        case ACTIVATE_TANH: return hyperbolic_tangent(x);
        default: return x;
    }
}

typedef struct {
    float mean, scale;
} row_moments;

// Of the numbers less `mean`, or of their squares. Four sums run side by side, to hide the latency of adding.
INLINE float row_sum(const float *x, int size, float mean, bool of_squares) {
    vec sums[4] = {0};
    for (int start = 0; start < size; start += 4 * LANES) {
        UNROLLED for (int s = 0; s < 4; s++) {
            const vec v = load_or(x + start + s * LANES, size - start - s * LANES, mean) - mean;
            sums[s] = of_squares ? fmadd(v, v, sums[s]) : sums[s] + v;
        }
    }
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE row_moments moments_of(const float *x, const row_norm *norm) {
    if (norm->only_weighs) return (row_moments){0, 1};
    const int size = norm->size;
    const float mean = norm->centered ? row_sum(x, size, 0, false) / size : 0;
    return (row_moments){mean, 1 / sqrtf(row_sum(x, size, mean, true) / size + norm->epsilon)};
}

// The normalised lanes from column `i`; zeros past the end.
INLINE vec normalized(const float *x, int i, const row_norm *norm, row_moments moments) {
    const int left = norm->size - i;
    vec v = (load_some(x + i, left) - moments.mean) * moments.scale * load_some(norm->weight + i, left);
    return norm->bias ? v + load_some(norm->bias + i, left) : v;
}

// The same, of a row that may have no norm.
INLINE vec prepared(const float *x, int i, int depth, const row_norm *norm, row_moments moments) {
    return norm->weight ? normalized(x, i, norm, moments) : load_some(x + i, depth - i);
}

INLINE void normalize_row(const float *x, const row_norm *norm, float *out) {
    const row_moments moments = moments_of(x, norm);
    for (int i = 0; i < norm->size; i += LANES) store_some(out + i, normalized(x, i, norm, moments), norm->size - i);
}

INLINE void normalize_or_copy(const float *x, int size, const row_norm *norm, float *out) {
    if (norm->weight)
        normalize_row(x, norm, out);
    else
        for (int i = 0; i < size; i += LANES) store_some(out + i, load_some(x + i, size - i), size - i);  // memcpy is slow to start
}
