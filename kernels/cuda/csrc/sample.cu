// Sample: Gumbel-max, as draw.py defines it. Grid (parts of the vocabulary, rows).
#include "bid.cuh"

constexpr int THREADS = 256;
constexpr int THREAD_TOKENS = 8;
constexpr int NO_TOKEN = -1;

DEVICE unsigned scramble(unsigned bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

DEVICE float gumbel_noise(unsigned token, unsigned long long key) {
    const unsigned bits = scramble(scramble(token ^ (unsigned)key) + (unsigned)(key >> 32));
    const float uniform = fminf(((float)(bits >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
    return -logf(-log1pf(-uniform));
}

// `banned` has a bit for each token. `best_bids` and `tickets` are left as they were found: zero.
KERNEL(THREADS) sample(Step step, View logits, const unsigned *banned, View out, unsigned long long *best_bids, unsigned *tickets) {
    const int row = blockIdx.y, first = blockIdx.x * THREADS * THREAD_TOKENS + threadIdx.x;
    if (is_idle(step, row)) return;
    const Record &record = record_of(step, row);

    float scores[THREAD_TOKENS];
    UNROLLED for (int i = 0; i < THREAD_TOKENS; i++) {
        const int token = min(first + i * THREADS, logits.width - 1);
        const float logit = row_of(logits, row)[token];
        scores[i] = banned[token / 32] >> token % 32 & 1 ? minus_infinity() : logit;
    }
    Bid best = 0;
    UNROLLED for (int i = 0; i < THREAD_TOKENS; i++) {
        const int token = first + i * THREADS;
        if (token >= logits.width || !(scores[i] > minus_infinity())) continue;
        const float noise = record.temperature > 0 ? record.temperature * gumbel_noise(token, record.key) : 0;
        best = max(best, bid_of(scores[i] + noise, token));
    }
    best = best_in_warp(best);
    if (threadIdx.x % WARP == 0) atomicMax(best_bids + row, best);

    if (is_last_to_arrive(tickets + row, gridDim.x) && threadIdx.x == 0) {
        const Bid winner = atomicExch(best_bids + row, Bid{0});
        *row_of(out, row) = winner ? column_of(winner) : NO_TOKEN;
    }
}
