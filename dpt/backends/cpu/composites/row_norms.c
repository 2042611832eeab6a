/* Layer norm, RMS norm and their gradients, on dense rows in single precision. RowNorm is mirrored
   in calls.py. */

#include "../include/summation.h"
#include "../include/tiles.h"

typedef struct {
    int64_t rows, width, is_centered;
    double epsilon;
    const float *x, *weight, *bias, *g;
    float *out, *weight_gradient, *bias_gradient;
    double *totals; /* for both of those gradients */
} RowNorm;

#define VECTOR(row) (*(const Vector *)((row) + i))
#define NUMBER(row) (row)[i]
#define EACH_COLUMN _Pragma("omp simd") for (int64_t i = 0; i < width; i++)

/* The mean over a row of TERM(AT), where AT reads an operand. The order of the sum is fixed. */
#define MEAN(TERM)                                                                         \
    ({                                                                                     \
        Vector sums[4] = {0};                                                              \
        int64_t i = 0;                                                                     \
        while (i + 4 * LANES <= width)                                                     \
            UNROLLED for (int j = 0; j < 4; j++, i += LANES) sums[j] += TERM(VECTOR);      \
        for (; i + LANES <= width; i += LANES) sums[0] += TERM(VECTOR);                    \
        float total = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));             \
        for (; i < width; i++) total += TERM(NUMBER);                                      \
        total / width;                                                                     \
    })

#define INPUT(AT) AT(x)
#define SQUARE(AT) (AT(x) - mean) * (AT(x) - mean)
#define PULL(AT) AT(g) * AT(weight)
#define ALIGNED_PULL(AT) PULL(AT) * (AT(x) - mean)

typedef struct {
    float mean, factor;
    int is_accurate;
} Statistics;

/* Single precision will not do for a long row, for squares near the ends of its range, or where the
   mean is so far above the spread that its rounding would show. */
INLINE Statistics statistics(const RowNorm *job, const float *x, int64_t width) {
    if (width > 4 * LANES * LONGEST_PLAIN_SUM) return (Statistics){0};
    const float mean = job->is_centered ? MEAN(INPUT) : 0;
    const float square = MEAN(SQUARE) + (float)job->epsilon;
    const int is_accurate = square < 1e30f && 64 * square > mean * mean + 1e-28f;
    return (Statistics){mean, 1 / __builtin_sqrtf(square), is_accurate};
}

/* Such rows are done in double precision. */
#define WIDE(row) (double)(row)[start + j]
#define WIDE_MEAN(TERM)                                                                    \
    ({                                                                                     \
        double sums[2 * LANES] = {0}, total = 0;                                           \
        for (int64_t start = 0; start < width; start += 2 * LANES) {                       \
            const int count = least(2 * LANES, width - start);                             \
            _Pragma("omp simd") for (int j = 0; j < count; j++) sums[j] += TERM(WIDE);     \
        }                                                                                  \
        for (int j = 0; j < 2 * LANES; j++) total += sums[j];                              \
        total / width;                                                                     \
    })

/* The row's result or, given `g`, its gradients. */
OUTLINED void wide_row(const RowNorm *job, const float *x, const float *g, float *out) {
    const int64_t width = job->width;
    const float *weight = job->weight, *bias = job->bias;
    const double mean = job->is_centered ? WIDE_MEAN(INPUT) : 0;
    const double factor = 1 / __builtin_sqrt(WIDE_MEAN(SQUARE) + job->epsilon);
    if (!g) {
        EACH_COLUMN out[i] = (x[i] - mean) * factor * weight[i] + bias[i];
        return;
    }
    const double shared = job->is_centered ? WIDE_MEAN(PULL) : 0;
    const double aligned = WIDE_MEAN(ALIGNED_PULL) * factor;
    float *weight_gradient = job->weight_gradient, *bias_gradient = job->bias_gradient;
    EACH_COLUMN {
        const double standard = (x[i] - mean) * factor;
        out[i] = ((double)g[i] * weight[i] - shared - standard * aligned) * factor;
        weight_gradient[i] += g[i] * standard;
        bias_gradient[i] += g[i];
    }
}

void dpt_row_norm(const RowNorm *job) {
    const int64_t width = job->width;
    const float *weight = job->weight, *bias = job->bias;
    for (int64_t row = 0; row < job->rows; row++) {
        const float *x = job->x + row * width;
        float *out = job->out + row * width;
        const Statistics s = statistics(job, x, width);
        if (!s.is_accurate) {
            wide_row(job, x, 0, out);
            continue;
        }
        EACH_COLUMN out[i] = (x[i] - s.mean) * s.factor * weight[i] + bias[i];
    }
}

void dpt_row_norm_gradient(const RowNorm *job) {
    const int64_t width = job->width;
    const float *weight = job->weight;
    float *weight_gradient = job->weight_gradient, *bias_gradient = job->bias_gradient;
    EACH_COLUMN weight_gradient[i] = bias_gradient[i] = 0;
    Accumulator for_weight = {weight_gradient, job->totals, width};
    Accumulator for_bias = {bias_gradient, job->totals + width, width};
    for (int64_t row = 0; row < job->rows; row++) {
        const float *x = job->x + row * width, *g = job->g + row * width;
        float *out = job->out + row * width;
        if (row % RUN == 0) expect_terms(&for_weight, RUN), expect_terms(&for_bias, RUN);
        const Statistics s = statistics(job, x, width);
        if (!s.is_accurate) {
            wide_row(job, x, g, out);
            continue;
        }
        const float mean = s.mean, shared = job->is_centered ? MEAN(PULL) : 0;
        const float aligned = MEAN(ALIGNED_PULL) * s.factor;
        EACH_COLUMN {
            const float standard = (x[i] - mean) * s.factor;
            out[i] = (g[i] * weight[i] - shared - standard * aligned) * s.factor;
            weight_gradient[i] += g[i] * standard;
            bias_gradient[i] += g[i];
        }
    }
    finish_sums(&for_weight), finish_sums(&for_bias);
}
