/* What keeps the rounding error of a sum from growing with its length. The limits are mirrored in,
   and explained by, ops/summation.py. */

#include <stdint.h>
#include <stdlib.h>

enum { LONGEST_PLAIN_SUM = 512, RUN = 64, DEEPEST_PLAIN_PRODUCT = 4096 };

/* Running sums in single precision, which spill into double before they grow long. */
typedef struct {
    float *sums;
    double *totals; /* untouched until the first spill */
    int64_t size;
    int64_t terms, has_spilled;
} Accumulator;

static __attribute__((noinline, unused)) void spill(Accumulator *a) {
    float *sums = a->sums;
    double *totals = a->totals;
    if (a->has_spilled) {
        _Pragma("omp simd") for (int64_t i = 0; i < a->size; i++) totals[i] += sums[i], sums[i] = 0;
    } else {
        _Pragma("omp simd") for (int64_t i = 0; i < a->size; i++) totals[i] = sums[i], sums[i] = 0;
    }
    a->terms = 0, a->has_spilled = 1;
}

/* To be called before at most so many terms are added to each sum. */
static inline void expect_terms(Accumulator *a, int64_t terms) {
    if (a->terms + terms > LONGEST_PLAIN_SUM) spill(a);
    a->terms += terms;
}

/* Leaves the whole sums in `sums`. */
static inline void finish_sums(const Accumulator *a) {
    if (!a->has_spilled) return;
    _Pragma("omp simd") for (int64_t i = 0; i < a->size; i++) a->sums[i] += a->totals[i];
}

/* Memory, to be freed, for the partial results that a pairwise sum holds at once: one for each time
   that its terms can be halved. Without it, the caller takes the sum in turn. */
static inline char *allocate_partials(int64_t terms, int64_t bytes_each) {
    return aligned_alloc(64, ((64 - __builtin_clzll(terms)) * bytes_each + 63) / 64 * 64);
}
