// Rows of x as tensor cores take them: normalised, rounded, and padded with zeros to whole slabs.
#include "common.cuh"

struct Narrowed {
    char *data;
    float *scales;  // what each row's sums must be multiplied by
    int line_bytes;
};

DEVICE char *line_of(Narrowed x, int line) { return x.data + (long long)line * x.line_bytes; }
