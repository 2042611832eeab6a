/* A window that slides over dense float images of shape [N, H, W, C]. Mirrored in calls.py,
   which also sees to it that no offset within an image or the filters overflows 32 bits. */

#include "../include/summation.h"
#include "../include/threads.h"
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
    float *w;        /* [outputs, channels / groups, window down, window across]... */
    int32_t *argmax; /* like y, or null */
    int64_t has_channels_last; /* ...or with the channels last */
    /* The work and its scratch memory are planned for so many images and threads. */
    int64_t most_images, most_threads;
    char *scratch; /* null while the need is measured */
} Job;

INLINE int64_t image_size(const Job *job) {
    return job->down.size * job->across.size * job->channels;
}

INLINE int64_t window_count(const Job *job) { return job->down.count * job->across.count; }

INLINE float *image_of(const Job *job, int64_t n) { return job->x + n * image_size(job); }

INLINE float *results_of(const Job *job, int64_t n) {
    return job->y + n * window_count(job) * job->outputs;
}

INLINE int64_t tap_count(const Job *job) { return job->down.window * job->across.window; }

INLINE int64_t filter_size(const Job *job) { return tap_count(job) * job->channels / job->groups; }

INLINE int64_t weight_count(const Job *job) { return job->outputs * filter_size(job); }

/* The channels that a vector takes. Of a multiple of 8, only the widest can be part full. */
INLINE int lanes_for(int64_t channels) { return LANES > 8 ? least(LANES, channels) : LANES; }

static inline void share(const Job *job, Work *work, const void *plan, int64_t items) {
    for_each_item(work, plan, items, least(job->most_threads, threads_for(INT32_MAX)));
}
