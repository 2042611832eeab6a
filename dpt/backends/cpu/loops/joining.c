/* Joins matrices side by side. Mirrored in joining.py.

   Part by part, short rows would take each line of the target through the cache many times. So all
   parts of a band of rows are written before the next band. */

#include <stdint.h>
#include <string.h>

#include "../include/threads.h"

/* A row is `count` pieces, each of so many dense bytes. Strides count bytes. */
typedef struct {
    const char *data;
    int64_t row_stride, count, step, bytes;
} Part;

typedef struct {
    int64_t rows, band, row_bytes, elements, count;
    const Part *parts;
    char *target;
} Job;

/* With a constant size, the compiler needs no call. */
#define COPY_PIECES(size)                \
    for (int64_t i = 0; i < rows; i++)   \
        memcpy(target + i * row_bytes, source + i * part.row_stride, size)

static void join_band(const void *argument, int64_t band, int64_t thread) {
    const Job *job = argument;
    const int64_t first = band * job->band, rest = job->rows - first, row_bytes = job->row_bytes;
    const int64_t rows = rest < job->band ? rest : job->band;
    char *target = job->target + first * row_bytes;
    for (int64_t k = 0; k < job->count; k++) {
        const Part part = job->parts[k];
        const char *source = part.data + first * part.row_stride;
        for (int64_t left = part.count; left; left--, source += part.step, target += part.bytes)
            switch (part.bytes) {
            case 4: COPY_PIECES(4); break;
            case 8: COPY_PIECES(8); break;
            case 12: COPY_PIECES(12); break;
            case 16: COPY_PIECES(16); break;
            case 32: COPY_PIECES(32); break;
            default: COPY_PIECES(part.bytes);
            }
    }
}

void dpt_join(const Job *job) {
    for_each_item(join_band, job, (job->rows - 1) / job->band + 1, threads_for(job->elements));
}
