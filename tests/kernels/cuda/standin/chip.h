// What a kernel may ask of the emulated chip.
#pragma once

struct dim3 {
    unsigned x, y, z;
};
extern dim3 gridDim, blockDim, blockIdx, threadIdx;

// Blocks until all 32 lanes have come to the same `site`, then returns what each has brought.
struct Offer {
    unsigned words[12];
};
const Offer *meet_warp(const void *site, Offer offer);
void meet_block(const void *site);
unsigned lane_number();

// Each kernel's library exports one of these, as `entry`.
struct KernelEntry {
    void (*run)(const char *arguments);
    unsigned argument_bytes;
    unsigned long *shared_begin, *shared_end;  // the sanitizer pads each array to 32 bytes
};
