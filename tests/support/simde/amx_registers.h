// The AMX instructions that the kernels use, in plain C. Like the processor, they refuse registers that have no shape.
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    int lines;
    union {
        int8_t bytes[16][64];
        uint16_t halves[16][32];
        uint32_t integers[16][16];
        float floats[16][16];
    };
} amx_register;

// One set for each thread, whichever source file asks.
__attribute__((weak)) _Thread_local amx_register amx_registers[8];

static inline amx_register *shaped(int number) {
    assert(amx_registers[number].lines);
    return &amx_registers[number];
}

static inline void _tile_release(void) { memset(amx_registers, 0, sizeof amx_registers); }
static inline void _tile_zero(int number) { memset(shaped(number)->bytes, 0, 16 * 64); }

static inline void _tile_loadconfig(const void *shapes) {
    _tile_release();
    for (int i = 0; i < 8; i++) amx_registers[i].lines = ((const uint8_t *)shapes)[48 + i];
}

static inline void _tile_loadd(int number, const void *from, size_t stride) {
    amx_register *to = shaped(number);
    for (int line = 0; line < to->lines; line++) memcpy(to->bytes[line], (const char *)from + line * stride, 64);
}
#define _tile_stream_loadd _tile_loadd

static inline void _tile_stored(int number, void *to, size_t stride) {
    const amx_register *from = shaped(number);
    for (int line = 0; line < from->lines; line++) memcpy((char *)to + line * stride, from->bytes[line], 64);
}

static inline void _tile_dpbsud(int sums, int left, int right) {
    amx_register *c = shaped(sums), *a = shaped(left), *b = shaped(right);
    for (int row = 0; row < c->lines; row++)
        for (int depth = 0; depth < 64; depth++)
            for (int column = 0; column < 16; column++)
                c->integers[row][column] += a->bytes[row][depth] * (uint8_t)b->bytes[depth / 4][4 * column + depth % 4];
}

static inline float widened_half(uint32_t half) { return (union { uint32_t bits; float number; }){half << 16}.number; }

static inline void _tile_dpbf16ps(int sums, int left, int right) {
    amx_register *c = shaped(sums), *a = shaped(left), *b = shaped(right);
    for (int row = 0; row < c->lines; row++)
        for (int depth = 0; depth < 32; depth++)
            for (int column = 0; column < 16; column++)
                c->floats[row][column] += widened_half(a->halves[row][depth]) * widened_half(b->halves[depth / 2][2 * column + depth % 2]);
}
