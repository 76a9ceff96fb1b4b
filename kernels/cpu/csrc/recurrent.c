// Convolve and DeltaRule. Both take a sequence's rows one by one, so chunks change no bit.
#include "vector_math.h"

enum { TASK_CHANNELS = 1024, STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    rows_view x, out;
    const float *weight;  // [taps][channels], oldest first
    const float *bias;    // may be null
    float *state;         // [slots][taps - 1][channels]; position p is at p % (taps - 1)
    int32_t taps, silu;
} convolve_args;

static int count_channel_runs(const void *args, const step *step) {
    return ceil_div(((const convolve_args *)args)->x.width, TASK_CHANNELS);
}

static void convolve(const void *args, const step *step, int task) {
    const convolve_args *op = args;
    const int width = op->x.width, kept = op->taps - 1, end = min(width, (task + 1) * TASK_CHANNELS);
    for (int row = 0; row < step->rows; row++) {
        const record *record = record_of(step, row);
        const int oldest = record->position % kept, missing = max(0, kept - record->position);
        float *history = op->state + (size_t)record->slot * kept * width;
        for (int i = task * TASK_CHANNELS; i < end; i += LANES) {
            const int left = width - i;
            vec x = load_some(row_of(op->x, row) + i, left), y = op->bias ? load_some(op->bias + i, left) : (vec){0};
            for (int tap = missing; tap < kept; tap++) {
                const int place = oldest + tap < kept ? oldest + tap : oldest + tap - kept;
                y = fmadd(load_some(history + place * width + i, left), load_some(op->weight + tap * width + i, left), y);
            }
            y = fmadd(x, load_some(op->weight + kept * width + i, left), y);
            store_some(history + oldest * width + i, x, left);
            store_some(row_of(op->out, row) + i, op->silu ? silu(y) : y, left);
        }
    }
}

typedef struct {
    rows_view q, k, v, decay, beta, out_gate, out;  // out_gate.data may be null
    row_norm q_norm, k_norm, out_norm;
    const float *gate_bias, *gate_scale;  // null when decay and beta come ready
    float *state;                         // [slots][heads][strips][key_size][STRIP]
    int32_t key_size;
    float scale;
} delta_args;

typedef struct {
    float q[MAX_HEAD_SIZE], k[MAX_HEAD_SIZE];
    float overlap, decay, beta;  // overlap is q . k
} delta_token;

static void prepare_token(const delta_args *op, int row, int head, delta_token *token) {
    const int size = op->key_size, first = head / (op->beta.width / (op->k.width / size)) * size;
    normalize_or_copy(row_of(op->q, row) + first, size, &op->q_norm, token->q);
    normalize_or_copy(row_of(op->k, row) + first, size, &op->k_norm, token->k);
    vec overlap = {0};
    for (int i = 0; i < size; i += LANES)
        overlap = fmadd(load_some(token->q + i, size - i), load_some(token->k + i, size - i), overlap);
    token->overlap = lane_sum(overlap);

    vec decay = splat(row_of(op->decay, row)[head]), beta = splat(row_of(op->beta, row)[head]);
    if (op->gate_bias) {
        decay = softplus(decay + op->gate_bias[head]) * op->gate_scale[head];
        beta = sigmoid(beta);
    }
    token->decay = exponential(decay)[0];
    token->beta = beta[0];
}

// One pass over a strip reads it for both the key and the query; the next, from the cache, updates it.
static void advance_strip(const delta_args *op, const delta_token *token, float *restrict strip, const float *v,
                          int columns, float *out) {
    const int size = op->key_size;
    const vec decay = splat(token->decay);
    vec recalled[STRIP_VECTORS] = {0}, answer[STRIP_VECTORS] = {0}, change[STRIP_VECTORS];
    for (int i = 0; i < size; i++) {
        UNROLLED for (int j = 0; j < STRIP_VECTORS; j++) {
            vec state = load(strip + i * STRIP + j * LANES);
            recalled[j] = fmadd(splat(token->k[i]), state, recalled[j]);
            answer[j] = fmadd(splat(token->q[i]), state, answer[j]);
        }
    }
    UNROLLED for (int j = 0; j < STRIP_VECTORS; j++) {
        const int left = columns - j * LANES;
        change[j] = (load_some(v + j * LANES, left) - decay * recalled[j]) * token->beta;
        store_some(out + j * LANES, (decay * answer[j] + change[j] * token->overlap) * op->scale, left);
    }
    for (int i = 0; i < size; i++) {
        UNROLLED for (int j = 0; j < STRIP_VECTORS; j++) {
            float *state = strip + i * STRIP + j * LANES;
            store(state, fmadd(splat(token->k[i]), change[j], decay * load(state)));
        }
    }
}

static void advance_head(const delta_args *op, const step *step, int row, int head) {
    const record *record = record_of(step, row);
    const int heads = op->beta.width, size = op->v.width / heads;
    const size_t floats = (size_t)ceil_div(size, STRIP) * STRIP * op->key_size;
    float *state = op->state + ((size_t)record->slot * heads + head) * floats, *out = row_of(op->out, row) + head * size;
    if (!record->position) memset(state, 0, floats * sizeof *state);

    delta_token token;
    prepare_token(op, row, head, &token);
    for (int i = 0; i < size; i += STRIP)
        advance_strip(op, &token, state + i * op->key_size, row_of(op->v, row) + head * size + i, size - i, out + i);
    if (op->out_norm.weight) normalize_row(out, &op->out_norm, out);
    for (int i = 0; op->out_gate.data && i < size; i += LANES) {
        vec gate = silu(load_some(row_of(op->out_gate, row) + head * size + i, size - i));
        store_some(out + i, load_some(out + i, size - i) * gate, size - i);
    }
}

static int count_heads(const void *args, const step *step) { return ((const delta_args *)args)->beta.width; }

static void delta_rule(const void *args, const step *step, int head) {
    for (int row = 0; row < step->rows; row++) advance_head(args, step, row, head);
}

EXPORT const kernel gr_convolve = {count_channel_runs, convolve};
EXPORT const kernel gr_delta_rule = {count_heads, delta_rule};
