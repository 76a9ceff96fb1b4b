// Feed, Take, Sample and Score: the way of a token into a step and out of it. See draw.py.
#include "draw.h"
#include "row_tasks.h"

enum { MAX_ALTERNATIVES = 20 };

static int count_rows(const void *args, const step *step) { return step->rows; }

typedef struct {
    rows_view out;
    int_table history;
} feed_args;

static void feed(const void *args, const step *step, int task) {
    const feed_args *op = args;
    FOR_TASK_ROWS(row) {
        const row_record *own = row_at(step, row);
        const segment_record *segment = segment_of(step, row);
        int32_t *token = line_of(op->history, segment->lane) + own->position;
        *token = own->token == FED_BACK ? max(*token, 0) : own->token;
        memcpy(row_of(op->out, row), (float[]){*token, own->position, segment->is_supplied}, 3 * sizeof(float));
    }
}

typedef struct {
    rows_view x, out;
} take_args;

static void take(const void *args, const step *step, int task) {
    const take_args *op = args;
    FOR_TASK_ROWS(number) memcpy(row_of(op->out, number), row_of(op->x, want_at(step, number)->row), op->x.width * sizeof(float));
}

typedef struct {
    rows_view logits, out;
    int_table history, masks;
    const float *biases;  // [lanes][vocabulary]
    float *adjusted;      // [wanted][vocabulary]
    const int32_t *banned;
    int32_t banned_count;
} sample_args;

static bool is_penalised(const want_record *want) { return want->repetition != 1 || want->presence || want->frequency; }

// A token may come many times, so the penalties that count it once start from the model's own logit.
static void penalise(const want_record *want, const int32_t *tokens, int count, const float *logits, int size, float *adjusted) {
    for (int i = 0; i < count; i++) {
        if (tokens[i] >= size) continue;
        const float logit = logits[tokens[i]], scaled = logit > 0 ? logit / want->repetition : logit * want->repetition;
        adjusted[tokens[i]] = i >= want->answer_start ? scaled - want->presence : scaled;
    }
    for (int i = want->answer_start; i < count; i++)
        if (tokens[i] < size) adjusted[tokens[i]] -= want->frequency;
}

static void keep_allowed(const int32_t *mask, int size, float *logits) {
    for (int token = 0; token < size; token += LANES) {
        const uvec bits = ((uint32_t)mask[token / 32] >> token % 32) + (uvec){0};
        const ivec is_allowed = (bits >> (uvec)lane_numbers() & 1) != 0;
        store_some(logits + token, blend(is_allowed, load_some(logits + token, size - token), splat(-INFINITY)), size - token);
    }
}

static const float *adjust(const sample_args *op, const step *step, int number) {
    const want_record *want = want_at(step, number);
    const int size = op->logits.width, lane = segment_of(step, want->row)->lane, first = want->rivals_from;
    const float *logits = row_of(op->logits, number), *bias = op->biases + (size_t)lane * size;
    if (!(is_penalised(want) || want->has_bias || want->has_mask || op->banned_count || first || want->scores_adjusted)) return logits;

    float *adjusted = memcpy(op->adjusted + (size_t)number * size, logits, size * sizeof *logits);
    if (is_penalised(want)) penalise(want, line_of(op->history, lane), row_at(step, want->row)->position + 1, logits, size, adjusted);
    for (int i = 0; want->has_bias && i < size; i += LANES)
        store_some(adjusted + i, load_some(adjusted + i, size - i) + load_some(bias + i, size - i), size - i);
    if (want->has_mask) keep_allowed(line_of(op->masks, number), size, adjusted);
    for (int i = 0; i < op->banned_count; i++) adjusted[op->banned[i]] = -INFINITY;
    if (first && log_sum_exp(adjusted + first, size - first) > largest(adjusted, first))
        for (int i = 0; i < first; i++) adjusted[i] = -INFINITY;
    return adjusted;
}

static void sample(const void *args, const step *step, int number) {
    const sample_args *op = args;
    const want_record *want = want_at(step, number);
    const segment_record *segment = segment_of(step, want->row);
    const int token = gr_draw(adjust(op, step, number), op->logits.width, want->temperature, want->key, want->top_k, want->top_p, want->min_p);
    *row_of(op->out, number) = token;
    if (want->row == segment->first_row + segment->count - 1)
        line_of(op->history, segment->lane)[row_at(step, want->row)->position + 1] = token;
}

typedef struct {
    rows_view logits, drawn, out;
    const float *adjusted;
} score_args;

// The `count` largest logits in falling order, and their tokens. A tie goes to the lower token.
static void list_likeliest(const float *logits, int size, int count, float *tokens, float *values) {
    for (int i = 0; i < count; i++) tokens[i] = NO_TOKEN, values[i] = -INFINITY;
    for (int start = 0; count && start < size; start += LANES) {
        if (!any(load_or(logits + start, size - start, -INFINITY) > values[count - 1])) continue;
        for (int token = start; token < min(start + LANES, size); token++) {
            if (!(logits[token] > values[count - 1])) continue;
            int place = count - 1;
            for (; place && logits[token] > values[place - 1]; place--) tokens[place] = tokens[place - 1], values[place] = values[place - 1];
            tokens[place] = token, values[place] = logits[token];
        }
    }
}

static void score(const void *args, const step *step, int number) {
    const score_args *op = args;
    const want_record *want = want_at(step, number);
    float *pick = memset(row_of(op->out, number), 0, op->out.width * sizeof *pick);
    pick[0] = *row_of(op->drawn, number);
    const int scored = want->scored == NO_TOKEN ? (int)pick[0] : want->scored;
    if (want->alternatives < 0 || scored == NO_TOKEN) return;

    const float *logits = want->scores_adjusted ? op->adjusted + (size_t)number * op->logits.width : row_of(op->logits, number);
    const float total = log_sum_exp(logits, op->logits.width);
    float *tokens = pick + 2, *logprobs = tokens + MAX_ALTERNATIVES;
    pick[1] = fmaxf(logits[scored], -INFINITY) - total;
    list_likeliest(logits, op->logits.width, want->alternatives, tokens, logprobs);
    for (int i = 0; i < want->alternatives; i++) logprobs[i] = tokens[i] == NO_TOKEN ? 0 : logprobs[i] - total;
}

EXPORT const kernel gr_feed = {count_row_runs, feed};
EXPORT const kernel gr_take = {count_row_runs, take};
EXPORT const kernel gr_sample = {count_rows, sample};
EXPORT const kernel gr_score = {count_rows, score};
