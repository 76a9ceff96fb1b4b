// The choices that name each expert. Grid (experts).
//
// They are listed in any order: a result does not depend on its place in a tile.
#include "routing.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS) list_members(Step step, Routing routing, Members members) {
    __shared__ int next;
    const int expert = blockIdx.x, choices = routing.choices.width;
    const auto each_choice = [&](auto visit) {
        for (int number = threadIdx.x; number < step.rows * choices; number += THREADS)
            if (!is_idle(step, number / choices)) visit(number, expert_of(routing, number / choices, number % choices));
    };
    if (threadIdx.x == 0) next = 0;
    __syncthreads();

    int earlier = 0;
    each_choice([&](int, int chosen) { earlier += chosen < expert; });
    atomicAdd(&next, earlier);
    __syncthreads();
    each_choice([&](int number, int chosen) {
        if (chosen == expert) members.choices[atomicAdd(&next, 1)] = number;
    });
    __syncthreads();
    if (threadIdx.x == 0) members.starts[expert + 1] = next;  // the first start stays 0
}
