// A product's adapters, as low_rank.py lays them out. Constants: Weight, ROWS.
//
// A block has ROWS rows. It reads the factors once for each run of them that has one adapter.
#include "numbers.cuh"

constexpr int STRIP = 16;

struct Strip {
    long long at;
    int first, depth;
    float scale;
};

struct LowRank {
    const char *packed;
    View low;  // LowRank's result, whose last column is the row's adapter
    int strips;
};

DEVICE const Strip &strip_of(const LowRank &adapters, int adapter, int number) {
    return reinterpret_cast<const Strip *>(adapters.packed)[(long long)adapter * adapters.strips + number];
}

DEVICE const Weight *numbers_of(const LowRank &adapters, const Strip &strip) {
    return reinterpret_cast<const Weight *>(adapters.packed + strip.at);
}

DEVICE int adapter_of(Step step, int row) {
    return is_idle(step, row) ? 0 : segment_of(step, step.is_in_head ? want_at(step, row).row : row).adapter;
}

// Calls `multiply(adapter, first row, count)` for each of the block's runs.
template <class Multiply> DEVICE void for_each_run(Step step, Multiply multiply) {
    const int start = blockIdx.x * ROWS, end = min(start + ROWS, step.rows);
    for (int first = start, count; first < end; first += count) {
        const int adapter = adapter_of(step, first);
        for (count = 1; first + count < end && adapter_of(step, first + count) == adapter;) count++;
        multiply(adapter, first, count);
    }
}
