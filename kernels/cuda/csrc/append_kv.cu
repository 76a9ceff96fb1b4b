// AppendKV. Grid (rows, head groups); a warp takes one head of q, k or v.
#include "kv_cache.cuh"

constexpr int WARPS = 4;

KERNEL(WARPS * WARP) append_kv(Step step, Projections from, Cache cache, View out) {
    const int row = blockIdx.x, head = blockIdx.y * WARPS + threadIdx.x / WARP, queries = cache.heads * GROUP;
    if (is_idle(step, row)) return;
    if (head < queries)
        store_head<HEAD>(row_of(out, row) + head * HEAD, prepare_query(step, from, row, head));
    else if (const int half = head - queries; half < 2 * cache.heads)
        append_head(step, from, cache, row, half / 2, half % 2);
}
