/* Convolution and its gradients: which algorithm takes a job, with which layout of filters. */

#include "direct.h"
#include "sparse.h"
#include "winograd.h"
#include "winograd_to_filters.h"

typedef void Algorithm(const Job *job, Arena *arena);

typedef struct {
    const Job *from, *to;
} Turning;

static void turn_filter(const void *argument, int64_t output, int64_t thread) {
    const Turning *turning = argument;
    const Job *job = turning->to;
    const int64_t filter = filter_size(job), taps = tap_count(job);
    const int64_t rows = job->has_channels_last ? taps : filter / taps, columns = filter / rows;
    const Matrix from = {turning->from->w + output * filter, 1, rows};
    copy_block(job->w + output * filter, columns, from, rows, columns);
}

/* The job with its filters in that layout. Unless they are already, that is in scratch memory. */
static Job in_layout(const Job *job, Arena *arena, int has_channels_last) {
    Job turned = *job;
    const int are_alike = tap_count(job) == 1 || job->channels == job->groups;
    if (job->has_channels_last != has_channels_last && !are_alike)
        turned.w = take(arena, weight_count(job)), turned.has_channels_last = has_channels_last;
    return turned;
}

static void copy_filters(const Job *from, const Job *to) {
    if (from->scratch && from->w != to->w)
        share(to, turn_filter, &(Turning){from, to}, to->outputs);
}

/* The functions below return the end of the scratch memory that they use. */

static uintptr_t convolve(const Job *given, Arena arena) {
    const Job job = in_layout(given, &arena, 0);
    copy_filters(given, &job);
    (suits_winograd(&job) ? winograd : direct)(&job, &arena);
    return arena.next;
}

/* Takes each run of the images that are not sparse. */
static uintptr_t dense_to_images(const Job *given, Arena arena, const int32_t *is_sparse) {
    Algorithm *const algorithm = suits_winograd(given) ? winograd_to_images : direct_to_images;
    const Job job = in_layout(given, &arena, 0);
    if (!job.scratch) return algorithm(&job, &arena), arena.next;
    copy_filters(given, &job);
    for (int64_t first = 0, stop; first < job.images; first = stop + 1) {
        for (stop = first; stop < job.images && !is_sparse[stop];) stop++;
        Job run = job;
        run.images = stop - first, run.x = image_of(&job, first), run.y = results_of(&job, first);
        if (run.images) algorithm(&run, &(Arena){arena.next});
    }
    return arena.next;
}

/* Each image decides for itself, so its result does not depend on its neighbours in the batch. */
static uintptr_t to_images(const Job *job, Arena arena) {
    int32_t *is_sparse = take(&arena, job->images);
    int64_t count = 0;
    for (int64_t n = 0; job->scratch && n < job->images; n++)
        count += is_sparse[n] = suits_sparse(job) && is_mostly_zeros(job, n, 1, 0);
    if (count && !is_finite(job->w, weight_count(job)))
        count = 0, memset(is_sparse, 0, job->images * sizeof *is_sparse);
    Arena own = arena;
    if (job->scratch ? count : suits_sparse(job)) {
        const Job turned = in_layout(job, &own, 1);
        copy_filters(job, &turned);
        sparse_to_images(&turned, &own, is_sparse);
    }
    return greatest(own.next, count < job->images ? dense_to_images(job, arena, is_sparse) : 0);
}

static uintptr_t to_filters_by(const Job *given, Arena arena, int is_sparse) {
    const Job job = in_layout(given, &arena, is_sparse);
    if (is_sparse) sparse_to_filters(&job, &arena);
    else (suits_winograd(&job) ? winograd_to_filters : direct_to_filters)(&job, &arena);
    copy_filters(&job, given);
    return arena.next;
}

static uintptr_t to_filters(const Job *job, Arena arena) {
    if (!job->scratch)
        return greatest(to_filters_by(job, arena, 0), to_filters_by(job, arena, suits_sparse(job)));
    const int is_sparse = suits_sparse(job) && is_mostly_zeros(job, 0, job->images, 1) &&
                          is_finite(job->x, job->images * image_size(job));
    return to_filters_by(job, arena, is_sparse);
}

/* Given a job with no scratch memory, these only return how many bytes it needs. */

int64_t dpt_convolution(const Job *job) { return convolve(job, (Arena){(uintptr_t)job->scratch}); }

int64_t dpt_convolution_to_images(const Job *job) {
    return to_images(job, (Arena){(uintptr_t)job->scratch});
}

int64_t dpt_convolution_to_filters(const Job *job) {
    return to_filters(job, (Arena){(uintptr_t)job->scratch});
}
