/* Picks out the elements of a vector that are not zero, for the kernels that skip the others. */

/* A set of lanes, with a bit for each. */
INLINE unsigned nonzero_lanes(Vector x) {
#ifdef __AVX__
    return _mm256_movemask_ps((__m256)(x != 0));
#else
    unsigned set = 0;
    for (int lane = 0; lane < LANES; lane++) set |= (x[lane] != 0) << lane;
    return set;
#endif
}

/* For each set of lanes, their numbers, one to a byte. */
static uint64_t lanes_of[1 << LANES];

__attribute__((constructor)) static void number_lanes(void) {
    for (int set = 1; set < 1 << LANES; set++)
        lanes_of[set] = lanes_of[set & (set - 1)] << 8 | __builtin_ctz(set);
}

/* The same numbers, one to a lane. */
INLINE Integers lane_numbers(unsigned set) {
#ifdef __AVX2__
    return (Integers)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(lanes_of[set]));
#else
    Integers numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = (uint8_t)(lanes_of[set] >> 8 * lane);
    return numbers;
#endif
}
