/* 16-bit floats, which a loop stores as bits and computes with as float. Compilers differ about
   their own such types, and do not vectorise them. All rounding is to the nearest even. */

INLINE float load_bfloat16(uint16_t bits) { return single_of((uint32_t)bits << 16); }

INLINE float round_bfloat16(float x) {
    const uint32_t bits = single_bits(x);
    return single_of((x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

/* Of a number that is rounded already. */
INLINE uint16_t store_bfloat16(float x) { return single_bits(x) >> 16; }

enum { FLOAT16_REBIAS = (127 - 15) << 23, FLOAT_EXPONENT = 0x7F800000 };

INLINE float load_float16(uint16_t bits) {
    const int32_t size = bits & 0x7FFF;
    const uint32_t wide = size >= 0x7C00 ? size << 13 | FLOAT_EXPONENT : (size << 13) + FLOAT16_REBIAS;
    return single_of((size < 0x400 ? single_bits(size * 0x1p-24f) : wide) | (bits & 0x8000u) << 16);
}

/* Adding a number 2^13 times as large, and taking it off again, drops the last 13 bits. */
INLINE float round_float16(float x) {
    const float size = __builtin_fabsf(x), power = single_of(single_bits(x) & FLOAT_EXPONENT);
    const float larger = (power < 0x1p-14f ? 0x1p-14f : power) * 0x1p13f;
    return __builtin_copysignf(size >= 65520 ? __builtin_inff() : size + larger - larger, x);
}

INLINE uint16_t store_float16(float x) {
    const float size = __builtin_fabsf(x);
    const uint32_t normal = (single_bits(size) - FLOAT16_REBIAS) >> 13;
    const uint32_t small = single_bits(size + 0.5f) & 0x3FF, special = size != size ? 0x7E00 : 0x7C00;
    return (size < 0x1p-14f ? small : size < 65536 ? normal : special) | (single_bits(x) >> 16 & 0x8000);
}
