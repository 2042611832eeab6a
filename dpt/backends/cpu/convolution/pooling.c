/* Pooling and its gradients. A vector holds channels, and threads take whole images. */

#include "images.h"

enum { MOST_VECTORS = 4 };

typedef enum { LARGEST, SUM, SPREAD, ROUTE } Kind;

/* The pixels of an axis that a window covers. */
typedef struct {
    int64_t start, stop;
} Cover;

INLINE Cover cover(Axis axis, int64_t window) {
    const int64_t origin = window * axis.stride - axis.before;
    return (Cover){greatest(origin, 0), least(origin + axis.window, axis.size)};
}

INLINE Integers choose(Integers mask, Integers yes, Integers no) {
    return (mask & yes) | (~mask & no);
}

/* One window, for `vectors` times `lanes` channels. `at` is its first result's offset. */
INLINE void visit(const Kind kind, const int vectors, const int64_t lanes, const Job *job,
                  Cover rows, Cover columns, float *x, int64_t at) {
    float *y = job->y + at, *places = (float *)job->argmax + at;
    const int writes_y = kind == LARGEST || kind == SUM;
    const int64_t width = job->across.size;
    Vector result[MOST_VECTORS];
    Integers winner[MOST_VECTORS];
    UNROLLED for (int k = 0; k < vectors; k++) {
        result[k] = writes_y ? (Vector){0} : load_first(y + k * LANES, lanes);
        if (kind == LARGEST) result[k] -= __builtin_inff();
        winner[k] = kind == ROUTE ? (Integers)load_first(places + k * LANES, lanes)
                                  : (Integers){0} + (int32_t)(rows.start * width + columns.start);
    }
    for (int64_t v = rows.start; v < rows.stop; v++)
        for (int64_t u = columns.start; u < columns.stop; u++) {
            const Integers here = (Integers){0} + (int32_t)(v * width + u);
            UNROLLED for (int k = 0; k < vectors; k++) {
                float *pixel = x + (v * width + u) * job->channels + k * LANES;
                const Vector seen = load_first(pixel, lanes), own = result[k];
                if (kind == LARGEST) {
                    const Integers wins = (seen > own) | (seen != seen);
                    result[k] = (Vector)choose(wins, (Integers)seen, (Integers)own);
                    winner[k] = choose(wins, here, winner[k]);
                }
                if (kind == SUM) result[k] += seen;
                if (kind == SPREAD) store_first(pixel, seen + own, lanes);
                if (kind == ROUTE)
                    store_first(pixel, seen + (Vector)((winner[k] == here) & (Integers)own), lanes);
            }
        }
    UNROLLED for (int k = 0; k < vectors; k++) {
        if (writes_y) store_first(y + k * LANES, result[k], lanes);
        if (kind == LARGEST) store_first(places + k * LANES, (Vector)winner[k], lanes);
    }
}

INLINE void slide(const Kind kind, const Job *given, int64_t n) {
    const Job own = *given, *job = &own; /* which no store can change */
    const int64_t channels = job->channels, line = job->across.size * channels;
    float *x = image_of(job, n);
    int64_t at = results_of(job, n) - job->y;
    for (int64_t row = 0, cleared = 0; row < job->down.count; row++) {
        const Cover rows = cover(job->down, row);
        const int64_t needed = row + 1 < job->down.count ? rows.stop : job->down.size;
        if ((kind == SPREAD || kind == ROUTE) && needed > cleared) {
            memset(x + cleared * line, 0, (needed - cleared) * line * sizeof(float));
            cleared = needed;
        }
        for (int64_t column = 0; column < job->across.count; column++, at += channels) {
            const Cover columns = cover(job->across, column);
            int64_t c = 0;
#define VISIT(vectors, lanes) visit(kind, vectors, lanes, job, rows, columns, x + c, at + c)
            for (; c + MOST_VECTORS * LANES <= channels; c += MOST_VECTORS * LANES)
                VISIT(MOST_VECTORS, LANES);
            for (; c + LANES <= channels; c += LANES) VISIT(1, LANES);
            if (c < channels) VISIT(1, channels - c);
        }
    }
}

/* The sums of windows that are too large to add up in single precision. */
static void sum_in_double(const void *argument, int64_t n, int64_t thread) {
    const Job *job = argument;
    enum { STRIP = MOST_VECTORS * LANES };
    const int64_t channels = job->channels;
    for (int64_t window = 0; window < window_count(job); window++) {
        const Cover rows = cover(job->down, window / job->across.count);
        const Cover columns = cover(job->across, window % job->across.count);
        for (int64_t c = 0; c < channels; c += STRIP) {
            const float *x = image_of(job, n) + c;
            const int count = least(STRIP, channels - c);
            double totals[STRIP] = {0};
            for (int64_t v = rows.start; v < rows.stop; v++)
                for (int64_t u = columns.start; u < columns.stop; u++)
                    _Pragma("omp simd") for (int k = 0; k < count; k++)
                        totals[k] += x[(v * job->across.size + u) * channels + k];
            float *y = results_of(job, n) + window * channels + c;
            for (int k = 0; k < count; k++) y[k] = totals[k];
        }
    }
}

static void take_largest(const void *job, int64_t n, int64_t thread) { slide(LARGEST, job, n); }

static void sum(const void *job, int64_t n, int64_t thread) { slide(SUM, job, n); }

static void spread(const void *job, int64_t n, int64_t thread) { slide(SPREAD, job, n); }

static void route(const void *job, int64_t n, int64_t thread) { slide(ROUTE, job, n); }

void dpt_window_max(const Job *job) { share(job, take_largest, job, job->images); }

void dpt_window_sum(const Job *job) {
    share(job, tap_count(job) > LONGEST_PLAIN_SUM ? sum_in_double : sum, job, job->images);
}

void dpt_window_spread(const Job *job) {
    share(job, job->argmax ? route : spread, job, job->images);
}
