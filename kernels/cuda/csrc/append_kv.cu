// AppendKV. Grid (rows, head groups); a warp takes one head of k, v or q.
#include "kv_cache.cuh"

constexpr int WARPS = 4;

KERNEL(WARPS * WARP, 1) append_kv(Step step, Projections from, Cache cache, View out) {
    const int row = blockIdx.x, job = blockIdx.y * WARPS + threadIdx.x / WARP;
    if (is_idle(step, row) || job >= cache.heads * (2 + GROUP)) return;
    const Role role = Role(min(job / cache.heads, (int)QUERY));
    const int head = job - role * cache.heads, position = row_at(step, row).position;
    const HeadShare share = prepare_head(from, role, row, head);
    if (role == QUERY)
        store_head<HEAD>(row_of(out, row) + head * HEAD, share);
    else
        store_kv(cache, role, offset_of(cache, pages_of(step, row, cache), head, position), share);
}
