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
    const int64_t weights = filter_size(job) * channels;
    Accumulator sums = {(float *)job->scratch};
    if (kind == TO_FILTERS)
        sums.totals = (double *)(sums.sums + round_up(weights, 2)), sums.size = weights;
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
                if (kind == TO_FILTERS) expect_terms(&sums, 1);
                int64_t c = 0;
#define VISIT(vectors, lanes) visit(kind, vectors, lanes, job, rows, columns, x + c, c, at + c)
                for (; c + MOST_VECTORS * LANES <= channels; c += MOST_VECTORS * LANES)
                    VISIT(MOST_VECTORS, LANES);
                for (; c + LANES <= channels; c += LANES) VISIT(1, LANES);
                if (c < channels) VISIT(1, channels - c);
            }
        }
    }
    finish_sums(&sums);
}

/* The sums of windows that are too large to add up in single precision. */
static void sum_in_double(const Job *job) {
    enum { STRIP = MOST_VECTORS * LANES };
    const int64_t channels = job->channels;
    for (int64_t at = 0; at < job->images * window_count(job); at++) {
        const int64_t window = at % window_count(job);
        const Cover rows = cover(job->down, window / job->across.count);
        const Cover columns = cover(job->across, window % job->across.count);
        for (int64_t c = 0; c < channels; c += STRIP) {
            const float *x = image_of(job, at / window_count(job)) + c;
            const int count = least(STRIP, channels - c);
            double totals[STRIP] = {0};
            for (int64_t v = rows.start; v < rows.stop; v++)
                for (int64_t u = columns.start; u < columns.stop; u++)
                    _Pragma("omp simd") for (int k = 0; k < count; k++)
                        totals[k] += x[(v * job->across.size + u) * channels + k];
            for (int k = 0; k < count; k++) job->y[at * channels + c + k] = totals[k];
        }
    }
}

/* `slide` skips the padding, but zero times infinity is NaN. This adds those products: to the
   results, or to the gradient of the filters. */
static void multiply_padding(const Job *job, int to_filters) {
    const Axis down = job->down, across = job->across;
    for (int64_t at = 0; at < job->images * window_count(job); at++)
        for (int64_t tap = 0; tap < filter_size(job); tap++) {
            const int64_t row = at / across.count % down.count, column = at % across.count;
            const int64_t v = row * down.stride + tap / across.window * down.dilation - down.before;
            const int64_t u =
                column * across.stride + tap % across.window * across.dilation - across.before;
            if (v >= 0 && v < down.size && u >= 0 && u < across.size) continue;
            float *y = job->y + at * job->channels;
            float *w = (float *)job->scratch + tap * job->channels;
            float *to = to_filters ? w : y, *from = to_filters ? y : w;
            for (int64_t c = 0; c < job->channels; c++) to[c] += 0 * from[c];
        }
}

static int has_window_of_padding(Axis axis) {
    for (int64_t window = 0; window < axis.count; window++)
        if (cover(axis, window).start >= cover(axis, window).stop) return 1;
    return 0;
}

OP(window_max, 0) { slide(LARGEST, job); }

OP(window_sum, 0) {
    if (job->down.window * job->across.window > LONGEST_PLAIN_SUM) sum_in_double(job);
    else slide(SUM, job);
}

OP(window_spread, 0) { job->argmax ? slide(ROUTE, job) : slide(SPREAD, job); }

/* The scratch memory holds the filters, with their channels last, and then totals for their
   gradient. */
int64_t dpt_scratch(const Job *job) {
    return round_up(filter_size(job) * job->channels, 2) * (sizeof(float) + sizeof(double));
}

static void transpose(void *to, const void *from, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            ((float *)to)[j * rows + i] = ((const float *)from)[i * columns + j];
}

OP(convolution, 0) {
    transpose(job->scratch, job->w, job->channels, filter_size(job));
    slide(WEIGH, job);
    if (!is_finite(job->w, filter_size(job) * job->channels)) multiply_padding(job, 0);
}

OP(convolution_to_images, 0) {
    transpose(job->scratch, job->w, job->channels, filter_size(job));
    slide(TO_IMAGES, job);
}

OP(convolution_to_filters, 1) {
    const int64_t weights = filter_size(job) * job->channels;
    memset(job->scratch, 0, weights * sizeof(float));
    slide(TO_FILTERS, job);
    /* A gradient that is not finite has shown by now, unless its window met no pixel. */
    if (!is_finite((float *)job->scratch, weights) || has_window_of_padding(job->down) ||
        has_window_of_padding(job->across))
        multiply_padding(job, 1);
    transpose(job->w, job->scratch, filter_size(job), job->channels);
}
