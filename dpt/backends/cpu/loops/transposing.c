/* Copies an array whose elements lie in another order than its target's. Mirrored in
   transposing.py.

   Element by element, each read or each write would fetch a cache line, and with strides that are
   powers of two those lines push one another out. So a square is read in runs into a buffer, and
   written in runs from there. */

#include "../include/threads.h"
#include "planes.h"

enum { MOST_AXES = 8, SIDE = 32, SQUARES_PER_ITEM = 64 };

/* Some axes, taken as one. The last varies fastest, and strides count elements. */
typedef struct {
    int64_t count, axes, shape[MOST_AXES], from[MOST_AXES], to[MOST_AXES];
} Group;

typedef struct {
    Group outer, rows, columns; /* rows are close in the source, and columns dense in the target */
    int64_t itemsize;
    const char *source;
    char *target;
} Job;

/* The offsets of the group's entries from `start` on, at most `most`. Returns how many. */
static int offsets(const Group *group, int64_t start, int most, int64_t *from, int64_t *to) {
    const int count = group->count - start < most ? group->count - start : most;
    const int64_t last = group->axes - 1;
    for (int i = 0; i < count;) {
        int64_t source = 0, target = 0;
        for (int64_t axis = last, rest = start + i; axis >= 0; rest /= group->shape[axis--]) {
            source += rest % group->shape[axis] * group->from[axis];
            target += rest % group->shape[axis] * group->to[axis];
        }
        for (int64_t at = (start + i) % group->shape[last]; at < group->shape[last] && i < count;
             at++, i++, source += group->from[last], target += group->to[last])
            from[i] = source, to[i] = target;
    }
    return count;
}

#define COPY_SQUARE(T)                                                                  \
    {                                                                                   \
        T square[SIDE][SIDE];                                                           \
        for (int j = 0; j < width; j++) {                                               \
            const T *run = (const T *)job->source + source + column_from[j];            \
            for (int i = 0; i < height; i++) square[i][j] = run[row_from[i]];           \
        }                                                                               \
        for (int i = 0; i < height; i++) {                                              \
            T *run = (T *)job->target + target + row_to[i] + column;                    \
            if (width == SIDE) memcpy(run, square[i], SIDE * sizeof(T));                \
            else memcpy(run, square[i], width * sizeof(T));                             \
        }                                                                               \
    }

static int64_t square_count(const Job *job) {
    return job->outer.count * parts_of(job->rows.count, SIDE) * parts_of(job->columns.count, SIDE);
}

static void copy_squares(const void *argument, int64_t item, int64_t thread) {
    const Job *job = argument;
    const int64_t down = parts_of(job->rows.count, SIDE);
    const int64_t across = parts_of(job->columns.count, SIDE);
    const int64_t first = item * SQUARES_PER_ITEM;
    int64_t source, target, row_from[SIDE], row_to[SIDE], column_from[SIDE], unused[SIDE];
    const int is_plain = job->itemsize == 4 && job->rows.axes == 1 && job->columns.axes == 1 &&
                         job->rows.from[0] == 1;
    int height = 0;
    for (int64_t at = first; at < least(first + SQUARES_PER_ITEM, square_count(job)); at++) {
        const int64_t column = at % across * SIDE;
        if (at == first || !column) {
            offsets(&job->outer, at / across / down, 1, &source, &target);
            height = offsets(&job->rows, at / across % down * SIDE, SIDE, row_from, row_to);
        }
        const int width = offsets(&job->columns, column, SIDE, column_from, unused);
        if (is_plain && height % LANES == 0 && width % LANES == 0) {
            transpose_plane((float *)job->target + target + row_to[0] + column, job->rows.to[0],
                            (const float *)job->source + source + row_from[0] + column_from[0],
                            job->columns.from[0], height, width);
            continue;
        }
        switch (job->itemsize) {
        case 1: COPY_SQUARE(uint8_t) break;
        case 2: COPY_SQUARE(uint16_t) break;
        case 4: COPY_SQUARE(uint32_t) break;
        default: COPY_SQUARE(uint64_t)
        }
    }
}

void dpt_transpose(const Job *job) {
    const int64_t threads = threads_for(job->outer.count * job->rows.count * job->columns.count);
    for_each_item(copy_squares, job, parts_of(square_count(job), SQUARES_PER_ITEM), threads);
}
