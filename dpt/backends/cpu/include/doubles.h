/* Exponentials and logarithms in double precision, in the manner of singles.h. */

INLINE uint64_t double_bits(double x) { return (union { double x; uint64_t bits; }){x}.bits; }

INLINE double double_of(uint64_t bits) { return (union { uint64_t bits; double x; }){bits}.x; }

/* Adding this rounds a small number to a whole one, and leaves that in the lowest bits. Few
   processors can convert vectors between doubles and 64-bit integers. */
#define ROUNDER 0x1.8p52
#define LN2_HIGH 0x1.62e42feep-1 /* its products with exponents are exact */
#define LN2_LOW 0x1.a39ef35793c76p-33

INLINE double double_power_of_two(double exponent) {
    return double_of(double_bits(exponent + (ROUNDER + 1023)) << 52);
}

/* Splits x into k ln 2 + r, and returns exp(r) - 1. */
INLINE double expm1_reduced_double(double x, double *k) {
    *k = MAD_DOUBLE(x, 1.4426950408889634, ROUNDER) - ROUNDER;
    const double r = MAD_DOUBLE(*k, -LN2_LOW, MAD_DOUBLE(*k, -LN2_HIGH, x));
    return MAD_DOUBLE(r * r,
                      POLYNOMIAL(double, MAD_DOUBLE, r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720,
                                 1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800,
                                 1. / 479001600, 1. / 6227020800),
                      r);
}

INLINE double exp_double(double x) {
    double k;
    const double fraction = 1 + expm1_reduced_double(x > 710 ? 710 : x < -746 ? -746 : x, &k);
    const double half = MAD_DOUBLE(k, 0.5, ROUNDER) - ROUNDER;
    return fraction * double_power_of_two(half) * double_power_of_two(k - half);
}

INLINE double expm1_double(double x) {
    double k;
    const double fraction = expm1_reduced_double(x > 710 ? 710 : x < -40 ? -40 : x, &k);
    const double half = double_power_of_two(k - 1);
    return __builtin_fabs(x) < 0x1p-54 ? x : 2 * MAD_DOUBLE(fraction, half, half - 0.5);
}

INLINE double tanh_double(double x) {
    const double size = __builtin_fabs(x), grown = expm1_double(size > 20 ? 40 : 2 * size);
    return __builtin_copysign(grown / (grown + 2), x);
}

/* log(x) + nudge. With x = 2^k (1 + f), it sums the series of 2 atanh(f / (2 + f)). */
INLINE double nudged_log_double(double x, double nudge) {
    const uint64_t least = double_bits(0.70710678118654752), fraction_bits = (1ull << 52) - 1;
    const uint64_t bits = double_bits(x * (x < 0x1p-1022 ? 0x1p52 : 1)) + double_bits(1) - least;
    const double biased = double_of(double_bits(ROUNDER) | bits >> 52) - ROUNDER;
    const double k = biased - (x < 0x1p-1022 ? 1023 + 52 : 1023);
    const double f = double_of((bits & fraction_bits) + least) - 1, s = f / (2 + f), t = s * s;
    const double tail = t * POLYNOMIAL(double, MAD_DOUBLE, t, 2. / 3, 2. / 5, 2. / 7, 2. / 9,
                                       2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21);
    const double rest = MAD_DOUBLE(s, tail - f, MAD_DOUBLE(k, LN2_LOW, nudge));
    const double special = x == 0 ? -__builtin_inf() : x < 0 ? __builtin_nan("") : x;
    return (x > 0) & (x < __builtin_inf()) ? MAD_DOUBLE(k, LN2_HIGH, f + rest) : special;
}

INLINE double log_double(double x) { return nudged_log_double(x, 0); }

INLINE double log1p_double(double x) {
    const double sum = 1 + x;
    return __builtin_copysign(nudged_log_double(sum, (x - (sum - 1)) / sum), x);
}
