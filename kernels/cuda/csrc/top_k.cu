// TopK. Grid (rows); a warp finds, rank by rank, the best bid under the one before.
#include "bid.cuh"

KERNEL(WARP) top_k(Step step, View x, View out) {
    const int row = blockIdx.x, count = out.width / 2;
    if (is_idle(step, row)) return;
    const auto score_at = [&](int column) { return fmaxf(row_of(x, row)[column], minus_infinity()); };  // NaN loses
    Bid above = ~Bid{0};
    for (int rank = 0; rank < count; rank++) {
        Bid best = 0;
        UNROLLED_BY(8) for (int column = threadIdx.x; column < x.width; column += WARP)
            if (const Bid bid = bid_of(score_at(column), column); bid < above) best = max(best, bid);
        above = best_in_warp(best);
        if (threadIdx.x == 0) row_of(out, row)[rank] = score_at(column_of(above)), row_of(out, row)[count + rank] = column_of(above);
    }
}
