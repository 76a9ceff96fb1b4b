// Sample, as draw.py defines it. Every block adjusts its part of the logits and bids for the draw.
// Only a row with a filter or with rivals needs more, which the last block does. See logits.cuh.
#include "logits.cuh"

// `banned` and each mask have a bit for each token. `best_bids` and `tickets` are left zero.
struct Sampling {
    View logits;
    View adjusted;
    View biases;
    View out;
    Table history;
    Table masks;
    const unsigned *banned;
    float *summaries;
    unsigned long long *best_bids;
    unsigned *tickets;
};

DEVICE unsigned scramble(unsigned bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

DEVICE Bid noisy_bid(const Want &want, float logit, unsigned token) {
    if (want.temperature == 0) return bid_of(logit, token);
    const unsigned bits = scramble(scramble(token ^ (unsigned)want.key) + (unsigned)(want.key >> 32));
    const float uniform = fminf(((float)(bits >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
    return bid_of(logit + want.temperature * -logf(-log1pf(-uniform)), token);
}

DEVICE void penalise(const Want &want, const int *tokens, int count, float (&own)[THREAD_TOKENS]) {
    __shared__ unsigned uses[PART];  // twice the count in the answer, plus one if the prompt has it
    for (int place = threadIdx.x; place < PART; place += THREADS) uses[place] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += THREADS) {
        const unsigned place = tokens[i] - blockIdx.x * PART;
        if (place >= PART) continue;
        if (i < want.answer_start)
            atomicOr(uses + place, 1u);
        else
            atomicAdd(uses + place, 2u);
    }
    __syncthreads();
    UNROLLED for (int i = 0; i < THREAD_TOKENS; i++) {
        const unsigned used = uses[token_in(threadIdx.x / WARP, i)];
        if (used) own[i] = own[i] > 0 ? own[i] / want.repetition : own[i] * want.repetition;
        if (used / 2) own[i] -= want.presence + want.frequency * (used / 2);
    }
}

DEVICE void adjust(Step step, const Sampling &op, const Want &want, float (&own)[THREAD_TOKENS]) {
    const int lane = segment_of(step, want.row).lane;
    if (want.repetition != 1 || want.presence != 0 || want.frequency != 0)
        penalise(want, line_of(op.history, lane), row_at(step, want.row).position + 1, own);
    UNROLLED for (int i = 0; i < THREAD_TOKENS; i++) {
        const int token = min(token_in(own_run(), i), op.logits.width - 1);
        const unsigned allowed = want.has_mask ? line_of(op.masks, blockIdx.y)[token / 32] : ~0u;
        if (want.has_bias) own[i] += row_of(op.biases, lane)[token];
        if (!((allowed & ~op.banned[token / 32]) >> token % 32 & 1 && own[i] >= LOWEST)) own[i] = minus_infinity();
    }
}

// If the tokens from `first` on together outweigh each one before them, only they stay.
DEVICE void settle_rivals(const Logits &logits, int first) {
    const float top = logits.top();
    float theirs = 0, best_other = 0;
    logits.each_from(LOWEST, [&](float logit, int token) {
        if (token >= first)
            theirs += expf(logit - top);
        else
            best_other = fmaxf(best_other, expf(logit - top));
    });
    theirs = block_sum(theirs);
    if (!(theirs > block_max(best_other))) return;
    for (int run = threadIdx.x / WARP; run * RUN < first; run += WARPS) {
        float own[THREAD_TOKENS];
        logits.load(run, own);
        UNROLLED for (int i = 0; i < THREAD_TOKENS; i++)
            if (token_in(run, i) < first) logits.values[token_in(run, i)] = own[i] = minus_infinity();
        logits.summarise(run, own);
    }
    __syncthreads();
}

// `best` is the winner without filters, which stands if it passes them.
DEVICE Bid filtered(const Logits &logits, const Want &want, Bid best) {
    const float top = logits.top();
    float floor = LOWEST;
    if (want.temperature > 0 && want.top_k > 0 && want.top_k < logits.size) {
        const float bound = logits.floor_for(want.top_k);
        floor = kth_largest(want.top_k, [&](auto visit) { logits.each_from(bound, visit); });
    }
    const bool has_nucleus = want.temperature > 0 && want.top_p < 1;
    const float nucleus = has_nucleus ? want.top_p * logits.mass_from(floor, top) : 0;
    if (want.temperature > 0 && want.min_p > 0) floor = fmaxf(floor, top + want.temperature * logf(want.min_p));

    // A winner that lies in the nucleus is the nucleus's winner. One that does not raises the floor.
    for (;;) {
        if (!(logits.values[column_of(best)] >= floor)) {
            best = 0;
            logits.each_from(floor, [&](float logit, int token) { best = max(best, noisy_bid(want, logit, token)); });
            best = best_in_block(best);
        }
        if (!best || !has_nucleus) return best;
        const float logit = logits.values[column_of(best)];
        floor = logit == 0 ? 0x1p-126f : score_at(rank_of(logit) + 1);  // the next number; subnormals count as 0
        if (logit == top || logits.mass_from(floor, top) < nucleus) return best;
    }
}

KERNEL(THREADS, 1) sample(Step step, Sampling op) {
    const int number = blockIdx.y;
    if (is_idle(step, number)) return;
    const Want want = want_at(step, number);
    const bool has_filter = want.temperature > 0 && (want.top_k > 0 || want.top_p < 1 || want.min_p > 0);
    const bool looks_again = has_filter || want.rivals_from;
    const Logits logits(op.adjusted, op.summaries, fminf(1 / want.temperature, 0x1p127f));

    float own[THREAD_TOKENS];
    Logits(op.logits, op.summaries, 1).load(own_run(), own);
    adjust(step, op, want, own);
    Bid best = 0;
    UNROLLED for (int i = 0; i < THREAD_TOKENS; i++) {
        const int token = token_in(own_run(), i);
        if (own[i] >= LOWEST) best = max(best, noisy_bid(want, own[i], token));
        if ((looks_again || want.scores_adjusted) && token < logits.size) logits.values[token] = own[i];
    }
    best = best_in_warp(best);
    if (threadIdx.x % WARP == 0) atomicMax(op.best_bids + number, best);
    if (looks_again) logits.summarise(own_run(), own);
    if (!is_last_to_arrive(op.tickets + number, gridDim.x)) return;

    best = threadIdx.x == 0 ? atomicExch(op.best_bids + number, Bid{0}) : 0;
    if (looks_again && (best = best_in_block(best))) {
        if (want.rivals_from) settle_rivals(logits, want.rivals_from);
        best = filtered(logits, want, best);
    }
    if (threadIdx.x) return;
    const int token = best ? column_of(best) : NO_TOKEN;
    const Segment &segment = segment_of(step, want.row);
    *row_of(op.out, number) = token;
    if (want.row == segment.first_row + segment.count - 1) line_of(op.history, segment.lane)[row_at(step, want.row).position + 1] = token;
}
