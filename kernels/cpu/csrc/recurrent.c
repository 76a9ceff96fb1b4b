// Convolve and DeltaRule. Both take a segment's rows one by one, so chunks change no bit.
#include "vector_math.h"

enum { TASK_CHANNELS = 1024, STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    rows_view x, out;
    const float *weight;  // [taps][channels], oldest first
    const float *bias;    // may be null
    float *state;         // [blocks][taps - 1][channels], oldest first
    int32_t taps, silu;
} convolve_args;

static int count_channel_runs(const void *args, const step *step) {
    return ceil_div(((const convolve_args *)args)->x.width, TASK_CHANNELS);
}

// What a tap of `row` meets: a row of its segment, one of the state before that, or null for zeros.
static const float *under_tap(const convolve_args *op, const step *step, int row, int tap) {
    const segment_record *segment = segment_of(step, row);
    const int kept = op->taps - 1, source = row - kept + tap, in_state = source - segment->first_row + kept;
    if (source >= segment->first_row) return row_of(op->x, source);
    return segment->state == NO_BLOCK ? NULL : op->state + ((size_t)segment->state * kept + in_state) * op->x.width;
}

static void convolve(const void *args, const step *step, int task) {
    const convolve_args *op = args;
    const int width = op->x.width, kept = op->taps - 1, first = task * TASK_CHANNELS, end = min(width, first + TASK_CHANNELS);
    for (int row = 0; row < step->rows; row++) {
        const int block = row_at(step, row)->state;
        float *out = row_of(op->out, row);
        for (int tap = 0; tap <= kept; tap++) {
            const float *x = under_tap(op, step, row, tap), *weight = op->weight + (size_t)tap * width;
            const float *sum = tap ? out : op->bias;
            float *state = tap && block != NO_BLOCK ? op->state + ((size_t)block * kept + tap - 1) * width : NULL;
            for (int i = first; i < end; i += LANES) {
                const int left = width - i;
                const vec value = x ? load_some(x + i, left) : (vec){0};
                const vec y = fmadd(value, load_some(weight + i, left), sum ? load_some(sum + i, left) : (vec){0});
                store_some(out + i, tap == kept && op->silu ? silu(y) : y, left);
                if (state) store_some(state + i, value, left);
            }
        }
    }
}

typedef struct {
    rows_view q, k, v, decay, beta, out_gate, out;  // out_gate.data may be null
    row_norm q_norm, k_norm, out_norm;
    const float *gate_bias, *gate_scale;  // null when decay and beta come ready
    float *state;                         // [blocks][heads][strips][key_size][STRIP]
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

// One pass over a strip reads it for both the key and the query; the next, from the cache, writes it anew.
static void advance_strip(const delta_args *op, const delta_token *token, const float *strip, float *next, const float *v,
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
            const int place = i * STRIP + j * LANES;
            store(next + place, fmadd(splat(token->k[i]), change[j], decay * load(strip + place)));
        }
    }
}

static void advance_head(const delta_args *op, int row, int head, const float *state, float *next) {
    const int size = op->v.width / op->beta.width;
    float *out = row_of(op->out, row) + head * size;
    delta_token token;
    prepare_token(op, row, head, &token);
    for (int i = 0; i < size; i += STRIP) {
        const int strip = i * op->key_size;
        advance_strip(op, &token, state + strip, next + strip, row_of(op->v, row) + head * size + i, size - i, out + i);
    }
    if (op->out_norm.weight) normalize_row(out, &op->out_norm, out);
    for (int i = 0; op->out_gate.data && i < size; i += LANES) {
        vec gate = silu(load_some(row_of(op->out_gate, row) + head * size + i, size - i));
        store_some(out + i, load_some(out + i, size - i) * gate, size - i);
    }
}

static int count_heads(const void *args, const step *step) { return ((const delta_args *)args)->beta.width * step->segments; }

// Rows work in the block of the next row that names one. A segment's last row always does.
static void delta_rule(const void *args, const step *step, int task) {
    const delta_args *op = args;
    const int heads = op->beta.width, head = task % heads;
    const segment_record *segment = segment_at(step, task / heads);
    const size_t floats = (size_t)ceil_div(op->v.width / heads, STRIP) * STRIP * op->key_size;
    float *const blocks = op->state + head * floats;
    const float *state = segment->state == NO_BLOCK ? NULL : blocks + (size_t)segment->state * heads * floats;

    for (int row = segment->first_row, keeper = row; row < segment->first_row + segment->count; row++) {
        while (keeper < row || row_at(step, keeper)->state == NO_BLOCK) keeper++;
        float *next = blocks + (size_t)row_at(step, keeper)->state * heads * floats;
        advance_head(op, row, head, state ? state : memset(next, 0, floats * sizeof *next), next);
        state = next;
    }
}

EXPORT const kernel gr_convolve = {count_channel_runs, convolve};
EXPORT const kernel gr_delta_rule = {count_heads, delta_rule};
