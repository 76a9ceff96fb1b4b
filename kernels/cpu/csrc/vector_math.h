// Reductions and elementary functions, each with one fixed order of operations.
#pragma once

#include <math.h>

#include "simd.h"

#define LN_2 0.69314718f

INLINE float lane_sum(vec v) {
    float lanes[LANES];
    store(lanes, v);
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

INLINE float lane_max(vec v) {
    float best = v[0];
    for (int i = 1; i < LANES; i++) best = v[i] > best ? v[i] : best;
    return best;
}

// Exactly 0 below -87 and exactly 1 at 0; it saturates above 88.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec bounded = smaller(splat(88), x);
    vec shifted = fmadd(bounded, splat(1 / LN_2), splat(rounder)), n = shifted - rounder;
    vec r = fmadd(n, splat(-0.693359375f), bounded);  // ln 2 in two parts: the first is exact
    r = fmadd(n, splat(2.12194440e-4f), r);
    vec series = splat(1.f / 5040);
    const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    for (int i = 0; i < 7; i++) series = fmadd(series, r, splat(taylor[i]));
    vec power_of_two = (vec)(((uvec)shifted + 127) << 23);
    return blend(x < -87.f, splat(0), series * power_of_two);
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

INLINE float inverse_rms(const float *x, int size, float epsilon) {
    vec squares = {0};
    for (int i = 0; i < size; i += LANES) {
        vec v = load_some(x + i, size - i);
        squares = fmadd(v, v, squares);
    }
    return 1 / sqrtf(lane_sum(squares) / size + epsilon);
}

INLINE void rms_normalize(const float *x, const float *weight, float epsilon, int size, float *out) {
    float scale = inverse_rms(x, size, epsilon);
    for (int i = 0; i < size; i += LANES)
        store_some(out + i, load_some(x + i, size - i) * scale * load_some(weight + i, size - i), size - i);
}
