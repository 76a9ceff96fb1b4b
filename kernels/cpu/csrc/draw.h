// Choosing among logits. All three pass over NaN.
#pragma once

#include "kernel.h"
#include "vector_math.h"

EXPORT int gr_draw(const float *logits, int size, float temperature, uint64_t key, int top_k, float top_p, float min_p);
float log_sum_exp(const float *logits, int size);
float largest(const float *logits, int size);
