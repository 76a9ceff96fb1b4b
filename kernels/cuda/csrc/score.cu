// Score, as draw.py's pick_of defines it. See logits.cuh. `tickets` is left zero.
#include "logits.cuh"

constexpr int MAX_ALTERNATIVES = 20;

KERNEL(THREADS) score(Step step, View raw, View adjusted, View drawn, View out, float *summaries, unsigned *tickets) {
    const int number = blockIdx.y;
    if (is_idle(step, number)) return;
    const Want &want = want_at(step, number);
    const int token = *row_of(drawn, number), scored = want.scored == NO_TOKEN ? token : want.scored;
    float *pick = row_of(out, number);
    if (blockIdx.x == 0 && threadIdx.x < out.width) pick[threadIdx.x] = threadIdx.x ? 0 : token;
    if (want.alternatives < 0 || scored == NO_TOKEN) return;

    const Logits logits(want.scores_adjusted ? adjusted : raw, summaries, 1);
    float own[THREAD_TOKENS];
    logits.load(own_run(), own);
    logits.summarise(own_run(), own);
    if (!is_last_to_arrive(tickets + number, gridDim.x)) return;

    const float top = logits.top(), total = top + logf(logits.mass_from(LOWEST, top));
    if (threadIdx.x == 0) pick[1] = fmaxf(logits.values[scored], minus_infinity()) - total;
    const float floor = want.alternatives ? logits.floor_for(want.alternatives) : LOWEST;
    Bid last = ~Bid{0};
    for (int place = 0; place < want.alternatives; place++) {
        Bid best = 0;
        logits.each_from(floor, [&](float logit, int column) {
            if (const Bid bid = bid_of(logit, column); bid < last) best = max(best, bid);
        });
        last = best_in_block(best);
        if (threadIdx.x) continue;
        pick[2 + place] = last ? column_of(last) : NO_TOKEN;
        pick[2 + MAX_ALTERNATIVES + place] = last ? score_at(last >> 32) - total : 0;
    }
}
