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

/* cos(2 pi x), by the series of the sine of at most a quarter of a turn. */
INLINE double cos_of_turns(double x) {
    const double off = x - floor(x) - 0.5;
    const double angle = ((off < 0 ? -off : off) - 0.25) * 6.283185307179586, t = angle * angle;
    double series = 1 - t * (1. / 342) * (1 - t * (1. / 420));
    series = 1 - t * (1. / 156) * (1 - t * (1. / 210) * (1 - t * (1. / 272) * series));
    series = 1 - t * (1. / 42) * (1 - t * (1. / 72) * (1 - t * (1. / 110) * series));
    return angle * (1 - t * (1. / 6) * (1 - t * (1. / 20) * series));
}
