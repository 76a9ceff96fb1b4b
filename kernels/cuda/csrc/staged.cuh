// A product on tensor cores, staged through shared memory. Constants: ROW_WARPS, ROW_TILES, LINE_TILES.
//
// A warp computes ROW_TILES x 16 rows by LINE_TILES x 8 lines, and a block has ROW_WARPS by four warps.
// A stage holds a slab of the depth: 64 bytes of each line, still packed, and the x that they meet.
// While one is multiplied, all the others are on their way.
#include "linear.cuh"
#include "narrowed.cuh"

constexpr int LINE_WARPS = 4;
constexpr int THREADS = ROW_WARPS * LINE_WARPS * WARP;
constexpr int TILE_ROWS = ROW_WARPS * ROW_TILES * 16;
constexpr int TILE_LINES = LINE_WARPS * LINE_TILES * 8;
constexpr int TILE_PAIRS = TILE_LINES / 2;
constexpr int COPIERS = THREADS / 4;  // four threads copy 64 bytes

DEVICE void mma(Float16, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mma_halves(c, a, b0, b1); }
DEVICE void mma(BFloat16, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mma_bfloats(c, a, b0, b1); }
DEVICE void mma(float, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_tf32(c, __uint_as_float(a[0]), __uint_as_float(a[1]), __uint_as_float(a[2]), __uint_as_float(a[3]),
             round_to_tf32(__uint_as_float(b0)), round_to_tf32(__uint_as_float(b1)));
}

// What two mma take of 16 rows of x: 64 bytes of each.
using Fragments = unsigned[2][4];

// The weights of a stage. `multiply` takes the eight lines from `first`, over one block of the depth.
template <class Number> struct SlabOf {
    uint4 pieces[TILE_LINES][4];

    METHOD void fetch(int line, const char *source, const Matrix &matrix, int slab) {
        const int t = threadIdx.x % 4;
        start_copy(&pieces[line][t], reinterpret_cast<const uint4 *>(source) + min(4 * slab + t, matrix.line_bytes / 16 - 1));
    }

    METHOD void multiply(float (&sums)[ROW_TILES][4], const Fragments (&x)[ROW_TILES], int first, int, int) const {
        const uint4 own = pieces[first + threadIdx.x % WARP / 4][threadIdx.x % 4];
        UNROLLED for (int m = 0; m < 2; m++)
            UNROLLED for (int r = 0; r < ROW_TILES; r++) mma(Number{}, sums[r], x[r][m], word_of(own, 2 * m), word_of(own, 2 * m + 1));
    }
};

// A code less its zero is exact in float16, and a block's sums are scaled in float32. So no weight is rounded.
template <int BITS> struct SlabOf<Code<BITS>> {
    using Scales = typename StripOf<Code<BITS>>::Scales;
    static constexpr int OCTETS = StripOf<Code<BITS>>::OCTETS;
    struct alignas(BITS) Codes {
        unsigned words[BITS / 4];  // an octet
    };
    uint4 pieces[TILE_LINES][4];
    Scales scales[TILE_LINES];
    unsigned zeros[TILE_LINES];  // of four blocks, which at eight bits is two slabs

    METHOD void fetch(int line, const char *source, const Matrix &matrix, int slab) {
        const int t = threadIdx.x % 4;
        const uint4 *codes = reinterpret_cast<const uint4 *>(source);
        const Scales *all_scales = reinterpret_cast<const Scales *>(codes + matrix.strips);
        start_copy(&pieces[line][t], codes + 4 * slab + t);
        if (t == 0) start_copy(&scales[line], all_scales + slab);
        if (t == 1) start_copy(&zeros[line], reinterpret_cast<const unsigned *>(all_scales + matrix.strips / 4) + slab * OCTETS / 4);
    }

    // Codes 2 * pair and the next, put into the last places of 1024 (0x6400), or four bits higher in 64 (0x5400).
    DEVICE unsigned lifted(Codes codes, int pair) {
        if (BITS == 4) return __byte_perm(codes.words[0], 0, 0x0101 * pair) & 0x00f0000f | 0x54006400;
        return __byte_perm(codes.words[pair * BITS / 16], 0x64, pair % 2 ? 0x4342 : 0x4140);
    }

    METHOD void multiply(float (&sums)[ROW_TILES][4], const Fragments (&x)[ROW_TILES], int first, int slab, int block) const {
        const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        const Codes codes = reinterpret_cast<const Codes *>(&pieces[first + g][t])[block];
        const unsigned zero = zeros[first + g] >> (slab * OCTETS + block) % 4 * 8 & 0xff;
        const unsigned lifted_zero = BITS == 4 ? zero * 0x100001 + 0x54006400 : zero * 0x10001 + 0x64006400;
        unsigned steps[4];
        UNROLLED for (int pair = 0; pair < 4; pair++) steps[pair] = subtract_halves(lifted(codes, pair), lifted_zero);
        const float scale[2] = {scales[first + 2 * t].of[block], scales[first + 2 * t + 1].of[block]};
        UNROLLED for (int r = 0; r < ROW_TILES; r++) {
            float dots[4] = {};
            UNROLLED for (int m = 0; m < 2; m++) mma_halves(dots, x[r][m], steps[2 * m], steps[2 * m + 1]);
            UNROLLED for (int c = 0; c < 4; c++) sums[r][c] += dots[c] * scale[c % 2];
        }
    }
};

// Both paddings spread a warp's rows over the banks.
struct Stage {
    uint4 x[TILE_ROWS][4 * Strip::OCTETS + 1];
    SlabOf<Weight> weights;
};
using TileSums = Pair[TILE_ROWS][TILE_PAIRS + 4];

constexpr int STAGES = SHARED_BYTES / sizeof(Stage);
static_assert(STAGES >= 2 && sizeof(TileSums) <= SHARED_BYTES, "the tile does not fit its shared memory");

DEVICE int slabs_of(Narrowed x) { return x.line_bytes / (64 * Strip::OCTETS); }

// The sums over the slabs from `first` to `end`, left where the stages were. `input_of` gives each row's line of x.
template <class Find>
DEVICE const TileSums &multiply_tile(uint4 *memory, const Matrix &weights, int first_line, Narrowed x, Find input_of, int first, int end) {
    Stage *stages = reinterpret_cast<Stage *>(memory);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, t = lane % 4, copier = threadIdx.x / 4;
    const int warp_row = warp / LINE_WARPS * ROW_TILES * 16, warp_line = warp % LINE_WARPS * LINE_TILES * 8;

    int inputs[TILE_ROWS / COPIERS];
    UNROLLED for (int i = 0; i < TILE_ROWS / COPIERS; i++) inputs[i] = input_of(i * COPIERS + copier);
    const auto fetch = [&](int slab) {
        Stage &stage = stages[(unsigned)slab % STAGES];
        if (slab < end) {
            UNROLLED for (int i = 0; i < TILE_ROWS / COPIERS; i++) {
                const uint4 *source = reinterpret_cast<const uint4 *>(line_of(x, inputs[i])) + 4 * Strip::OCTETS * slab + t;
                UNROLLED for (int b = 0; b < Strip::OCTETS; b++) start_copy(&stage.x[i * COPIERS + copier][4 * b + t], source + 4 * b);
            }
            UNROLLED for (int i = 0; i < TILE_LINES / COPIERS; i++) {
                const long long line = min(first_line + i * COPIERS + copier, weights.lines - 1);
                stage.weights.fetch(i * COPIERS + copier, weights.data + line * weights.line_bytes, weights, slab);
            }
        }
        commit_copies();
    };

    float sums[LINE_TILES][ROW_TILES][4] = {};
    UNROLLED_BY(1) for (int slab = first; slab < first + STAGES - 1; slab++) fetch(slab);
    for (int slab = first; slab < end; slab++) {
        await_copies<STAGES - 2>();
        __syncthreads();  // this slab is whole, and every warp is done with the one before
        fetch(slab + STAGES - 1);
        const Stage &stage = stages[(unsigned)slab % STAGES];
        UNROLLED_BY(1) for (int b = 0; b < Strip::OCTETS; b++) {  // unrolled, the blocks' sums would spill
            Fragments rows[ROW_TILES];
            UNROLLED for (int r = 0; r < ROW_TILES; r++)
                UNROLLED for (int m = 0; m < 2; m++)
                    load_matrices(rows[r][m], &stage.x[warp_row + 16 * r + lane % 16][4 * b + 2 * m + lane / 16]);
            UNROLLED for (int l = 0; l < LINE_TILES; l++) stage.weights.multiply(sums[l], rows, warp_line + 8 * l, slab, b);
        }
    }
    await_copies<0>();
    __syncthreads();

    TileSums &tile = *reinterpret_cast<TileSums *>(memory);
    UNROLLED for (int l = 0; l < LINE_TILES; l++)
        UNROLLED for (int r = 0; r < ROW_TILES; r++)
            UNROLLED for (int half = 0; half < 2; half++)
                tile[warp_row + 16 * r + 8 * half + lane / 4][warp_line / 2 + 4 * l + t] = {sums[l][r][2 * half], sums[l][r][2 * half + 1]};
    __syncthreads();
    return tile;
}
