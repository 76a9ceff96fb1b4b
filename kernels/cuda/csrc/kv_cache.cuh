// Reading and writing the page pool. Constants: Kv, GROUP, PAGE_TOKENS.
//
// Keys and values are each [pages][heads][PAGE_TOKENS][STRIDE]. No kernel reads a place that was not
// written, so a fresh page may hold anything.
#include "head.cuh"

// With a `length`, each of the records' slots has a run of pages of its own.
struct Cache {
    void *keys;
    void *values;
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

struct Pages {
    const int *table;
    int first;

    METHOD int operator[](int index) const { return table ? table[index] : first + index; }
};

DEVICE Pages pages_of(Step step, int row, Cache cache) {
    const Record &record = record_of(step, row);
    if (cache.length) return {nullptr, record.slot * ceil_div(cache.length, PAGE_TOKENS)};
    return {&record_of(step, record.owner).first_page, 0};
}

DEVICE long long offset_of(Cache cache, Pages pages, int head, unsigned position) {
    return (((long long)pages[position / PAGE_TOKENS] * cache.heads + head) * PAGE_TOKENS + position % PAGE_TOKENS) * STRIDE;
}

enum Role { KEY, VALUE, QUERY };

DEVICE HeadShare prepare_head(const Projections &from, Role role, int row, int head, int position) {
    const float *x = row_of(role == QUERY ? from.q : role == KEY ? from.k : from.v, row) + head * HEAD;
    const Norm norm = role == QUERY ? from.q_norm : role == KEY ? from.k_norm : Norm{};
    Rotary rotary = role == VALUE ? Rotary{} : from.rotary;
    const long long first_angle = (long long)position * rotary.pairs;
    rotary.cos += first_angle, rotary.sin += first_angle;
    return rotated(x, norm, rotary);
}

DEVICE void store_kv(Cache cache, Role role, long long offset, const HeadShare &head) {
    store_head<STRIDE>(static_cast<Kv *>(role == KEY ? cache.keys : cache.values) + offset, head);
}

// Zeros past the end of a head.
DEVICE Octet<Kv> load_kv(const void *pool, long long offset, int column) {
    return column < STRIDE ? load_octet(static_cast<const Kv *>(pool) + offset + column) : Octet<Kv>{};
}
