// A score and its column, ordered as one integer: by score, then by the lower column. 0 is no bid.
#include "common.cuh"

using Bid = unsigned long long;

// An integer that rises with the number.
DEVICE unsigned rank_of(float score) {
    const unsigned bits = __float_as_uint(score == 0 ? 0 : score);  // -0 ties with 0
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float score_at(unsigned rank) { return __uint_as_float(rank >> 31 ? rank & ~(1u << 31) : ~rank); }
DEVICE Bid bid_of(float score, int column) { return (Bid)rank_of(score) << 32 | ~(unsigned)column; }
DEVICE int column_of(Bid bid) { return ~(unsigned)bid; }

DEVICE Bid best_in_warp(Bid bid) {
    UNROLLED for (int bit = 1; bit < WARP; bit *= 2) bid = max(bid, __shfl_xor_sync(ALL_LANES, bid, bit));
    return bid;
}
