// Reading and writing the page pool. Constants: Kv, HEAD, GROUP, PAGE_TOKENS.
//
// Keys and values are each [pages][heads][PAGE_TOKENS][STRIDE]. No kernel reads a place that was not
// written, so a fresh page may hold anything.
#include "norm.cuh"
#include "numbers.cuh"

constexpr int STRIDE = ceil_div(HEAD, 8) * 8;
constexpr int LANE_COLUMNS = ceil_div(STRIDE, WARP);

// With a `length`, each of the records' slots has a run of pages of its own.
struct Cache {
    void *keys;
    void *values;
    int heads;
    int length;
};

struct Rotary {
    const float *cos;
    const float *sin;
    int pairs;
    int interleaved;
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

// A lane's share of a head: columns lane, lane + 32 and so on, with zeros past HEAD.
struct HeadShare {
    float at[LANE_COLUMNS];
};

enum Role { KEY, VALUE, QUERY };

// One warp normalises and rotates one of the row's heads.
DEVICE HeadShare prepare_head(const Projections &from, Role role, int row, int head_number, int position) {
    const float *x = row_of(role == QUERY ? from.q : role == KEY ? from.k : from.v, row) + head_number * HEAD;
    const Norm norm = role == QUERY ? from.q_norm : role == KEY ? from.k_norm : Norm{};
    const Rotary rotary = role == VALUE ? Rotary{} : from.rotary;
    const int lane = threadIdx.x % WARP;
    const bool is_rms = norm.weight && !norm.centered && !norm.bias;
    const Moments moments = norm.weight && !is_rms ? moments_of(x, norm) : Moments{0, 1};
    const auto weighted = [&](int column) { return norm.weight ? normalized(x, column, norm, moments) : x[column]; };
    HeadShare head;
    float squares = 0;
    UNROLLED for (int i = 0; i < LANE_COLUMNS; i++) {
        const bool exists = i * WARP + lane < HEAD;
        const int column = min(i * WARP + lane, HEAD - 1);
        const bool rotates = column < 2 * rotary.pairs;
        const bool is_second = rotary.interleaved ? column % 2 : column >= rotary.pairs;
        const int distance = rotary.interleaved ? 1 : rotary.pairs;
        const int pair = rotary.interleaved ? column / 2 : column - is_second * rotary.pairs;
        const long long angle = (long long)position * rotary.pairs + pair;
        const float cos = rotates ? rotary.cos[angle] : 1, sin = rotates ? rotary.sin[angle] : 0;
        const float partner = weighted(!rotates ? column : is_second ? column - distance : column + distance);
        head.at[i] = exists ? weighted(column) * cos + partner * (is_second ? sin : -sin) : 0;
        squares += exists ? x[column] * x[column] : 0;
    }
    // Rotation is linear, so an RMS norm's scale can come last, when every load is already done.
    const float scale = is_rms ? rsqrtf(lane_sum(squares) / HEAD + norm.epsilon) : 1;
    UNROLLED for (int i = 0; i < LANE_COLUMNS; i++) head.at[i] *= scale;
    return head;
}

template <int WIDTH, class Number> DEVICE void store_head(Number *place, const HeadShare &head) {
    UNROLLED for (int i = 0; i < LANE_COLUMNS; i++)
        if (const int column = i * WARP + threadIdx.x % WARP; column < WIDTH) store(place + column, head.at[i]);
}

DEVICE void store_kv(Cache cache, Role role, long long offset, const HeadShare &head) {
    store_head<STRIDE>(static_cast<Kv *>(role == KEY ? cache.keys : cache.values) + offset, head);
}

// Zeros past the end of a head.
DEVICE Octet<Kv> load_kv(const void *pool, long long offset, int column) {
    return column < STRIDE ? load_octet(static_cast<const Kv *>(pool) + offset + column) : Octet<Kv>{};
}
