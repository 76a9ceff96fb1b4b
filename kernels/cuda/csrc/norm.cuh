// RMS and layer normalisation.
#include "common.cuh"

struct Norm {
    const float *weight;
    const float *bias;
    float epsilon;
    int size;
    int centered;
    int only_weighs;
};

// Before its weight and bias, a normalised number is (x - mean) * scale.
struct Moments {
    float mean, scale;
};

// By one warp. It takes two passes, since the squares about zero would lose a small variance.
DEVICE Moments moments_of(const float *run, const Norm &norm) {
    if (norm.only_weighs) return {0, 1};
    const int lane = threadIdx.x % WARP;
    float mean = 0, squares = 0;
    if (norm.centered) {
        UNROLLED_BY(8) for (int i = lane; i < norm.size; i += WARP) mean += run[i];
        mean = lane_sum(mean) / norm.size;
    }
    UNROLLED_BY(8) for (int i = lane; i < norm.size; i += WARP) squares += (run[i] - mean) * (run[i] - mean);
    return {mean, rsqrtf(lane_sum(squares) / norm.size + norm.epsilon)};
}

DEVICE float normalized(float x, int column, const Norm &norm, Moments moments) {
    return (x - moments.mean) * moments.scale * norm.weight[column] + (norm.bias ? norm.bias[column] : 0);
}
