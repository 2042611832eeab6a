/* Vectors of single precision, and all else that depends on the processor. Other files use only
   these names and the compiler's own operators, so they build for any width.

   Each function has a plain form too. So -DLANES=16 tests the widest vectors on any processor. */

#include <stdint.h>
#include <string.h>
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if LANES == 16 && defined(__AVX512F__)
#define HAS_AVX512
#define X86(name) _mm512_##name
#elif LANES == 8 && defined(__AVX2__)
#define HAS_AVX2
#define X86(name) _mm256_##name
#elif LANES == 4 && defined(__SSE2__)
#define X86(name) _mm_##name
#elif LANES == 4 && defined(__aarch64__)
#define HAS_NEON
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINED static __attribute__((noinline, unused))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4)));
enum { LINE = 16 /* numbers in a line of the cache */ };

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE int64_t parts_of(int64_t size, int64_t step) { return (size + step - 1) / step; }

INLINE int64_t round_up(int64_t size, int64_t step) { return parts_of(size, step) * step; }

INLINE Integers lane_indices(void) {
    static const int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const Integers *)indices;
}

/* The first `count` lanes, from 0 to all, and zeros. Memory past them is not touched. */
INLINE Vector load_first(const float *from, int count) {
#if defined(HAS_AVX512)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(HAS_AVX2)
    if (count == LANES) return *(const Vector *)from;
    return _mm256_maskload_ps(from, (__m256i)(lane_indices() < count));
#else
    if (count == LANES) return *(const Vector *)from;
    Vector x = {0};
    memcpy(&x, from, count * sizeof(float));
    return x;
#endif
}

INLINE void store_first(float *to, Vector x, int count) {
#if defined(HAS_AVX512)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#elif defined(HAS_AVX2)
    if (count == LANES) *(Vector *)to = x;
    else _mm256_maskstore_ps(to, (__m256i)(lane_indices() < count), x);
#else
    if (count == LANES) *(Vector *)to = x;
    else memcpy(to, &x, count * sizeof(float));
#endif
}

/* x in the lanes where a comparison holds, and y in the others. */
INLINE Vector where(Integers holds, Vector x, Vector y) {
    return (Vector)((holds & (Integers)x) | (~holds & (Integers)y));
}

/* y where either is a NaN. */
INLINE Vector larger(Vector x, Vector y) {
#ifdef X86
    return X86(max_ps)(x, y);
#else
    return where(x > y, x, y);
#endif
}

/* By halves, in a fixed order. */
INLINE float sum_of_lanes(Vector x) {
    typedef float Four __attribute__((vector_size(16)));
    const union { Vector whole; Four fours[4]; } parts = {x};
    Four sum = parts.fours[0];
    if (LANES == 8) sum += parts.fours[1];
    if (LANES == 16) sum = (sum + parts.fours[2]) + (parts.fours[1] + parts.fours[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

#ifdef X86
/* Runs of four numbers that lie `stride` apart. */
INLINE Vector load_fours(const float *from, int64_t stride) {
    const __m128 first = _mm_loadu_ps(from);
#if defined(HAS_AVX512)
    __m512 x = _mm512_insertf32x4(_mm512_castps128_ps512(first), _mm_loadu_ps(from + stride), 1);
    x = _mm512_insertf32x4(x, _mm_loadu_ps(from + 2 * stride), 2);
    return _mm512_insertf32x4(x, _mm_loadu_ps(from + 3 * stride), 3);
#elif defined(HAS_AVX2)
    return _mm256_insertf128_ps(_mm256_castps128_ps256(first), _mm_loadu_ps(from + stride), 1);
#else
    return first;
#endif
}
#endif

/* The four columns of LANES rows. */
INLINE void transpose_fours(Vector columns[4], const float *from, int64_t stride) {
#if defined(X86)
    Vector x[4];
    UNROLLED for (int i = 0; i < 4; i++) x[i] = load_fours(from + i * stride, 4 * stride);
    const Vector low = X86(unpacklo_ps)(x[0], x[1]), next_low = X86(unpacklo_ps)(x[2], x[3]);
    const Vector high = X86(unpackhi_ps)(x[0], x[1]), next_high = X86(unpackhi_ps)(x[2], x[3]);
    columns[0] = X86(shuffle_ps)(low, next_low, 0x44);
    columns[1] = X86(shuffle_ps)(low, next_low, 0xEE);
    columns[2] = X86(shuffle_ps)(high, next_high, 0x44);
    columns[3] = X86(shuffle_ps)(high, next_high, 0xEE);
#elif defined(HAS_NEON)
    const float32x4x2_t even = vzipq_f32(vld1q_f32(from), vld1q_f32(from + 2 * stride));
    const float32x4x2_t odd = vzipq_f32(vld1q_f32(from + stride), vld1q_f32(from + 3 * stride));
    UNROLLED for (int half = 0; half < 2; half++) {
        const float32x4x2_t pair = vzipq_f32(even.val[half], odd.val[half]);
        columns[2 * half] = pair.val[0], columns[2 * half + 1] = pair.val[1];
    }
#else
    for (int j = 0; j < 4; j++)
        for (int lane = 0; lane < LANES; lane++) columns[j][lane] = from[lane * stride + j];
#endif
}

/* Of LANES by LANES numbers. */
INLINE void transpose_square(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    UNROLLED for (int j = 0; j < LANES; j += 4) {
        Vector columns[4];
        transpose_fours(columns, from + j, from_stride);
        UNROLLED for (int k = 0; k < 4; k++) *(Vector *)(to + (j + k) * to_stride) = columns[k];
    }
}

/* A set of lanes, with a bit for each. A NaN is not zero. */
INLINE unsigned nonzero_lanes(Vector x) {
#if defined(HAS_AVX512)
    return _mm512_cmp_ps_mask(x, (Vector){0}, _CMP_NEQ_UQ);
#elif defined(X86)
    return X86(movemask_ps)((Vector)(x != 0));
#elif defined(HAS_NEON)
    return vaddvq_s32((int32x4_t)((x != 0) & (Integers){1, 2, 4, 8}));
#else
    unsigned set = 0;
    for (int lane = 0; lane < LANES; lane++) set |= (x[lane] != 0) << lane;
    return set;
#endif
}

#if LANES <= 8
/* For each set of lanes, their numbers, one to a byte. */
static uint64_t lanes_of[1 << LANES];

__attribute__((constructor)) static void number_lanes(void) {
    for (int set = 1; set < 1 << LANES; set++)
        lanes_of[set] = lanes_of[set & (set - 1)] << 8 | __builtin_ctz(set);
}
#endif

/* The numbers of a set's lanes, in the first lanes. */
INLINE Integers lane_numbers(unsigned set) {
#if defined(HAS_AVX512)
    return (Integers)_mm512_maskz_compress_epi32(set, (__m512i)lane_indices());
#elif defined(HAS_AVX2)
    return (Integers)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(lanes_of[set]));
#elif LANES <= 8
    Integers numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = (uint8_t)(lanes_of[set] >> 8 * lane);
    return numbers;
#else
    Integers numbers = {0};
    for (int lane = 0; set; set &= set - 1) numbers[lane++] = __builtin_ctz(set);
    return numbers;
#endif
}

/* The same numbers plus `first`, one to a byte. It writes LANES bytes. */
INLINE void store_lane_numbers(uint8_t *to, unsigned set, int first) {
#if defined(HAS_AVX512)
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)(lane_numbers(set) + first)));
#elif LANES <= 8
    const uint64_t numbers = lanes_of[set] + first * 0x0101010101010101;
    memcpy(to, &numbers, LANES);
#else
    for (; set; set &= set - 1) *to++ = __builtin_ctz(set) + first;
#endif
}

/* Lane i of the result is lane `order[i]` of x. */
INLINE Vector permuted(Vector x, Integers order) {
#if defined(HAS_AVX512)
    return _mm512_permutexvar_ps((__m512i)order, x);
#elif defined(HAS_AVX2)
    return _mm256_permutevar8x32_ps(x, (__m256i)order);
#else
    Vector result;
    for (int lane = 0; lane < LANES; lane++) result[lane] = x[order[lane]];
    return result;
#endif
}

/* The state of this thread's floating-point unit, which says whether it flushes denormals. Only x86
   is slow on them, so elsewhere they stay. */
#ifdef __SSE2__
INLINE unsigned float_mode(void) { return _mm_getcsr(); }
INLINE void set_float_mode(unsigned mode) { _mm_setcsr(mode); }
enum { FLUSH_DENORMALS = _MM_FLUSH_ZERO_ON };
#else
INLINE unsigned float_mode(void) { return 0; }
INLINE void set_float_mode(unsigned mode) {}
enum { FLUSH_DENORMALS = 0 };
#endif

/* For each turn of a loop that waits for another core. */
INLINE void relax(void) {
#if defined(__SSE2__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
