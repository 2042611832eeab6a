/* Weighted sums of rows, and their gradients. See ops/resampling.py. Mirrored in calls.py. */

#include "../include/threads.h"
#include "../include/vectors.h"

#define EACH(c, count) _Pragma("omp simd") for (int64_t c = 0; c < (count); c++)

typedef struct {
    int64_t slabs, size, results, taps, width;
    int64_t table_step; /* from one slab's tables to the next's, or 0 if they share them */
    float *x, *y;       /* [slabs, size, width] and [slabs, results, width] */
    const int64_t *index;
    float *weights;
    const float *zeros; /* the row that a tap outside the axis reads */
    double *totals;     /* [size, width], if a row may get too many terms for float; or null */
    int64_t most_threads; /* for which there are totals */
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
            enum { RUNS = 8 };
            float runs[RUNS] = {0}, total = 0;
            int64_t done = 0;
            for (; done + RUNS <= job.width; done += RUNS)
                EACH(c, RUNS) runs[c] += x[done + c] * y[done + c];
            for (; done < job.width; done++) total += x[done] * y[done];
            for (int c = 0; c < RUNS; c++) total += runs[c];
            job.weights[at] = total;
        }
}

INLINE int64_t slab_cost(const Job *job) { return job->results * job->taps * job->width; }

INLINE int64_t slabs_per_item(const Job *job) { return parts_of(LEAST_SHARE, slab_cost(job)); }

INLINE Job slab_of(const Job *whole, int64_t slab, int64_t thread) {
    Job job = *whole;
    job.x += slab * job.size * job.width, job.y += slab * job.results * job.width;
    job.index += slab * job.table_step, job.weights += slab * job.table_step;
    if (job.totals) job.totals += thread * job.size * job.width;
    return job;
}

static void share_slabs(Work *work, const Job *job) {
    int64_t threads = threads_for(job->slabs * slab_cost(job));
    if (job->totals) threads = least(threads, job->most_threads);
    for_each_item(work, job, parts_of(job->slabs, slabs_per_item(job)), threads);
}

/* Rows of one element, as along an image's last axis, get loops of their own. */
#define OP(name, work)                                                                    \
    static void name##_slabs(const void *argument, int64_t item, int64_t thread) {        \
        const Job *whole = argument;                                                      \
        const int64_t count = slabs_per_item(whole), first = item * count;                \
        for (int64_t slab = first; slab < least(first + count, whole->slabs); slab++) {   \
            Job job = slab_of(whole, slab, thread), narrow = job;                         \
            narrow.width = 1;                                                             \
            job.width == 1 ? work(narrow) : work(job);                                    \
        }                                                                                 \
    }                                                                                     \
    void dpt_##name(const Job *job) { share_slabs(name##_slabs, job); }

OP(resample, resample)
OP(resample_to_entries, to_entries)
OP(resample_to_weights, to_weights)
