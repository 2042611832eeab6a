/* A window that slides over dense float images of shape [N, H, W, C]. Mirrored in calls.py,
   which also sees to it that no offset within an image or the filters overflows 32 bits. */

#include <pthread.h>

#include "../include/summation.h"
#include "../include/tiles.h"

typedef struct {
    int64_t size, count; /* of pixels and of windows */
    int64_t window, stride, dilation;
    int64_t before; /* padding */
} Axis;

typedef struct {
    int64_t images, channels, outputs, groups;
    Axis down, across;
    float *x, *y;    /* the images, and a result for each window: or their gradients */
    float *w;        /* [outputs, window down, window across, channels / groups] */
    int32_t *argmax; /* like y, or null */
    char *scratch;   /* `scratch_bytes` for each thread */
    int64_t scratch_bytes, most_threads;
    int (*blas_threads)(void);
} Job;

INLINE int64_t image_size(const Job *job) {
    return job->down.size * job->across.size * job->channels;
}

INLINE int64_t window_count(const Job *job) { return job->down.count * job->across.count; }

INLINE float *image_of(const Job *job, int64_t n) { return job->x + n * image_size(job); }

INLINE float *results_of(const Job *job, int64_t n) {
    return job->y + n * window_count(job) * job->outputs;
}

INLINE int64_t filter_size(const Job *job) {
    return job->down.window * job->across.window * job->channels / job->groups;
}

typedef struct {
    Job job;
    void (*work)(const Job *);
    pthread_t thread;
    int has_thread;
} Share;

static void *do_share(void *share) {
    ((Share *)share)->work(&((Share *)share)->job);
    return 0;
}

/* Splits the images among as many threads as BLAS may use. If they each give a gradient of the
   filters, they put it at the end of their scratch memory, and those are added up in order. */
static void in_threads(void work(const Job *), const Job *job, int writes_filters) {
    const int64_t weights = job->outputs * filter_size(job);
    const int64_t count = least(job->most_threads, job->blas_threads ? job->blas_threads() : 1);
    Share shares[count];
    for (int64_t i = count - 1; i >= 0; i--) {
        const int64_t first = job->images * i / count;
        Job own = *job;
        own.images = job->images * (i + 1) / count - first;
        own.x = image_of(job, first), own.y = results_of(job, first);
        if (own.argmax) own.argmax += own.y - job->y;
        own.scratch += i * job->scratch_bytes;
        if (i && writes_filters) own.w = (float *)(own.scratch + job->scratch_bytes) - weights;
        shares[i] = (Share){own, work};
        shares[i].has_thread = i && !pthread_create(&shares[i].thread, 0, do_share, shares + i);
        if (!shares[i].has_thread) do_share(shares + i);
    }
    for (int64_t i = 1; i < count; i++) {
        if (shares[i].has_thread) pthread_join(shares[i].thread, 0);
        for (int64_t k = 0; writes_filters && k < weights; k++) job->w[k] += shares[i].job.w[k];
    }
}

/* Defines the function that Python finds by an op's name. The body is one thread's work. */
#define OP(name, writes_filters)                                               \
    static void name(const Job *job);                                          \
    void dpt_##name(const Job *job) { in_threads(name, job, writes_filters); } \
    static void name(const Job *job)
