// Reading weights as packing.py lays them out. Constant: Weight.
//
// A matrix is a list of lines: the columns of a product, or the entries of a table. A lane loads a
// strip of a line at once. Four adjacent strips cover whole blocks of 32 numbers, and each has one
// octet of each block, so that the four lanes read adjacent inputs in every format.
#include "numbers.cuh"

constexpr int BLOCK = 32;

struct Matrix {
    const char *data;
    int line_bytes;
    int lines;
    int strips;
};

// A number is its step times its octet's scale.
template <class Number> struct StripOf {
    static constexpr int OCTETS = 1;
    static constexpr bool IS_SCALED = false, FITS_TF32 = sizeof(Number) == 2;
    Octet<Number> numbers;

    template <Reuse REUSE> DEVICE StripOf load(const char *line, int strip, int) {
        return {load_octet<REUSE>(reinterpret_cast<const Number *>(line) + 8 * strip)};
    }
    METHOD float step(int, int index) const { return numbers[index]; }
    METHOD float scale(int) const { return 1; }
};

template <int BITS> struct Code;

// A line holds its codes, then a float32 scale for each block, then a byte for each block's zero.
template <int BITS> struct StripOf<Code<BITS>> {
    static constexpr int OCTETS = 16 / BITS;
    static constexpr bool IS_SCALED = true, FITS_TF32 = false;
    struct alignas(4 * OCTETS) Scales {
        float of[OCTETS];
    };
    uint4 codes;
    Scales scales;
    unsigned zeros;

    template <Reuse REUSE> DEVICE StripOf load(const char *line, int strip, int strips) {
        const uint4 *codes = reinterpret_cast<const uint4 *>(line);
        const Scales *scales = reinterpret_cast<const Scales *>(codes + strips);
        const void *zeros = scales + strips / 4;
        return {load_wide<REUSE>(codes + strip), scales[strip / 4],
                BITS == 4 ? static_cast<const unsigned *>(zeros)[strip / 4] : static_cast<const unsigned short *>(zeros)[strip / 4]};
    }
    // 2^23 + the byte, exactly. One permutation is four times as fast as a conversion.
    DEVICE float lifted(unsigned word, int byte) { return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)); }
    METHOD float step(int octet, int index) const {
        const float code = BITS == 4 ? lifted(word_of(codes, octet) >> index % 2 * 4 & 0x0f0f0f0f, index / 2)
                                     : lifted(word_of(codes, 2 * octet + index / 4), index % 4);
        return code - lifted(zeros, octet);
    }
    METHOD float scale(int octet) const { return scales.of[octet]; }
};

using Strip = StripOf<Weight>;

DEVICE int depth_of(unsigned strip, int octet) { return (strip / 4 * Strip::OCTETS + octet) * BLOCK + strip % 4 * 8; }

// A place past the end is clamped and not skipped: without branches between them, the compiler puts
// all of a loop's loads in flight at once.
template <Reuse REUSE = AGAIN> DEVICE Strip load_strip(Matrix matrix, int line, int strip) {
    const char *start = matrix.data + (long long)min(line, matrix.lines - 1) * matrix.line_bytes;
    return Strip::load<REUSE>(start, min(strip, matrix.strips - 1), matrix.strips);
}
