// What the two attention kernels share: the keys that a row sees, and a softmax taken in parts.
// Constant: CAPPED.
#include "kv_cache.cuh"

constexpr float LOG2_E = 1.4426950408889634f;  // scores are kept in base 2, which the hardware has
constexpr float NO_SCORE = -1e30f;             // finite, so that a part without keys makes no NaN

struct Attention {
    View out;
    float scale;
    float softcap;
    int window;
    int sinks;
    int is_causal;
    const float *sink_scores;  // for each query head; may be null
};

// Both in base 2.
DEVICE float capped(float score, const Attention &op) {
    const float cap = op.softcap * LOG2_E;
    return CAPPED ? cap * tanhf(score * (1 / cap)) : score;
}

// The keys from `first` to `last`, less those that lie between the sinks and `oldest`.
struct KeyRange {
    int first, oldest, last;

    METHOD bool holds(int key, int sinks) const { return key >= first && key <= last && (key >= oldest || key < sinks); }
};

DEVICE KeyRange keys_seen(Step step, int row, Cache cache, const Attention &op) {
    if (cache.length) return {0, 0, cache.length - 1};
    const Row &own = row_at(step, row);
    return {own.first_key, max(own.first_key, own.position - op.window + 1), op.is_causal ? own.position : own.last_key};
}

// A range's keys, numbered without a gap.
struct Visible {
    int first, sinks, skipped, count;

    __device__ Visible(KeyRange range, int all_sinks)
        : first(range.first), sinks(max(0, all_sinks - first)), skipped(max(0, range.oldest - first - sinks)),
          count(range.last + 1 - first - skipped) {}

    __device__ int position(int index) const { return first + (index < sinks ? index : index + skipped); }
};

// One query's attention over some of its keys. `mass` and `sums` are relative to the score `top`.
struct Part {
    float top, mass, sums[STRIDE];
};

struct Merged {
    float top, mass, sum;
};

// Once every key is merged.
DEVICE float answer(Merged all, const Attention &op, int query_head) {
    return all.sum / (op.sink_scores ? all.mass + exp2f(op.sink_scores[query_head] * LOG2_E - all.top) : all.mass);
}

// One column over `count` parts that lie `stride` apart, always in the same order.
// Volatile, because other blocks may have written them.
template <int AT_ONCE> DEVICE Merged merge(const volatile Part *parts, int count, int stride, int column) {
    Merged all = {NO_SCORE, 0, 0};
    for (int first = 0; first < count; first += AT_ONCE) {
        Merged some[AT_ONCE];
        float top = all.top;
        UNROLLED for (int i = 0; i < AT_ONCE; i++) {
            const volatile Part &part = parts[min(first + i, count - 1) * stride];
            some[i] = {part.top, part.mass, part.sums[column]};
        }
        UNROLLED for (int i = 0; i < AT_ONCE; i++) top = fmaxf(top, some[i].top);
        const float kept = exp2f(all.top - top);
        all = {top, all.mass * kept, all.sum * kept};
        UNROLLED for (int i = 0; i < AT_ONCE; i++) {
            const float weight = first + i < count ? exp2f(some[i].top - top) : 0;
            all.mass += weight * some[i].mass;
            all.sum += weight * some[i].sum;
        }
    }
    return all;
}
