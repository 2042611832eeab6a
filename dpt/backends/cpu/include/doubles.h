/* Elementary functions in double precision, in the manner of singles.h. */

INLINE uint64_t double_bits(double x) { return (union { double x; uint64_t bits; }){x}.bits; }

INLINE double double_of(uint64_t bits) { return (union { uint64_t bits; double x; }){bits}.x; }

/* Adding this rounds a small number to a whole one, and leaves that in the lowest bits. Few
   processors can convert vectors between doubles and 64-bit integers. */
#define ROUNDER 0x1.8p52
#define LN2 0.69314718055994531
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

/* From 1 on it is 1 - exp(-x^2) p((x - 1) / (x + 3)), which rounds to 1 before 6. */
INLINE double erf_double(double x) {
    const double size = 6 < __builtin_fabs(x) ? 6 : __builtin_fabs(x), square = size * size;
    const double excess = POLYNOMIAL(
        double, MAD_DOUBLE, square, 0.12837916709551256, -0.37612638903183543, 0.1128379167094513,
        -0.026866170643256995, 0.005223977607269946, -0.0008548325982543225, 0.00012055295112667001,
        -1.4924740785377576e-05, 1.6447471190594618e-06, -1.6208829856810202e-07,
        1.3721520406351094e-08, -7.798543850549947e-10);
    const double scaled = POLYNOMIAL(
        double, MAD_DOUBLE, (size - 1) / (size + 3), 0.427583576155807, -1.0928480591356133,
        1.3770969228185614, -1.2234841077406673, 0.7239166905936415, -0.22394702769046423,
        -0.02236896552037392, 0.04261948611662593, -0.0020590757274938057, -0.008807470259331603,
        0.0011019442070100477, 0.001323545830194959);
    double k;
    const double fraction = expm1_reduced_double(-square, &k);
    const double rest = MAD_DOUBLE(fraction, scaled, scaled) * double_power_of_two(k);
    return __builtin_copysign(size < 1 ? MAD_DOUBLE(size, excess, size) : 1 - rest, x);
}

/* Angles. One that is far is left to the C library. */

INLINE int is_far_double(double x) { return __builtin_fabs(x) > 0x1p19; }

/* sin(x + quarters pi / 2). The first three parts of pi / 2 have exact products with k, and `low`
   is what the reduced angle loses to rounding. */
INLINE double sin_near_double(double x, int quarters) {
    const double parts[] = {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104};
    const double rounded = MAD_DOUBLE(x, 0.6366197723675814, ROUNDER), k = rounded - ROUNDER;
    const double first = MAD_DOUBLE(k, -parts[0], x), second = MAD_DOUBLE(k, -parts[1], first);
    const double r = MAD_DOUBLE(k, -parts[2], second), t = r * r;
    const double low = MAD_DOUBLE(k, -parts[3], MAD_DOUBLE(k, -parts[1], first - second) +
                                                    MAD_DOUBLE(k, -parts[2], second - r));
    const double odd = POLYNOMIAL(double, MAD_DOUBLE, t, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880,
                                  -1. / 39916800, 1. / 6227020800, -1. / 1307674368000,
                                  1. / 355687428096000);
    const double even = POLYNOMIAL(double, MAD_DOUBLE, t, 1. / 24, -1. / 720, 1. / 40320,
                                   -1. / 3628800, 1. / 479001600, -1. / 87178291200,
                                   1. / 20922789888000);
    const double rough = MAD_DOUBLE(t, -0.5, 1), lost = MAD_DOUBLE(t, -0.5, 1 - rough);
    const double sine = t == 0 ? r : r + MAD_DOUBLE(r * t, odd, low * rough);
    const double cosine = rough + MAD_DOUBLE(t * t, even, MAD_DOUBLE(-r, low, lost));
    const uint64_t quadrant = double_bits(rounded) + quarters, is_odd = -(quadrant & 1);
    const uint64_t chosen = (is_odd & double_bits(cosine)) | (~is_odd & double_bits(sine));
    return double_of(chosen ^ quadrant >> 1 << 63);
}

INLINE double sin_double(double x, int may_be_far) {
    return may_be_far && is_far_double(x) ? __builtin_sin(x) : sin_near_double(x, 0);
}

INLINE double cos_double(double x, int may_be_far) {
    return may_be_far && is_far_double(x) ? __builtin_cos(x) : sin_near_double(x, 1);
}
