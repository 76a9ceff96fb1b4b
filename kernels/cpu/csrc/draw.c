// Gumbel-max sampling, as draw.py defines it, without sorting the vocabulary.
#include <float.h>
#include <stdlib.h>

#include "draw.h"

typedef struct {
    const float *logits;
    int size;
    float temperature;
    uint64_t key;
} lottery;

INLINE vec logits_at(const lottery *draw, int token) {
    return load_or(draw->logits + token, draw->size - token, -INFINITY);
}

INLINE uvec scramble(uvec bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
}

// Uniform from 0 to 2^31, and never 0.
INLINE vec uniform_noise(uvec tokens, uint64_t key) {
    uvec bits = scramble(scramble(tokens ^ (uint32_t)key) + (uint32_t)(key >> 32));
    return __builtin_convertvector((ivec)(bits >> 1), vec) + 0.5f;
}

// -log(-log(1 - u)). The quotient cancels the rounding of 1 - u, which matters for small u.
INLINE vec gumbel(vec noise) {
    vec u = smaller(noise * 0x1p-31f, splat(1 - 0x1p-24f)), rest = 1 - u;
    return -logarithm(blend(rest == 1, u, logarithm(rest) * u / (rest - 1)));
}

// An upper bound on a score, from the noise's exponent alone: gumbel is below -log(u).
INLINE vec score_bound(vec logits, vec noise, float temperature) {
    return logits + 0.6932f * temperature * __builtin_convertvector(127 + 31 - ((ivec)noise >> 23), vec);
}

INLINE bool may_beat(const lottery *draw, int start, int end, float floor, float best) {
    ivec allowed = {0}, ahead = {0};
    for (int token = start; token < end; token += LANES) {
        allowed |= load(draw->logits + token) >= floor;
        ahead |= load(draw->logits + token) > best;
    }
    if (!any(allowed) || any(ahead) || draw->temperature == 0) return any(allowed) && any(ahead);
    uvec tokens = (uvec)(lane_numbers() + start);
    for (int token = start; token < end; token += LANES, tokens += LANES)
        ahead |= score_bound(load(draw->logits + token), uniform_noise(tokens, draw->key), draw->temperature) > best;
    return any(ahead);
}

// The winner among the tokens whose logit is at least `floor`.
static int winner(const lottery *draw, float floor) {
    enum { BLOCK = 256 };
    const float temperature = draw->temperature;
    int best_token = NO_TOKEN;
    float best = -INFINITY;
    for (int start = 0; start < draw->size; start += BLOCK) {
        const int end = min(start + BLOCK, draw->size);
        // Few blocks can hold a new leader, and a pass without branches or logarithms finds which.
        if (end - start == BLOCK && !may_beat(draw, start, end, floor, best)) continue;
        for (int token = start; token < end; token += LANES) {
            vec scores = logits_at(draw, token);
            if (!any(scores >= floor)) continue;
            if (temperature > 0) {
                vec noise = uniform_noise((uvec)(lane_numbers() + token), draw->key);
                if (!any(score_bound(scores, noise, temperature) > best)) continue;
                scores = blend(scores >= floor, scores + temperature * gumbel(noise), splat(-INFINITY));
            }
            if (!any(scores > best)) continue;
            float lanes[LANES];
            store(lanes, scores);
            for (int lane = 0; lane < LANES; lane++) {
                if (lanes[lane] > best) {
                    best = lanes[lane];
                    best_token = token + lane;
                }
            }
        }
    }
    return best_token;
}

static float top_logit(const lottery *draw) {
    vec top = splat(-INFINITY);
    for (int token = 0; token < draw->size; token += LANES) top = larger(logits_at(draw, token), top);
    return lane_max(top);
}

static void replace_smallest(float *heap, int size, float value) {
    int parent = 0;
    for (int child = 1; child < size; parent = child, child = 2 * child + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= value) break;
        heap[parent] = heap[child];
    }
    heap[parent] = value;
}

// NaN if memory runs out, which allows no token.
static float kth_largest(const lottery *draw, int k) {
    float *heap = malloc(k * sizeof *heap);
    if (!heap) return NAN;
    for (int i = 0; i < k; i++) heap[i] = -INFINITY;
    for (int token = 0; token < draw->size; token += LANES) {
        if (!any(logits_at(draw, token) > heap[0])) continue;
        for (int i = token; i < min(token + LANES, draw->size); i++)
            if (draw->logits[i] > heap[0]) replace_smallest(heap, k, draw->logits[i]);
    }
    float kth = heap[0];
    free(heap);
    return kth;
}

// The unnormalised probability of the tokens whose logit is at least `floor`.
static float mass_from(const lottery *draw, float floor, float top) {
    const float sharpness = fminf(1 / draw->temperature, 0x1p127f);
    vec mass = {0};
    for (int token = 0; token < draw->size; token += LANES) {
        vec logits = logits_at(draw, token);
        if (any(logits >= floor)) mass += blend(logits >= floor, exponential((logits - top) * sharpness), splat(0));
    }
    return lane_sum(mass);
}

EXPORT int gr_draw(const float *logits, int size, float temperature, uint64_t key, int top_k, float top_p,
                   float min_p) {
    const lottery draw = {logits, size, temperature, key};
    if (temperature == 0) return winner(&draw, -INFINITY);

    const float top = top_p < 1 || min_p > 0 ? top_logit(&draw) : 0;
    float floor = top_k > 0 && top_k < size ? kth_largest(&draw, top_k) : -INFINITY;
    const float nucleus = top_p < 1 ? top_p * mass_from(&draw, floor, top) : 0;
    if (min_p > 0) floor = fmaxf(floor, top + temperature * logf(min_p));

    // A winner that lies in the nucleus is the nucleus's winner. One that does not raises the floor.
    for (;;) {
        int token = winner(&draw, floor);
        if (top_p >= 1 || token == NO_TOKEN || logits[token] == top) return token;
        floor = nextafterf(logits[token], INFINITY);
        if (mass_from(&draw, floor, top) < nucleus) return token;
    }
}

float log_sum_exp(const float *logits, int size) {
    const lottery all = {logits, size, 1, 0};
    const float top = top_logit(&all);
    return top > -INFINITY ? top + logf(mass_from(&all, -FLT_MAX, top)) : top;
}

float largest(const float *logits, int size) { return top_logit(&(lottery){logits, size, 0, 0}); }
