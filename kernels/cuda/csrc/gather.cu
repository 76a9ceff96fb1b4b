// Gather. Grid (column groups, rows). Constant: Entry.
#include "numbers.cuh"

KERNEL(256) gather(Step step, View index, const Entry *table, int entries, View out) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (column >= out.width || is_idle(step, row)) return;
    const float wanted = *row_of(index, row);
    float value = __uint_as_float(0x7fc00000);  // NaN
    if (wanted >= -entries && wanted < entries) {
        const long long entry = (int)wanted;
        value = widen(table[(entry < 0 ? entry + entries : entry) * out.width + column]);
    }
    row_of(out, row)[column] = value;
}
