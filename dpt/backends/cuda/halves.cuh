// 16-bit floats that are stored as such and computed with as float.

struct float16_t {
    __half bits;
    float16_t() = default;
    INLINE float16_t(float x) : bits(__float2half_rn(x)) {}
    INLINE operator float() const { return __half2float(bits); }
};

struct bfloat16_t {
    __nv_bfloat16 bits;
    bfloat16_t() = default;
    INLINE bfloat16_t(float x) : bits(__float2bfloat16_rn(x)) {}
    INLINE operator float() const { return __bfloat162float(bits); }
};
