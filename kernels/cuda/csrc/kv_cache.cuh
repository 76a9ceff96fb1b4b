// Reading and writing the page pool. Constants: Kv, GROUP, PAGE_TOKENS.
//
// Keys and values are each [pages][heads][PAGE_TOKENS][STRIDE]. No kernel reads a place that was not
// written, so a fresh page may hold anything.
#include "head.cuh"

// With a `length` it is cross KV, which every row sees whole.
struct Cache {
    void *keys;
    void *values;
    Table tables;
    int heads;
    int length;
};

// The projections of a step's rows, and what is still to be done to them.
struct Projections {
    View q;
    View k;
    View v;
    Norm q_norm;
    Norm k_norm;
    Rotary rotary;
};

using Pages = const int *;

DEVICE Pages pages_of(Step step, int row, Cache cache) { return line_of(cache.tables, segment_of(step, row).lane); }

DEVICE long long offset_of(Cache cache, Pages pages, int head, unsigned position) {
    return (((long long)pages[position / PAGE_TOKENS] * cache.heads + head) * PAGE_TOKENS + position % PAGE_TOKENS) * STRIDE;
}

enum Role { KEY, VALUE, QUERY };

DEVICE HeadShare prepare_head(const Projections &from, Role role, int row, int head) {
    const float *x = row_of(role == QUERY ? from.q : role == KEY ? from.k : from.v, row) + head * HEAD;
    const Norm norm = role == QUERY ? from.q_norm : role == KEY ? from.k_norm : Norm{};
    return rotated(x, norm, role == VALUE ? Rotary{} : from.rotary, row);
}

DEVICE void store_kv(Cache cache, Role role, long long offset, const HeadShare &head) {
    store_head<STRIDE>(static_cast<Kv *>(role == KEY ? cache.keys : cache.values) + offset, head);
}

// Zeros past the end of a head.
DEVICE Octet<Kv> load_kv(const void *pool, long long offset, int column) {
    return column < STRIDE ? load_octet(static_cast<const Kv *>(pool) + offset + column) : Octet<Kv>{};
}

// The same as float16 in shared memory, where it is whole after `await_copies`.
DEVICE void stage_kv(uint4 *place, const void *pool, long long offset, int column) {
    if (column < STRIDE)
        start_copy(place, reinterpret_cast<const uint4 *>(static_cast<const Kv *>(pool) + offset + column));
    else
        *place = {};
}
