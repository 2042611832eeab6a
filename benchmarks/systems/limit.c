/* Multiply-adds on registers alone, as fast as a core can make them. */

#include "../../dpt/backends/cpu/include/vectors.h"

enum { CHAINS = 12 };

/* Returns how many operations it made. */
double multiply_add(int64_t turns, float factor, float *result) {
    Vector sums[CHAINS];
    UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = (Vector){0} + (float)i;
    for (int64_t turn = 0; turn < turns; turn++)
        UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    UNROLLED for (int i = 0; i < CHAINS; i++) *result += sum_of_lanes(sums[i]);
    return 2.0 * CHAINS * LANES * turns;
}
