/* What the expression of an op may call on every device, besides the C library's mathematics. */

INLINE uint64_t mix(uint64_t key, uint64_t index) {
    uint64_t bits = key + (index + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}
