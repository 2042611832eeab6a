/* A window that slides over dense float images of shape [N, H, W, C]. Mirrored in convolution.py,
   which also sees to it that no offset within an image or the filters overflows 32 bits. */

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(32), aligned(4)));
enum { LANES = 8 };

typedef struct {
    int64_t size, count, window, stride, dilation, before; /* `count` windows fit; before: padding */
} Axis;

typedef struct {
    int64_t images, channels, outputs, groups;
    Axis down, across;
    float *x, *y;    /* the images, and a result for each window: or their gradients */
    float *w;        /* [outputs, window down, window across, channels / groups] */
    int32_t *places; /* like y, or null */
    char *room;
} Job;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t image_size(const Job *job) {
    return job->down.size * job->across.size * job->channels;
}

INLINE int64_t window_count(const Job *job) { return job->down.count * job->across.count; }

INLINE float *image_of(const Job *job, int64_t n) { return job->x + n * image_size(job); }

INLINE float *results_of(const Job *job, int64_t n) {
    return job->y + n * window_count(job) * job->outputs;
}
