// The stored number formats. Arithmetic is always on float32.
#include "common.cuh"

struct Float16 {
    unsigned short bits;
};

struct BFloat16 {
    unsigned short bits;
};

DEVICE float widen(float value) { return value; }
DEVICE float widen(Float16 value) { return from_half(value.bits); }
DEVICE float widen(BFloat16 value) { return __uint_as_float((unsigned)value.bits << 16); }

DEVICE void store(float *place, float value) { *place = value; }
DEVICE void store(Float16 *place, float value) { place->bits = to_half(value); }

DEVICE unsigned word_of(uint4 four, int word) { return word == 0 ? four.x : word == 1 ? four.y : word == 2 ? four.z : four.w; }

// Eight adjacent numbers as they lie in memory: one 16-byte load, or two for float32.
template <class Number> struct Octet {
    static constexpr int LOADS = sizeof(Number) / 2;
    uint4 loaded[LOADS];

    METHOD float operator[](int index) const {
        const int word = index * sizeof(Number) / 4;
        const unsigned bits = word_of(loaded[word / 4], word % 4);
        if constexpr (sizeof(Number) == 4)
            return __uint_as_float(bits);
        else
            return widen(Number{(unsigned short)(index % 2 ? bits >> 16 : bits)});
    }
};

// ONCE marks the lines as the first to evict, so that passing weights leave KV in the L2 cache.
enum Reuse { ONCE, AGAIN };

template <Reuse REUSE> DEVICE uint4 load_wide(const uint4 *source) { return REUSE == ONCE ? __ldcs(source) : *source; }

template <Reuse REUSE = AGAIN, class Number> DEVICE Octet<Number> load_octet(const Number *first) {
    const uint4 *source = reinterpret_cast<const uint4 *>(first);
    Octet<Number> octet;
    UNROLLED for (int i = 0; i < octet.LOADS; i++) octet.loaded[i] = load_wide<REUSE>(source + i);
    return octet;
}
