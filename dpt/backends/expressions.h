/* What the expression of an op may call on every device, besides the C library's mathematics. */

INLINE uint64_t mix_state(uint64_t key, uint64_t index) {
    return key + (index + 1) * 0x9E3779B97F4A7C15u;
}

INLINE uint64_t scramble(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

INLINE uint64_t mix(uint64_t key, uint64_t index) { return scramble(mix_state(key, index)); }
