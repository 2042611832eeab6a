/* Layer norm, RMS norm and their gradients, on dense rows in single precision. RowNorm is mirrored
   in calls.py.

   A thread takes a run of rows at a time. The runs depend on the sizes alone, and each has its own
   sums for the gradients of the weight and the bias. */

#include "../include/summation.h"
#include "../include/threads.h"
#include "../include/vectors.h"

typedef struct {
    int64_t rows, width, is_centered, run;
    double epsilon;
    const float *x, *weight, *bias, *g;
    float *out, *weight_gradient, *bias_gradient;
    float *sums; /* [runs, 2, width] */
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
OUTLINED void wide_row(const RowNorm *job, const float *x, const float *g, float *out,
                       float *sums) {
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
    float *weight_gradient = sums, *bias_gradient = sums + width;
    EACH_COLUMN {
        const double standard = (x[i] - mean) * factor;
        out[i] = ((double)g[i] * weight[i] - shared - standard * aligned) * factor;
        weight_gradient[i] += g[i] * standard;
        bias_gradient[i] += g[i];
    }
}

#define EACH_ROW \
    for (int64_t row = item * job->run; row < least(job->rows, (item + 1) * job->run); row++)

static void normalize_run(const void *argument, int64_t item, int64_t thread) {
    const RowNorm *job = argument;
    const int64_t width = job->width;
    const float *weight = job->weight, *bias = job->bias;
    EACH_ROW {
        const float *x = job->x + row * width;
        float *out = job->out + row * width;
        const Statistics s = statistics(job, x, width);
        if (!s.is_accurate) {
            wide_row(job, x, 0, out, 0);
            continue;
        }
        EACH_COLUMN out[i] = (x[i] - s.mean) * s.factor * weight[i] + bias[i];
    }
}

static void pull_run(const void *argument, int64_t item, int64_t thread) {
    const RowNorm *job = argument;
    const int64_t width = job->width;
    const float *weight = job->weight;
    float *weight_gradient = job->sums + item * 2 * width, *bias_gradient = weight_gradient + width;
    EACH_COLUMN weight_gradient[i] = bias_gradient[i] = 0;
    EACH_ROW {
        const float *x = job->x + row * width, *g = job->g + row * width;
        float *out = job->out + row * width;
        const Statistics s = statistics(job, x, width);
        if (!s.is_accurate) {
            wide_row(job, x, g, out, weight_gradient);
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
}

static void for_each_run(Work *work, const RowNorm *job) {
    for_each_item(work, job, parts_of(job->rows, job->run), threads_for(job->rows * job->width));
}

/* In double precision, since the runs may be many. */
static void add_runs(const RowNorm *job, float *gradient, const float *sums) {
    enum { STRIP = 256 };
    for (int64_t start = 0; start < job->width; start += STRIP) {
        const int64_t width = least(STRIP, job->width - start);
        double totals[STRIP];
        EACH_COLUMN totals[i] = 0;
        for (int64_t item = 0; item < parts_of(job->rows, job->run); item++) {
            const float *terms = sums + item * 2 * job->width + start;
            EACH_COLUMN totals[i] += terms[i];
        }
        EACH_COLUMN gradient[start + i] = totals[i];
    }
}

void dpt_row_norm(const RowNorm *job) { for_each_run(normalize_run, job); }

void dpt_row_norm_gradient(const RowNorm *job) {
    for_each_run(pull_run, job);
    add_runs(job, job->weight_gradient, job->sums);
    add_runs(job, job->bias_gradient, job->sums + job->width);
}
