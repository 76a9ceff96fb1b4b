// Reading and writing the page pool. Constants: Kv, GROUP, PAGE_TOKENS.
//
// Keys and values are each [pages][heads][PAGE_TOKENS][KV_LINE]. No kernel reads a place that was not
// written, so a fresh page may hold anything.
#include "head.cuh"

// A line of these is STRIDE signed codes, then a float scale for each WARP of them.
struct ScaledByte {
    signed char code;
};

constexpr int KV_LINE = sizeof(Kv) == 1 ? STRIDE + ceil_div(LANE_COLUMNS, 2) * 8 : STRIDE;

template <> struct Octet<ScaledByte> {
    unsigned long long codes;
    float scale;

    METHOD float operator[](int index) const { return scale * (signed char)(codes >> 8 * index); }
};

template <class Number> DEVICE Octet<Number> load_from_line(const Number *line, int column) {
    if constexpr (sizeof(Number) == 1)
        return {*reinterpret_cast<const unsigned long long *>(line + column), reinterpret_cast<const float *>(line + STRIDE)[column / WARP]};
    else
        return load_octet(line + column);
}

template <class Number> DEVICE void store_line(Number *line, const HeadShare &head) {
    if constexpr (sizeof(Number) == 1) {
        UNROLLED for (int i = 0; i < LANE_COLUMNS; i++) {
            const int column = i * WARP + threadIdx.x % WARP;
            const float scale = lane_max(fabsf(head.at[i])) / 127, check = lane_sum(0 * head.at[i]);  // NaN if any is
            if (column < STRIDE) line[column].code = scale > 0 && check == 0 ? (int)rint(head.at[i] / scale) : 0;
            if (column == i * WARP) reinterpret_cast<float *>(line + STRIDE)[i] = scale + check;
        }
    } else {
        store_head<STRIDE>(line, head);
    }
}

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
    return (((long long)pages[position / PAGE_TOKENS] * cache.heads + head) * PAGE_TOKENS + position % PAGE_TOKENS) * KV_LINE;
}

enum Role { KEY, VALUE, QUERY };

DEVICE HeadShare prepare_head(const Projections &from, Role role, int row, int head) {
    const float *x = row_of(role == QUERY ? from.q : role == KEY ? from.k : from.v, row) + head * HEAD;
    const Norm norm = role == QUERY ? from.q_norm : role == KEY ? from.k_norm : Norm{};
    return rotated(x, norm, role == VALUE ? Rotary{} : from.rotary, row);
}

DEVICE void store_kv(Cache cache, Role role, long long offset, const HeadShare &head) {
    store_line(static_cast<Kv *>(role == KEY ? cache.keys : cache.values) + offset, head);
}

// Zeros past the end of a head.
DEVICE Octet<Kv> load_kv(const void *pool, long long offset, int column) {
    return column < STRIDE ? load_from_line(static_cast<const Kv *>(pool) + offset, column) : Octet<Kv>{};
}

// The same as float16 in shared memory, where it is whole after `await_copies`.
DEVICE void stage_kv(uint4 *place, const void *pool, long long offset, int column) {
    if (column >= STRIDE) {
        *place = {};
    } else if constexpr (sizeof(Kv) == 1) {
        const Octet<Kv> x = load_kv(pool, offset, column);
        *place = {to_halves(x[0], x[1]), to_halves(x[2], x[3]), to_halves(x[4], x[5]), to_halves(x[6], x[7])};
    } else {
        start_copy(place, reinterpret_cast<const uint4 *>(static_cast<const Kv *>(pool) + offset + column));
    }
}
