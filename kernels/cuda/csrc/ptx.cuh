// All the inline PTX. With it the kernels need none of the toolkit's headers.
#ifdef __CUDA_ARCH__

__device__ __forceinline__ float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ __forceinline__ unsigned short to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Left to itself, a tensor core would truncate.
__device__ __forceinline__ float round_to_tf32(float value) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
}

// C[16][8] += A[16][8] B[8][8], by one warp. With g = lane / 4 and t = lane % 4, a lane holds
//   a = A[g][t], A[g + 8][t], A[g][t + 4], A[g + 8][t + 4]
//   b = B[t][g], B[t + 4][g]
//   c = C[g][2t], C[g][2t + 1], C[g + 8][2t], C[g + 8][2t + 1]
__device__ __forceinline__ void mma_tf32(float (&c)[4], float a0, float a1, float a2, float a3, float b0, float b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)), "r"(__float_as_uint(a3)),
          "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// Two numbers in a word, the first in its low half.
__device__ __forceinline__ unsigned to_halves(float low, float high) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

__device__ __forceinline__ unsigned to_bfloats(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

__device__ __forceinline__ unsigned subtract_halves(unsigned from, unsigned amount) {
    unsigned word;
    asm("sub.f16x2 %0, %1, %2;" : "=r"(word) : "r"(from), "r"(amount));
    return word;
}

// C[16][8] += A[16][16] B[16][8]. The layout is mma_tf32's, with depths 2k and 2k + 1 in the word for k.
#define MMA_16_BIT(name, type)                                                                                 \
    __device__ __forceinline__ void name(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {    \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                            \
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                   \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                          \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                          \
    }
MMA_16_BIT(mma_halves, "f16")
MMA_16_BIT(mma_bfloats, "bf16")

// Four 8 x 8 matrices M of 16-bit numbers, from shared memory. Lane 8m + r points at row r of matrix m.
// A lane's word m is M[g][2t] and M[g][2t + 1], or when transposed M[2t][g] and M[2t + 1][g].
#define LOAD_MATRICES(name, form)                                                        \
    __device__ __forceinline__ void name(unsigned (&words)[4], const uint4 *row) {       \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])    \
                     : "r"((unsigned)__cvta_generic_to_shared(row))                      \
                     : "memory");                                                        \
    }
LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_transposed, ".trans")

// To shared memory, past the registers. A thread's copies form groups, which `commit_copies` ends.
template <class Piece> __device__ __forceinline__ void start_copy(Piece *to, const Piece *from) {
    const unsigned place = __cvta_generic_to_shared(to);
    const unsigned long long source = __cvta_generic_to_global(from);
    if constexpr (sizeof(Piece) == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(place), "l"(source) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(place), "l"(source), "n"(sizeof(Piece)) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For all but the thread's latest PENDING groups.
template <int PENDING> __device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The SHARED_BYTES that the launch asks for. A kernel could declare no more than 48 KiB.
#define LAUNCH_MEMORY(name) extern __shared__ uint4 name[]

#endif
