/* Windows that keep channels apart: pooling, and convolution with a group for each channel. */

#include "images.h"

enum { MOST_VECTORS = 4 };

typedef enum { LARGEST, SUM, SPREAD, ROUTE, WEIGH, TO_IMAGES, TO_FILTERS } Kind;

/* The pixels of an axis that a window covers. */
typedef struct {
    int64_t first_tap, start, stop;
} Cover;

INLINE Cover cover(Axis axis, int64_t window) {
    const int64_t origin = window * axis.stride - axis.before;
    const int64_t tap = origin < 0 ? (axis.dilation - 1 - origin) / axis.dilation : 0;
    const int64_t stop = least(origin + axis.window * axis.dilation, axis.size);
    return (Cover){tap, origin + tap * axis.dilation, stop};
}

INLINE Vector load(const void *from, int64_t lanes) {
    if (lanes == LANES) return *(const Vector *)from;
    Vector found = {0};
    memcpy(&found, from, lanes * sizeof(float));
    return found;
}

INLINE void store(void *to, Vector x, int64_t lanes) {
    if (lanes == LANES) *(Vector *)to = x;
    else memcpy(to, &x, lanes * sizeof(float));
}

INLINE Integers choose(Integers mask, Integers yes, Integers no) {
    return (mask & yes) | (~mask & no);
}

/* One window, for `vectors` times `lanes` channels. `at` is its first result's offset. */
INLINE void visit(const Kind kind, const int vectors, const int64_t lanes, const Job *job,
                  Cover rows, Cover columns, float *x, int64_t channel, int64_t at) {
    float *w = (float *)job->scratch + channel, *y = job->y + at;
    const int writes_y = kind == LARGEST || kind == SUM || kind == WEIGH;
    const int64_t width = job->across.size;
    Vector result[MOST_VECTORS];
    Integers winner[MOST_VECTORS];
    UNROLLED for (int k = 0; k < vectors; k++) {
        result[k] = writes_y ? (Vector){0} : load(y + k * LANES, lanes);
        if (kind == LARGEST) result[k] -= __builtin_inff();
        winner[k] = kind == ROUTE ? (Integers)load(job->argmax + at + k * LANES, lanes)
                                  : (Integers){0} + (int32_t)(rows.start * width + columns.start);
    }
    for (int64_t v = rows.start, i = rows.first_tap; v < rows.stop; v += job->down.dilation, i++)
        for (int64_t u = columns.start, j = columns.first_tap; u < columns.stop;
             u += job->across.dilation, j++) {
            const Integers here = (Integers){0} + (int32_t)(v * width + u);
            UNROLLED for (int k = 0; k < vectors; k++) {
                float *pixel = x + (v * width + u) * job->channels + k * LANES;
                float *weight = w + (i * job->across.window + j) * job->channels + k * LANES;
                const Vector seen = load(pixel, lanes), own = result[k];
                if (kind == LARGEST) {
                    const Integers wins = (seen > own) | (seen != seen);
                    result[k] = (Vector)choose(wins, (Integers)seen, (Integers)own);
                    winner[k] = choose(wins, here, winner[k]);
                }
                if (kind == SUM) result[k] += seen;
                if (kind == SPREAD) store(pixel, seen + own, lanes);
                if (kind == ROUTE)
                    store(pixel, seen + (Vector)((winner[k] == here) & (Integers)own), lanes);
                if (kind == WEIGH) result[k] += seen * load(weight, lanes);
                if (kind == TO_IMAGES) store(pixel, seen + own * load(weight, lanes), lanes);
                if (kind == TO_FILTERS) store(weight, load(weight, lanes) + own * seen, lanes);
            }
        }
    UNROLLED for (int k = 0; k < vectors; k++) {
        if (writes_y) store(y + k * LANES, result[k], lanes);
        if (kind == LARGEST) store(job->argmax + at + k * LANES, (Vector)winner[k], lanes);
    }
}

INLINE void slide(const Kind kind, const Job *given) {
    const Job own = *given, *job = &own; /* which no store can change */
    const int64_t channels = job->channels, line = job->across.size * channels;
    for (int64_t n = 0, at = 0; n < job->images; n++) {
        float *x = image_of(job, n);
        for (int64_t row = 0, cleared = 0; row < job->down.count; row++) {
            const Cover rows = cover(job->down, row);
            const int64_t needed = row + 1 < job->down.count ? rows.stop : job->down.size;
            if ((kind == SPREAD || kind == ROUTE || kind == TO_IMAGES) && needed > cleared) {
                memset(x + cleared * line, 0, (needed - cleared) * line * sizeof(float));
                cleared = needed;
            }
            for (int64_t column = 0; column < job->across.count; column++, at += channels) {
                const Cover columns = cover(job->across, column);
                int64_t c = 0;
#define VISIT(vectors, lanes) visit(kind, vectors, lanes, job, rows, columns, x + c, c, at + c)
                for (; c + MOST_VECTORS * LANES <= channels; c += MOST_VECTORS * LANES)
                    VISIT(MOST_VECTORS, LANES);
                for (; c + LANES <= channels; c += LANES) VISIT(1, LANES);
                if (c < channels) VISIT(1, channels - c);
            }
        }
    }
}

OP(window_max, 0) { slide(LARGEST, job); }

OP(window_sum, 0) { slide(SUM, job); }

OP(window_spread, 0) { job->argmax ? slide(ROUTE, job) : slide(SPREAD, job); }

/* The scratch memory holds the filters, with their channels last. */
int64_t dpt_scratch(const Job *job) { return filter_size(job) * job->channels * sizeof(float); }

static void transpose(void *to, const void *from, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            ((float *)to)[j * rows + i] = ((const float *)from)[i * columns + j];
}

OP(convolution, 0) {
    transpose(job->scratch, job->w, job->channels, filter_size(job));
    slide(WEIGH, job);
}

OP(convolution_to_images, 0) {
    transpose(job->scratch, job->w, job->channels, filter_size(job));
    slide(TO_IMAGES, job);
}

OP(convolution_to_filters, 1) {
    memset(job->scratch, 0, dpt_scratch(job));
    slide(TO_FILTERS, job);
    transpose(job->w, job->scratch, filter_size(job), job->channels);
}
