/* Copies an array whose elements lie in another order than its target's. Mirrored in
   transposing.py.

   Element by element, each read or each write would fetch a cache line, and with strides that are
   powers of two those lines push one another out. So a square is read in runs into a buffer, and
   written in runs from there. */

#include <stdint.h>
#include <string.h>

enum { MOST_AXES = 8, SIDE = 32 };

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

void dpt_transpose(const Job *job) {
    int64_t source, target, row_from[SIDE], row_to[SIDE], column_from[SIDE], unused[SIDE];
    for (int64_t outer = 0; outer < job->outer.count; outer++) {
        offsets(&job->outer, outer, 1, &source, &target);
        for (int64_t row = 0; row < job->rows.count; row += SIDE) {
            const int height = offsets(&job->rows, row, SIDE, row_from, row_to);
            for (int64_t column = 0; column < job->columns.count; column += SIDE) {
                const int width = offsets(&job->columns, column, SIDE, column_from, unused);
                switch (job->itemsize) {
                case 1: COPY_SQUARE(uint8_t) break;
                case 2: COPY_SQUARE(uint16_t) break;
                case 4: COPY_SQUARE(uint32_t) break;
                default: COPY_SQUARE(uint64_t)
                }
            }
        }
    }
}
