// Gather. Grid (rows, strip groups, indices); a thread widens one strip.
#include "matrix.cuh"

KERNEL(128) gather(Step step, View index, Matrix table, View out) {
    const int strip = blockIdx.y * blockDim.x + threadIdx.x, row = blockIdx.x;
    if (strip >= table.strips || is_idle(step, row)) return;
    const int width = out.width / index.width;
    const float wanted = row_of(index, row)[blockIdx.z], nan = __uint_as_float(0x7fc00000);
    const bool exists = wanted >= -table.lines && wanted < table.lines;
    const int entry = exists ? (int)wanted : 0;
    const Strip numbers = load_strip(table, entry < 0 ? entry + table.lines : entry, strip);
    UNROLLED for (int o = 0; o < Strip::OCTETS; o++)
        UNROLLED for (int i = 0; i < 8; i++)
            if (const int column = depth_of(strip, o) + i; column < width)
                row_of(out, row)[blockIdx.z * width + column] = exists ? numbers.step(o, i) * numbers.scale(o) : nan;
}
