// CUDA C++ for a host compiler: the built-ins that the kernels use, and what ptx.cuh would define.
#include "chip.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ __attribute__((section("shared_memory"))) static

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

#define expf __builtin_expf
#define floorf __builtin_floorf
#define erff __builtin_erff
#define tanhf __builtin_tanhf
#define rint __builtin_rint
#define exp2f __builtin_exp2f
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define __ffs __builtin_ffs
#define fabsf __builtin_fabsf
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))

// As in CUDA, an int beside an unsigned becomes unsigned.
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float cospif(float x) { return __builtin_cos(x * 3.141592653589793); }
inline float sinpif(float x) { return __builtin_sin(x * 3.141592653589793); }
inline uint4 __ldcs(const uint4 *place) { return *place; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    const auto byte = [&](int n) { return (unsigned)(bytes >> (choice >> 4 * n & 7) * 8 & 0xff) << 8 * n; };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

// Threads switch only where they meet, so these need no locks.
inline void __threadfence() {}
template <class T> T atomicExch(T *place, T value) { return __atomic_exchange_n(place, value, __ATOMIC_RELAXED); }
template <class T> T atomicMax(T *place, T value) { return atomicExch(place, max(*place, value)); }
template <class T> T atomicAdd(T *place, T value) { return atomicExch(place, *place + value); }
template <class T> T atomicOr(T *place, T value) { return atomicExch(place, *place | value); }
inline unsigned atomicInc(unsigned *place, unsigned top) { return atomicExch(place, *place >= top ? 0 : *place + 1); }

// A call's return address tells one meeting place from another.
#define MEETS [[gnu::noipa, gnu::no_sanitize_address]] static
MEETS void __syncthreads() { meet_block(__builtin_return_address(0)); }
MEETS void __syncwarp() { meet_warp(__builtin_return_address(0), {}); }

template <class T> MEETS T __shfl_xor_sync(unsigned lanes, T value, int bits) {
    if (lanes != ~0u) __builtin_trap();
    Offer mine;
    __builtin_memcpy(&mine, &value, sizeof value);
    const Offer *all = meet_warp(__builtin_return_address(0), mine);
    __builtin_memcpy(&value, all + (lane_number() ^ bits), sizeof value);
    return value;
}

MEETS unsigned __ballot_sync(unsigned lanes, bool vote) {
    if (lanes != ~0u) __builtin_trap();
    const Offer *all = meet_warp(__builtin_return_address(0), {{vote}});
    unsigned votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= all[lane].words[0] << lane;
    return votes;
}

inline float from_half(unsigned short bits) {
    const unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
    const float size = (bits & 0x7c00) == 0x7c00 ? __uint_as_float(rest | 0x7f800000) : __uint_as_float(rest) * 0x1p112f;
    return __uint_as_float(sign | __float_as_uint(size));
}

#ifdef __aarch64__
inline unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, (__fp16)value); }
#else
inline unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
#endif

inline float round_to_tf32(float x) { return x == x ? __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu) : x; }

#define MULTIPLIES [[gnu::noipa, gnu::no_sanitize("all"), gnu::optimize("O3")]] static

// mma.m16n8k8 on tf32, from the PTX manual's fragment tables. The low 13 bits of an operand are ignored.
MULTIPLIES void mma_tf32(float (&c)[4], float a0, float a1, float a2, float a3, float b0, float b1) {
    const Offer mine = __builtin_bit_cast(Offer, (float[12]){a0, a1, a2, a3, b0, b1});
    const Offer *all = meet_warp(__builtin_return_address(0), mine);
    const unsigned lane = lane_number();
    for (int i = 0; i < 4; i++) {
        const int row = lane / 4 + 8 * (i / 2), column = lane % 4 * 2 + i % 2;
        for (int k = 0; k < 8; k++) {
            const unsigned a = all[row % 8 * 4 + k % 4].words[row / 8 + 2 * (k / 4)];
            const unsigned b = all[column * 4 + k % 4].words[4 + k / 4];
            c[i] += __uint_as_float(a & ~0x1fffu) * __uint_as_float(b & ~0x1fffu);
        }
    }
}

inline unsigned to_halves(float low, float high) { return to_half(low) | (unsigned)to_half(high) << 16; }
inline unsigned subtract_halves(unsigned a, unsigned b) {
    return to_halves(from_half(a) - from_half(b), from_half(a >> 16) - from_half(b >> 16));
}

inline float from_bfloat(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }
inline unsigned to_bfloat(float x) { return x == x ? (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16 : 0x7fff; }
inline unsigned to_bfloats(float low, float high) { return to_bfloat(low) | to_bfloat(high) << 16; }

// mma.m16n8k16, from the manual's "Matrix Fragments for mma.m16n8k16 with floating point type":
//   a[i] is at row groupID + 8 (unless i is 0, 1, 4 or 5), column 2 threadID_in_group + i % 2 + 8 (if i >= 4)
//   b[i] is at row 2 threadID_in_group + i % 2 + 8 (if i >= 2), column groupID
template <float (*WIDEN)(unsigned short)>
MULTIPLIES void mma_16_bit(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    const unsigned words[6] = {a[0], a[1], a[2], a[3], b0, b1};
    Offer mine;
    for (int i = 0; i < 12; i++) mine.words[i] = __float_as_uint(WIDEN(words[i / 2] >> i % 2 * 16));
    const Offer *all = meet_warp(__builtin_return_address(0), mine);
    const unsigned lane = lane_number();
    for (int i = 0; i < 4; i++) {
        const int row = lane / 4 + 8 * (i / 2), column = lane % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++)
            c[i] += __uint_as_float(all[row % 8 * 4 + k % 8 / 2].words[k % 2 + row / 8 * 2 + k / 8 * 4]) *
                    __uint_as_float(all[column * 4 + k % 8 / 2].words[8 + k % 2 + k / 8 * 2]);
    }
}
#define mma_halves mma_16_bit<from_half>
#define mma_bfloats mma_16_bit<from_bfloat>

// ldmatrix.m8n8.x4: threads 8m to 8m + 7 give the rows of matrix m, and four adjacent threads get a row.
template <bool TRANSPOSED> [[gnu::noipa]] static void ldmatrix(unsigned (&words)[4], const uint4 *row) {
    const Offer *all = meet_warp(__builtin_return_address(0), {{row->x, row->y, row->z, row->w}});
    const unsigned g = lane_number() / 4, t = lane_number() % 4;
    for (int m = 0; m < 4; m++) {
        const auto at = [&](int down, int across) { return all[8 * m + down].words[across / 2] >> across % 2 * 16 & 0xffff; };
        words[m] = TRANSPOSED ? at(2 * t, g) | at(2 * t + 1, g) << 16 : all[8 * m + g].words[t];
    }
}
#define load_matrices ldmatrix<false>
#define load_transposed ldmatrix<true>

// cp.async at its worst: it spoils its destination at once, and fills it only when it is awaited.
static struct Copies {
    static constexpr unsigned MOST = 128;
    struct {
        void *to;
        uint4 data;
        unsigned bytes, group;
    } queue[MOST];
    unsigned started, done, groups;
} copies[256];

template <class Piece> static void start_copy(Piece *to, const Piece *from) {
    static_assert(sizeof(Piece) == 4 || sizeof(Piece) == 8 || sizeof(Piece) == 16);
    Copies &own = copies[threadIdx.x];
    if (((unsigned long)to | (unsigned long)from) % sizeof(Piece) || own.started - own.done == own.MOST) __builtin_trap();
    auto &copy = own.queue[own.started++ % own.MOST];
    copy = {to, {}, sizeof(Piece), own.groups};
    __builtin_memcpy(&copy.data, from, sizeof(Piece));
    __builtin_memset(to, ~0, sizeof(Piece));
}

static void commit_copies() { copies[threadIdx.x].groups++; }

template <int PENDING> static void await_copies() {
    for (Copies &own = copies[threadIdx.x]; own.done < own.started; own.done++) {
        const auto &copy = own.queue[own.done % own.MOST];
        if (copy.group + PENDING >= own.groups) break;
        __builtin_memcpy(copy.to, &copy.data, copy.bytes);
    }
}

#define LAUNCH_MEMORY(name) __shared__ uint4 name[SHARED_BYTES / 16]

// The arguments lie back to back. A braced list is evaluated from left to right.
template <auto KERNEL> struct Launcher;
template <class... Parameters, void (*KERNEL)(Parameters...)> struct Launcher<KERNEL> {
    static constexpr unsigned BYTES = (sizeof(Parameters) + ...);

    template <class T> static T take(const char *&next) {
        T value;
        __builtin_memcpy(&value, next, sizeof value);
        next += sizeof value;
        return value;
    }
    Launcher(Parameters... arguments) { KERNEL(arguments...); }
    static void run(const char *next) { Launcher{take<Parameters>(next)...}; }
};

extern "C" [[gnu::weak, gnu::visibility("hidden")]] unsigned long __start_shared_memory[], __stop_shared_memory[];

#define ENTRY(kernel) \
    extern "C" const KernelEntry entry = {Launcher<kernel>::run, Launcher<kernel>::BYTES, __start_shared_memory, __stop_shared_memory};
