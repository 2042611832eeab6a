/* A job's scratch memory. An algorithm first takes all that it needs, and stops there if the job
   has none yet: which is how the need is measured. */

#include "images.h"

typedef struct {
    uintptr_t next;
} Arena;

static void *take(Arena *arena, int64_t words) {
    void *part = (void *)arena->next;
    arena->next += round_up(words * 4, 64);
    return part;
}

/* One for each thread. */
typedef struct {
    float *first;
    int64_t stride;
} Buffers;

static Buffers take_buffers(const Job *job, Arena *arena, int64_t words) {
    const int64_t stride = round_up(words, LINE);
    return (Buffers){take(arena, job->most_threads * stride), stride};
}

INLINE void *buffer_of(Buffers buffers, int64_t thread) {
    return buffers.first + thread * buffers.stride;
}

/* The totals of an Accumulator, which needs none if it is given few terms. */
static Buffers take_totals(const Job *job, Arena *arena, int64_t size, int64_t most_terms) {
    return take_buffers(job, arena, most_terms > LONGEST_PLAIN_SUM ? 2 * size : 0);
}

OUTLINED int32_t *take_multiples(const Job *job, Arena *arena, int64_t count, int64_t step) {
    int32_t *table = take(arena, count);
    for (int64_t i = 0; job->scratch && i < count; i++) table[i] = i * step;
    return table;
}

/* Each part of the images gives a gradient of the filters, and those are added in their order. */
typedef struct {
    int64_t count;
    float *others; /* the first part writes to the job's own */
} Parts;

static Parts take_parts(const Job *job, Arena *arena, int64_t count) {
    return (Parts){count, take(arena, (count - 1) * weight_count(job))};
}

INLINE float *gradient_of(const Job *job, Parts parts, int64_t part) {
    return part ? parts.others + (part - 1) * weight_count(job) : job->w;
}

static void add_parts(const Job *job, Parts parts) {
    const int64_t count = weight_count(job);
    for (int64_t part = 1; part < parts.count; part++) {
        const float *other = gradient_of(job, parts, part);
        _Pragma("omp simd") for (int64_t k = 0; k < count; k++) job->w[k] += other[k];
    }
}

typedef struct {
    int64_t start, stop;
} Range;

/* One of so many ranges that are about equal, and begin at multiples of `step`. */
INLINE Range range_of(int64_t size, int64_t step, int64_t index, int64_t count) {
    const int64_t steps = parts_of(size, step);
    return (Range){steps * index / count * step, least(steps * (index + 1) / count * step, size)};
}
