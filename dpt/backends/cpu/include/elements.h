/* What the C expression of an op may call, and the templates that generated kernels fill in. */

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#ifdef __FP_FAST_FMAF
#define MAD __builtin_fmaf
#define MAD_DOUBLE __builtin_fma
#else
#define MAD(a, b, c) ((a) * (b) + (c))
#define MAD_DOUBLE MAD
#endif

/* By Horner's rule, with the constant coefficient first. */
#define POLYNOMIAL(T, mad, x, ...) ({                                                        \
    const T at_ = x, terms_[] = {__VA_ARGS__};                                               \
    T value_ = terms_[sizeof terms_ / sizeof(T) - 1];                                        \
    _Pragma("GCC unroll 16") for (int i_ = sizeof terms_ / sizeof(T) - 2; i_ >= 0; i_--)     \
        value_ = mad(at_, value_, terms_[i_]);                                               \
    value_;                                                                                  \
})

#include "doubles.h"
#include "singles.h"
#include "halves.h"

#define BY_TYPE(x, if_float, otherwise) _Generic((x), float: if_float, default: otherwise)

#define exp(x) BY_TYPE(x, exp_single(x), exp_double(x))
#define expm1(x) BY_TYPE(x, expm1_single(x), expm1_double(x))
#define tanh(x) BY_TYPE(x, tanh_single(x), tanh_double(x))
#define log(x) BY_TYPE(x, log_single(x), log_double(x))
#define log1p(x) BY_TYPE(x, log1p_single(x), log1p_double(x))
#define log2(x) BY_TYPE(x, log2_single(x), __builtin_log2(x))
#define log10(x) BY_TYPE(x, log10_single(x), __builtin_log10(x))
#define erf(x) BY_TYPE(x, erf_single(x), erf_double(x))
#define sinh(x) BY_TYPE(x, sinh_single(x), __builtin_sinh(x))
#define cosh(x) BY_TYPE(x, cosh_single(x), __builtin_cosh(x))
#define asin(x) BY_TYPE(x, asin_single(x), __builtin_asin(x))
#define acos(x) BY_TYPE(x, acos_single(x), __builtin_acos(x))
#define asinh(x) BY_TYPE(x, asinh_single(x), __builtin_asinh(x))
#define acosh(x) BY_TYPE(x, acosh_single(x), __builtin_acosh(x))
#define atan2(x, y) BY_TYPE(x, atan2_single(x, y), __builtin_atan2(x, y))
#define pow(x, y) BY_TYPE(x, pow_single(x, y), __builtin_pow(x, y))
#define sqrt(x) BY_TYPE(x, __builtin_sqrtf(x), __builtin_sqrt(x))
#define floor(x) BY_TYPE(x, __builtin_floorf(x), __builtin_floor(x))
#define ceil(x) BY_TYPE(x, __builtin_ceilf(x), __builtin_ceil(x))

/* The loop around these declares MAY_BE_FAR and `has_far`: see codegen.py. */
#define OF_ANGLE(name, x)                                       \
    (has_far |= BY_TYPE(x, is_far_single(x), is_far_double(x)), \
     BY_TYPE(x, name##_single(x, MAY_BE_FAR), name##_double(x, MAY_BE_FAR)))
#define sin(x) OF_ANGLE(sin, x)
#define cos(x) OF_ANGLE(cos, x)

/* Whether no output of a tile can lie over an input. The widest element has 8 bytes. */
INLINE int are_apart(int64_t count, char **operands, int inputs, int outputs) {
    for (int i = 0; i < inputs; i++)
        for (int j = inputs; j < inputs + outputs; j++)
            if (__builtin_llabs((intptr_t)operands[i] - (intptr_t)operands[j]) < 8 * count) return 0;
    return 1;
}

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
