/* What the C expression of an op may call, and the templates that generated kernels fill in. */

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#ifdef __FP_FAST_FMAF
#define MAD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define MAD(a, b, c) ((a) * (b) + (c))
#endif

INLINE float power_of_two(int32_t exponent) {
    union { int32_t bits; float value; } power = {(exponent + 127) << 23};
    return power.value;
}

/* Splits x into k ln 2 + r, and returns exp(r) - 1. Unlike the C library's, this vectorises. */
INLINE float expm1_reduced(float x, int32_t *k) {
    float n = MAD(x, 1.44269504f, 0x1.8p23f) - 0x1.8p23f;
    float r = MAD(n, -1.42860677e-6f, MAD(n, -0x1.62e4p-1f, x));
    float series = MAD(r, 1.0f / 5040, 1.0f / 720);
    series = MAD(r, series, 1.0f / 120);
    series = MAD(r, series, 1.0f / 24);
    series = MAD(r, series, 1.0f / 6);
    series = MAD(r, series, 0.5f);
    *k = (int32_t)n;
    return MAD(r * r, series, r);
}

INLINE float exp_single(float x) {
    int32_t k;
    float fraction = 1 + expm1_reduced(x > 89 ? 89 : x < -104 ? -104 : x, &k);
    /* In two halves, because 2^k itself may lie outside the range of normal floats. */
    return fraction * power_of_two(k >> 1) * power_of_two(k - (k >> 1));
}

INLINE float tanh_single(float x) {
    int32_t k;
    float size = __builtin_fabsf(x);
    float fraction = expm1_reduced(size > 10 ? 20 : 2 * size, &k);
    float grown = MAD(fraction, power_of_two(k), power_of_two(k) - 1);
    return __builtin_copysignf(grown / (grown + 2), x);
}

/* A quotient of polynomials, fitted for the least relative error below 3.92, where erf rounds to 1.
   Computed in single precision that error is under 4e-7. */
INLINE float erf_single(float x) {
    const float size = __builtin_fabsf(x), t = x * x;
    float above = MAD(t, 2.05008837e-6f, 2.84882961e-4f);
    float below = MAD(t, 3.80917372e-5f, 1.16253691e-3f);
    above = MAD(t, above, 3.76562169e-3f), below = MAD(t, below, 1.4969226e-2f);
    above = MAD(t, above, 5.27487397e-2f), below = MAD(t, below, 0.114109151f);
    above = MAD(t, above, 0.190406561f), below = MAD(t, below, 0.502076149f);
    above = MAD(t, above, 1.12837911f), below = MAD(t, below, 1);
    const float quotient = size * above / below;
    return __builtin_copysignf((size > 3.92f) | (quotient > 1) ? 1 : quotient, x);
}

#define BUILTIN(name, x, ...) \
    _Generic((x), float: __builtin_##name##f(__VA_ARGS__), default: __builtin_##name(__VA_ARGS__))

#define exp(x) _Generic((x), float: exp_single(x), default: __builtin_exp(x))
#define tanh(x) _Generic((x), float: tanh_single(x), default: __builtin_tanh(x))
#define erf(x) _Generic((x), float: erf_single(x), default: __builtin_erf(x))
#define expm1(x) BUILTIN(expm1, x, x)
#define log(x) BUILTIN(log, x, x)
#define log1p(x) BUILTIN(log1p, x, x)
#define sqrt(x) BUILTIN(sqrt, x, x)
#define sin(x) BUILTIN(sin, x, x)
#define cos(x) BUILTIN(cos, x, x)
#define log2(x) BUILTIN(log2, x, x)
#define log10(x) BUILTIN(log10, x, x)
#define sinh(x) BUILTIN(sinh, x, x)
#define cosh(x) BUILTIN(cosh, x, x)
#define asin(x) BUILTIN(asin, x, x)
#define acos(x) BUILTIN(acos, x, x)
#define asinh(x) BUILTIN(asinh, x, x)
#define acosh(x) BUILTIN(acosh, x, x)
#define atan2(x, y) BUILTIN(atan2, x, x, y)
#define floor(x) BUILTIN(floor, x, x)
#define ceil(x) BUILTIN(ceil, x, x)
#define pow(x, y) BUILTIN(pow, x, x, y)

/* Defines a Fold (see driver.c) that combines two elements x and y by an expression. Along a row it
   keeps RUNS results, which lets it vectorise while the order of operations stays fixed. Down
   columns it takes four rows at a time, in their order. */
#define RUNS 16
#define DEFINE_FOLD(name, T, expression)                                                        \
    INLINE T name##_pair(T x, T y) { return expression; }                                       \
    void name(int64_t rows, int64_t columns, const T *tile, char *target, int64_t row_stride,   \
              int64_t column_stride) {                                                          \
        for (; column_stride && !row_stride && rows >= 4; rows -= 4, tile += 4 * columns)       \
            _Pragma("omp simd") for (int64_t i = 0; i < columns; i++) {                         \
                T result = name##_pair(((T *)target)[i], tile[i]);                              \
                result = name##_pair(result, tile[columns + i]);                                \
                result = name##_pair(result, tile[2 * columns + i]);                            \
                ((T *)target)[i] = name##_pair(result, tile[3 * columns + i]);                  \
            }                                                                                   \
        for (int64_t row = 0; row < rows; row++, tile += columns, target += row_stride) {       \
            T *restrict out = (T *)target;                                                      \
            if (column_stride) {                                                                \
                for (int64_t i = 0; i < columns; i++) out[i] = name##_pair(out[i], tile[i]);    \
                continue;                                                                       \
            }                                                                                   \
            T result = tile[0];                                                                 \
            int64_t i = 1;                                                                      \
            if (columns >= 2 * RUNS) {                                                          \
                T lane[RUNS];                                                                   \
                for (int j = 0; j < RUNS; j++) lane[j] = tile[j];                               \
                for (i = RUNS; i + RUNS <= columns; i += RUNS)                                  \
                    _Pragma("omp simd") for (int j = 0; j < RUNS; j++)                          \
                        lane[j] = name##_pair(lane[j], tile[i + j]);                            \
                result = lane[0];                                                               \
                for (int j = 1; j < RUNS; j++) result = name##_pair(result, lane[j]);           \
            }                                                                                   \
            for (; i < columns; i++) result = name##_pair(result, tile[i]);                     \
            *out = name##_pair(*out, result);                                                   \
        }                                                                                       \
    }
