/* The transforms of Winograd's minimal filtering for 3 x 3 windows, along one axis, in place on
   elements that lie `s` apart. */

#include "../include/vectors.h"

typedef void Transform(Vector *x, int s);

/* Along both axes of a square of `side` by `side`, of which the first `given` rows hold anything
   and the first `needed` columns are wanted. */
INLINE void transform(Transform *along, Vector *x, int side, int given, int needed) {
    UNROLLED for (int i = 0; i < given; i++) along(x + side * i, 1);
    UNROLLED for (int j = 0; j < needed; j++) along(x + j, side);
}

/* For 2 x 2 results, with 16 products in place of 36. These only add and halve, so they round about
   as well as the plain sum, and a window of zeros gives exactly zero. */

INLINE void small_pixels_in(Vector *x, int s) {
    const Vector a = x[0], b = x[s], c = x[2 * s], d = x[3 * s];
    x[0] = a - c, x[s] = b + c, x[2 * s] = c - b, x[3 * s] = b - d;
}

INLINE void small_filters_in(Vector *x, int s) {
    const Vector ends = x[0] + x[2 * s], middle = x[s];
    x[3 * s] = x[2 * s], x[s] = (ends + middle) * 0.5f, x[2 * s] = (ends - middle) * 0.5f;
}

INLINE void small_results_out(Vector *x, int s) {
    x[0] += x[s] + x[2 * s], x[s] -= x[2 * s] + x[3 * s];
}

/* For 4 x 4 results, with 36 products in place of 144. Rounding here spreads over the whole square,
   so only the gradient of the filters uses them, which is a sum over all squares anyway. The points
   are 0, +-A, +-B and infinity. They lose less than half as much as the usual 1 and 2. */

#define A 0.625f
#define B 1.5f

INLINE void large_pixels_in(Vector *x, int s) {
    const Vector even_a = x[4 * s] - B * B * x[2 * s], odd_a = x[3 * s] - B * B * x[s];
    const Vector even_b = x[4 * s] - A * A * x[2 * s], odd_b = x[3 * s] - A * A * x[s];
    x[0] = even_a - A * A * (x[2 * s] - B * B * x[0]);
    x[5 * s] = (x[5 * s] - B * B * x[3 * s]) - A * A * odd_a;
    x[s] = even_a + A * odd_a, x[2 * s] = even_a - A * odd_a;
    x[3 * s] = even_b + B * odd_b, x[4 * s] = even_b - B * odd_b;
}

INLINE void large_results_in(Vector *x, int s) {
    const Vector even_a = x[0] + A * A * x[2 * s], odd_a = x[s] + A * A * x[3 * s];
    const Vector even_b = x[0] + B * B * x[2 * s], odd_b = x[s] + B * B * x[3 * s];
    x[5 * s] = x[3 * s];
    x[s] = even_a + A * odd_a, x[2 * s] = even_a - A * odd_a;
    x[3 * s] = even_b + B * odd_b, x[4 * s] = even_b - B * odd_b;
}

INLINE void large_filters_out(Vector *x, int s) {
    const float scale = 0.5 / (A * A - B * B); /* over its square, the weight of a point */
    const Vector sum_a = x[s] + x[2 * s], sum_b = x[3 * s] + x[4 * s];
    const Vector odd = (x[s] - x[2 * s]) * (scale / A) - (x[3 * s] - x[4 * s]) * (scale / B);
    x[0] = x[0] * (1 / (A * A * B * B)) + sum_a * (scale / (A * A)) - sum_b * (scale / (B * B));
    x[s] = odd, x[2 * s] = x[5 * s] + (sum_a - sum_b) * scale;
}

#undef A
#undef B
