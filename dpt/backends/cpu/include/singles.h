/* The elementary functions in single precision. Unlike the C library's they have no branches, calls
   or tables, so a loop of them vectorises. Each holds for every float, to a few units in the last
   place. A polynomial with unround coefficients was fitted for the least relative error. */

INLINE int32_t single_bits(float x) { return (union { float x; int32_t bits; }){x}.bits; }

INLINE float single_of(int32_t bits) { return (union { int32_t bits; float x; }){bits}.x; }

INLINE float power_of_two(int32_t exponent) { return single_of((exponent + 127) << 23); }

/* Negated, if the sign bit of `sign` is set. */
INLINE float times_sign(float x, float sign) {
    return single_of(single_bits(x) ^ (single_bits(sign) & INT32_MIN));
}

/* Exponentials. */

/* Splits x into k ln 2 + r, and returns exp(r) - 1. */
INLINE float expm1_reduced(float x, int32_t *k) {
    const float n = MAD(x, 1.44269504f, 0x1.8p23f) - 0x1.8p23f;
    const float r = MAD(n, -1.42860677e-6f, MAD(n, -0x1.62e4p-1f, x));
    *k = (int32_t)n;
    return MAD(r * r,
               POLYNOMIAL(float, MAD, r, 0.5f, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040),
               r);
}

INLINE float exp_single(float x) {
    int32_t k;
    const float fraction = 1 + expm1_reduced(x > 89 ? 89 : x < -104 ? -104 : x, &k);
    /* In two halves, because 2^k itself may lie outside the range of normal floats. */
    return fraction * power_of_two(k >> 1) * power_of_two(k - (k >> 1));
}

/* (exp(x) - 1) / 4, which is finite wherever sinh is. For a tiny x it underflows. */
INLINE float quarter_expm1(float x) {
    int32_t k;
    const float fraction = expm1_reduced(x > 89.5f ? 89.5f : x < -20 ? -20 : x, &k);
    return MAD(fraction, power_of_two(k - 2), power_of_two(k - 2) - 0.25f);
}

INLINE float expm1_single(float x) {
    return __builtin_fabsf(x) < 0x1p-25f ? x : 4 * quarter_expm1(x);
}

INLINE float sinh_single(float x) {
    const float size = __builtin_fabsf(x), quarter = quarter_expm1(size);
    const float result = 2 * quarter * (1 + 1 / MAD(4, quarter, 1));
    return size < 0x1p-12f ? x : __builtin_copysignf(result, x);
}

INLINE float cosh_single(float x) {
    const float half = MAD(2, quarter_expm1(__builtin_fabsf(x)), 0.5f);
    return half + 0.25f / half;
}

INLINE float tanh_single(float x) {
    int32_t k;
    const float size = __builtin_fabsf(x);
    const float fraction = expm1_reduced(size > 10 ? 20 : 2 * size, &k);
    const float grown = MAD(fraction, power_of_two(k), power_of_two(k) - 1);
    return __builtin_copysignf(grown / (grown + 2), x);
}

/* A quotient of polynomials, below 3.92, where erf rounds to 1. */
INLINE float erf_single(float x) {
    const float size = __builtin_fabsf(x), t = x * x;
    const float above = POLYNOMIAL(float, MAD, t, 1.12837911f, 0.190406561f, 5.27487397e-2f,
                                   3.76562169e-3f, 2.84882961e-4f, 2.05008837e-6f);
    const float below = POLYNOMIAL(float, MAD, t, 1, 0.502076149f, 0.114109151f, 1.4969226e-2f,
                                   1.16253691e-3f, 3.80917372e-5f);
    const float quotient = size * above / below;
    return __builtin_copysignf((size > 3.92f) | (quotient > 1) ? 1 : quotient, x);
}

/* Logarithms. */

/* Splits a positive x into 2^k m, with m from sqrt(1/2) to sqrt(2). Returns log(m) + nudge. */
INLINE float log_reduced(float x, float nudge, float *k) {
    const int32_t least = single_bits(0.70710678f);
    const int32_t bits = single_bits(x * (x < 0x1p-126f ? 0x1p23f : 1)) - least;
    const float f = single_of((bits & 0x7FFFFF) + least) - 1;
    const float tail = POLYNOMIAL(float, MAD, f, -0.499999883f, 0.333333255f, -0.250015848f,
                                  0.200019846f, -0.166090567f, 0.141816349f, -0.132429811f,
                                  0.12905503f, -0.0762306078f);
    *k = (float)(bits >> 23) - (x < 0x1p-126f ? 23 : 0);
    return f + MAD(f * f, tail, nudge);
}

/* The `usual` logarithm, unless x is 0, negative, infinite or NaN. */
INLINE float log_or_special(float x, float usual) {
    const float special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
    return (x > 0) & (x < __builtin_inff()) ? usual : special;
}

INLINE float nudged_log(float x, float nudge) {
    float k;
    const float rest = log_reduced(x, nudge, &k);
    return log_or_special(x, MAD(k, 0x1.62e4p-1f, MAD(k, 1.42860677e-6f, rest)));
}

INLINE float log_single(float x) { return nudged_log(x, 0); }

/* The nudge makes up for the rounding of the sum. */
INLINE float log1p_single(float x) {
    const float sum = 1 + x;
    return __builtin_copysignf(nudged_log(sum, (x - (sum - 1)) / sum), x);
}

INLINE float log2_single(float x) {
    float k;
    const float rest = log_reduced(x, 0, &k);
    return log_or_special(x, MAD(rest, 1.44269504f, k));
}

INLINE float log10_single(float x) {
    float k;
    const float rest = log_reduced(x, 0, &k);
    return log_or_special(x, MAD(k, 0x1.3441p-2f, MAD(rest, 0.434294482f, k * 7.90341716e-7f)));
}

/* Above 2^26, where squares could overflow, these two are log(2x). */
INLINE float asinh_single(float x) {
    const float size = __builtin_fabsf(x), square = x * x;
    const float excess = size + square / (1 + __builtin_sqrtf(1 + square));
    const float result = log1p_single(size > 0x1p26f ? size : excess);
    return __builtin_copysignf(result + (size > 0x1p26f ? 0.693147181f : 0), x);
}

INLINE float acosh_single(float x) {
    const float excess = x - 1 + __builtin_sqrtf((x - 1) * (x + 1));
    const float result = log1p_single(x > 0x1p26f ? x : excess);
    return result + (x > 0x1p26f ? 0.693147181f : x < 1 ? __builtin_nanf("") : 0);
}

INLINE int32_t nonzero_mask(int32_t bits) { return (bits | -bits) >> 31; }

/* By way of doubles, since the exponent magnifies the error of the logarithm. The series are those
   of doubles.h, cut off where they no longer matter to a float. Here and below, special cases are
   joined as bits: GCC does not vectorise conditions on both a scalar and a vector. */
INLINE float power_of_size(float size, float y) {
    const int32_t least = single_bits(0.70710678f), given = single_bits(size);
    const int32_t shift = (given - single_bits(0x1p-126f)) >> 31 & 23; /* for a denormal */
    const int32_t bits = single_bits(size * power_of_two(shift)) - least;
    const double f = single_of((bits & 0x7FFFFF) + least) - 1, s = f / (2 + f);
    const int32_t zero = ~nonzero_mask(given), unbounded = (0x7F7FFFFF - given) >> 31;
    const float k = single_of((~(zero | unbounded) & single_bits((bits >> 23) - shift)) |
                              (zero & single_bits(-__builtin_inff())) | (unbounded & given));
    const double series = POLYNOMIAL(double, MAD_DOUBLE, s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9,
                                     2. / 11, 2. / 13, 2. / 15);
    const double exponent = y * MAD_DOUBLE(k, LN2, s * series);
    const double below = 110 < exponent ? 110 : exponent, held = -110 > below ? -110 : below;
    const double n = MAD_DOUBLE(held, 1 / LN2, ROUNDER) - ROUNDER;
    return double_power_of_two(n) *
           POLYNOMIAL(double, MAD_DOUBLE, MAD_DOUBLE(n, -LN2, held), 1, 1, 1. / 2, 1. / 6, 1. / 24,
                      1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880);
}

INLINE float pow_single(float x, float y) {
    const float size = __builtin_fabsf(x), whole = __builtin_floorf(y), half = 0.5f * whole;
    const int32_t power = single_bits(power_of_size(size, y));
    const int32_t infinity = single_bits(__builtin_inff());
    const int32_t is_nan = (infinity - single_bits(__builtin_fabsf(y))) >> 31;
    const int32_t fraction = nonzero_mask(single_bits(y) ^ single_bits(whole)) | is_nan;
    const int32_t odd =
        ~fraction & nonzero_mask(single_bits(half) ^ single_bits(__builtin_floorf(half)));
    const int32_t is_one = ~nonzero_mask(single_bits(size) ^ single_bits(1)) |
                           ~nonzero_mask(single_bits(y) & INT32_MAX);
    const int32_t finite = nonzero_mask(single_bits(size) ^ infinity);
    const int32_t below_zero = single_bits(x) >> 31 & nonzero_mask(single_bits(size)) & finite;
    const int32_t nan = below_zero & fraction & single_bits(__builtin_nanf(""));
    const int32_t sign = single_bits(x) & odd & INT32_MIN;
    return single_of((is_one & single_bits(1)) | (~is_one & power) | nan | sign);
}

/* Angles. */

#define HALF_PI 1.57079637f
#define HALF_PI_LOW -4.37113883e-8f

/* x / 2 pi, less the nearest whole number. The constant comes in parts of 28 bits, whose products
   with a float are exact, so whole turns drop out at any size. */
INLINE double turns_of(float x) {
    const double parts[] = {0x1.45f306cp-3, 0x1.c9c882ap-31, 0x1.4fe13a8p-61, 0x1.f47d4dp-88,
                            0x1.bb81b6cp-115};
    double turns = 0;
    _Pragma("GCC unroll 5") for (int i = 0; i < 5; i++) {
        turns = MAD_DOUBLE(x, parts[i], turns);
        turns -= __builtin_rint(turns);
    }
    return MAD_DOUBLE(x, 0x1.4acc9e21c821p-145, turns);
}

/* Of at most a quarter of a turn. */
INLINE float sin_of_turns(double turns) {
    return turns * POLYNOMIAL(double, MAD_DOUBLE, turns * turns, 6.2831852737907097,
                              -41.341677478357823, 81.602231240182789, -76.574992119301584,
                              39.710917655880351);
}

INLINE float sin_far_single(float x) {
    const double turns = turns_of(__builtin_fabsf(x));
    const double mirrored = __builtin_copysign(0.5, turns) - turns;
    return times_sign(sin_of_turns(__builtin_fabs(turns) > 0.25 ? mirrored : turns), x);
}

INLINE float cos_far_single(float x) { return sin_of_turns(0.25 - __builtin_fabs(turns_of(x))); }

/* An angle that is not far needs only two parts of the constant. */
INLINE int is_far_single(float x) { return __builtin_fabsf(x) > 0x1p22f; }

/* x / 2 pi, less the nearest number of half turns. `sign` is the sign bit if that is odd. */
INLINE double near_turns_of(float x, uint64_t *sign) {
    const double rounded = MAD_DOUBLE(x, 0.15915494309189535, ROUNDER / 2);
    *sign = double_bits(rounded) << 63;
    return MAD_DOUBLE(x, 0x1.c9c882a53f84fp-31,
                      MAD_DOUBLE(x, 0x1.45f306cp-3, -(rounded - ROUNDER / 2)));
}

INLINE float sin_near_single(float x) {
    uint64_t sign;
    const double turns = near_turns_of(x, &sign);
    return sin_of_turns(double_of(double_bits(turns) ^ sign));
}

INLINE float cos_near_single(float x) {
    uint64_t sign;
    const double turns = 0.25 - __builtin_fabs(near_turns_of(x, &sign));
    return sin_of_turns(double_of(double_bits(turns) ^ sign));
}

/* A near angle has the same result whether or not there is a far one beside it. */
INLINE float sin_single(float x, int may_be_far) {
    return may_be_far & is_far_single(x) ? sin_far_single(x) : sin_near_single(x);
}

INLINE float cos_single(float x, int may_be_far) {
    return may_be_far & is_far_single(x) ? cos_far_single(x) : cos_near_single(x);
}

/* asin(size) up to 1/2. Above that it is acos(size) / 2, which is asin(sqrt((1 - size) / 2)). */
INLINE float asin_reduced(float size) {
    const float square = size > 0.5f ? 0.5f - 0.5f * size : size * size;
    const float sine = size > 0.5f ? __builtin_sqrtf(square) : size;
    const float tail = POLYNOMIAL(float, MAD, square, 0.166667539f, 0.0749524178f, 0.0454770971f,
                                  0.0241476118f, 0.0422185462f);
    return MAD(sine * square, tail, sine);
}

INLINE float asin_single(float x) {
    const float size = __builtin_fabsf(x), angle = asin_reduced(size);
    return __builtin_copysignf(size > 0.5f ? HALF_PI - (2 * angle - HALF_PI_LOW) : angle, x);
}

INLINE float acos_single(float x) {
    const float angle = asin_reduced(__builtin_fabsf(x));
    const float level = HALF_PI - (__builtin_copysignf(angle, x) - HALF_PI_LOW);
    return x > 0.5f ? 2 * angle : x < -0.5f ? 2 * (HALF_PI - (angle - HALF_PI_LOW)) : level;
}

INLINE float atan2_single(float y, float x) {
    const float rise = __builtin_fabsf(y), run = __builtin_fabsf(x);
    const float quotient = (rise > run ? run : rise) / (rise > run ? rise : run);
    const float slope = rise != run ? quotient : rise == 0 ? 0 : 1, square = slope * slope;
    const float tail = POLYNOMIAL(float, MAD, square, -0.333331527f, 0.199937725f, -0.142110524f,
                                  0.106659931f, -0.0755218928f, 0.0432115632f, -0.0163677439f,
                                  0.00292064605f);
    const float nearest = MAD(slope * square, tail, slope);
    const float acute = rise > run ? HALF_PI - (nearest - HALF_PI_LOW) : nearest;
    const float obtuse = 2 * HALF_PI - (acute - 2 * HALF_PI_LOW);
    return __builtin_copysignf(single_bits(x) < 0 ? obtuse : acute, y);
}
