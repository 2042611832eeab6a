/* A Body (see loop.h) for Python's `%` or `//` of floats, as NumPy computes them. No expression can
   be both exact and vectorised, so it chooses a way for each tile. IS_REMAINDER selects the op. */

INLINE float finish_division(float x, float y, float rest) {
    const int is_opposed = (rest != 0) & ((y < 0) != (rest < 0));
    if (IS_REMAINDER) return rest == 0 ? __builtin_copysignf(0, y) : is_opposed ? rest + y : rest;
    const float quotient = (x - rest) / y - (is_opposed ? 1.f : 0.f), whole = floor(quotient);
    const float nearest = quotient - whole > 0.5f ? whole + 1 : whole;
    return y == 0 ? x / y : quotient == 0 ? __builtin_copysignf(0, x / y) : nearest;
}

void KERNEL(int64_t count, char **operands) {
    const float *x = (const float *)operands[0], *y = (const float *)operands[1];
    float *z = (float *)operands[2];
    int64_t easy = 0; /* where the quotient is small, doubles give the remainder exactly */
    _Pragma("omp simd reduction(+: easy)") for (int64_t i = 0; i < count; i++)
        easy += (__builtin_fabsf(x[i]) < 0x1p26f * __builtin_fabsf(y[i])) &
                (__builtin_fabsf(y[i]) < 0x1p100f);
    if (easy < count) {
        for (int64_t i = 0; i < count; i++)
            z[i] = finish_division(x[i], y[i], __builtin_fmodf(x[i], y[i]));
        return;
    }
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {
        const double whole = (int32_t)((double)x[i] / y[i]);
        z[i] = finish_division(x[i], y[i], x[i] - whole * y[i]);
    }
}
