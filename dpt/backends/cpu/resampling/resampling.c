/* Weighted sums of rows, and their gradients. See ops/resampling.py. Mirrored in calls.py. */

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH(c, count) _Pragma("omp simd") for (int64_t c = 0; c < (count); c++)

typedef struct {
    int64_t slabs, size, results, taps, width;
    int64_t table_step; /* from one slab's tables to the next's, or 0 if they share them */
    float *x, *y;       /* [slabs, size, width] and [slabs, results, width] */
    const int64_t *index;
    float *weights;
    const float *zeros; /* the row that a tap outside the axis reads */
    double *totals;     /* [size, width], if a row may get too many terms for float; or null */
} Job;

INLINE int is_inside(Job job, int64_t row) { return (uint64_t)row < (uint64_t)job.size; }

INLINE const float *row_at(Job job, int64_t row) {
    return is_inside(job, row) ? job.x + row * job.width : job.zeros;
}

INLINE void resample(Job job) {
    for (int64_t i = 0; i < job.results; i++) {
        float *restrict y = job.y + i * job.width;
        const int64_t *index = job.index + i * job.taps;
        const float *weights = job.weights + i * job.taps, *first = row_at(job, index[0]);
        EACH(c, job.width) y[c] = weights[0] * first[c];
        for (int64_t k = 1; k < job.taps; k++) {
            const float *x = row_at(job, index[k]), weight = weights[k];
            EACH(c, job.width) y[c] += weight * x[c];
        }
    }
}

#define ADD_TO(totals)                                                       \
    memset(totals, 0, job.size * job.width * sizeof *totals);                \
    for (int64_t i = 0, at = 0; i < job.results; i++)                        \
        for (int64_t k = 0; k < job.taps; k++, at++) {                       \
            if (!is_inside(job, job.index[at])) continue;                    \
            const float *y = job.y + i * job.width, weight = job.weights[at]; \
            const int64_t start = job.index[at] * job.width;                 \
            EACH(c, job.width) totals[start + c] += weight * y[c];           \
        }

INLINE void to_entries(Job job) {
    if (job.totals) {
        ADD_TO(job.totals)
        EACH(c, job.size * job.width) job.x[c] = job.totals[c];
    } else {
        ADD_TO(job.x)
    }
}

/* Only for tables that belong to one slab. */
INLINE void to_weights(Job job) {
    for (int64_t i = 0, at = 0; i < job.results; i++)
        for (int64_t k = 0; k < job.taps; k++, at++) {
            const float *x = row_at(job, job.index[at]), *y = job.y + i * job.width;
            enum { LANES = 8 };
            float lanes[LANES] = {0}, total = 0;
            int64_t done = 0;
            for (; done + LANES <= job.width; done += LANES)
                EACH(c, LANES) lanes[c] += x[done + c] * y[done + c];
            for (; done < job.width; done++) total += x[done] * y[done];
            for (int c = 0; c < LANES; c++) total += lanes[c];
            job.weights[at] = total;
        }
}

/* Rows of one element, as along an image's last axis, get loops of their own. */
#define OP(name, work)                                       \
    void dpt_##name(const Job *given) {                      \
        Job job = *given;                                    \
        for (int64_t slab = 0; slab < job.slabs; slab++) {   \
            Job narrow = job;                                \
            narrow.width = 1;                                \
            job.width == 1 ? work(narrow) : work(job);       \
            job.x += job.size * job.width;                   \
            job.y += job.results * job.width;                \
            job.index += job.table_step;                     \
            job.weights += job.table_step;                   \
        }                                                    \
    }

OP(resample, resample)
OP(resample_to_entries, to_entries)
OP(resample_to_weights, to_weights)
