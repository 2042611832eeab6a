/* Convolution with a group for each channel, and its gradients. A vector holds channels. */

#include "bands.h"
#include "strided_depthwise.h"

enum { COLUMNS = 8, TAPS = 9 }; /* that are taken at once */

/* The gradient of the images is a convolution too, of the gradient. With a stride it has a *phase*
   for each pixel of a cell, which is as large as the stride, and each tap belongs to one phase. */
typedef struct {
    Job job;     /* whose windows are the cells */
    Axis down, across; /* of the target: only its size, and a cell's as the stride */
    Bands bands;
    float *weights;  /* [tap, channel], by phases */
    int64_t *taps;   /* their offsets in a window */
    int32_t *starts; /* each phase's first tap */
    float *zeros;    /* a pixel of them, if the bands are not copied */
    Parts parts;
    Buffers sums, totals;
} Depthwise;

INLINE int64_t whole_channels(const Job *job) { return round_up(job->channels, LANES); }

/* A copy's pixels are whole vectors, unless they are tiny. What lies past a pixel's channels is
   multiplied, but never stored. A band has more rows than it shares with the next. */
static Depthwise take_depthwise(const Job *job, Arena *arena, int64_t taps) {
    const int64_t pitch = job->channels < LANES ? job->channels : spread_pitch(whole_channels(job));
    const Banding how = {is_read_in_place(job) ? 0 : pitch,
                         (job->down.window - 1) * job->across.count};
    Depthwise plan = {*job, .bands = take_bands(job, arena, how), .taps = take(arena, 2 * taps)};
    plan.zeros = take(arena, job->channels);
    if (job->scratch) memset(plan.zeros, 0, job->channels * sizeof(float));
    if (job->scratch && job->channels % LANES)
        memset(plan.bands.copies.first, 0,
               job->most_threads * plan.bands.copies.stride * sizeof(float));
    return plan;
}

/* There is so little arithmetic that the next band's pixels are fetched partly while this one's are
   copied. The rest are left in `wanted`. */
static const float *read_ahead(const Depthwise *plan, Band band, Band next, Wanted *wanted,
                               int64_t thread) {
    Span upcoming = pixels_of(&plan->job, next);
    const float *own_end = pixels_of(&plan->job, band).stop;
    if (upcoming.start < own_end && own_end < upcoming.stop) upcoming.start = own_end;
    want_nothing(wanted), want(wanted, part_of(upcoming, 1, 2));
    return read_band(&plan->job, &plan->bands, band, part_of(upcoming, 0, 2), thread);
}

static void weigh_line(const Depthwise *plan, Range taps, const float *x, float *y, int64_t count,
                       Wanted *wanted) {
    const int64_t channels = plan->job.channels, whole = whole_channels(&plan->job);
    const int64_t x_step = plan->job.across.stride * plan->bands.pitch;
    const int64_t y_step = plan->across.stride * channels, *offsets = plan->taps;
    for (; count > 0; count -= COLUMNS, x += COLUMNS * x_step, y += COLUMNS * y_step) {
        const float *windows[COLUMNS];
        UNROLLED for (int i = 0; i < COLUMNS; i++) {
            windows[i] = x + least(i, count - 1) * x_step;
            __asm__("" : "+r"(windows[i])); /* one register each, so that an address is one sum */
        }
        for (int64_t c = 0; c < channels; c += LANES) {
            Vector sums[COLUMNS] = {0};
            const float *weight = plan->weights + taps.start * whole + c;
            fetch(wanted);
            for (int64_t tap = taps.start; tap < taps.stop; tap++, weight += whole) {
                int64_t at = offsets[tap] + c;
                __asm__("" : "+r"(at));
                UNROLLED for (int i = 0; i < COLUMNS; i++)
                    sums[i] += *(const Vector *)weight * *(const Vector *)(windows[i] + at);
            }
            float *out = y + c;
            UNROLLED for (int i = 0; i < COLUMNS; i++, out += y_step)
                if (i < count) store_first(out, sums[i], least(LANES, channels - c));
        }
    }
}

INLINE float *target_line(const Depthwise *plan, int64_t image, int64_t row) {
    return plan->job.y + (image * plan->down.size + row) * plan->across.size * plan->job.channels;
}

static void weigh_band(const void *argument, int64_t index, int64_t thread) {
    const Depthwise *plan = argument;
    const Job *job = &plan->job;
    const Axis down = plan->down, across = plan->across;
    const Band band = band_at(job, &plan->bands, index);
    if (!plan->bands.is_copied) return visit_band(job, plan->zeros, band, plan->weights, 0);
    const Band next = band_after(job, &plan->bands, index);
    Wanted wanted;
    const float *pixels = read_ahead(plan, band, next, &wanted, thread);
    if (next.images)
        want(&wanted, (Span){target_line(plan, next.image, next.row * down.stride),
                             target_line(plan, next.image + next.images - 1,
                                         (next.row + next.rows) * down.stride)});
    pace(&wanted, band.images * band.rows * down.stride * across.stride *
                      parts_of(job->across.count, COLUMNS) * parts_of(job->channels, LANES));
    for (int64_t line = 0; line < band.images * band.rows; line++) {
        const float *x = pixels + plan->bands.windows[line * job->across.count];
        const int64_t top = (band.row + line % band.rows) * down.stride;
        for (int64_t i = 0; i < down.stride && top + i < down.size; i++)
            for (int64_t j = 0; j < across.stride; j++) {
                const int32_t *start = plan->starts + i * across.stride + j;
                float *y = target_line(plan, band.image + line / band.rows, top + i);
                weigh_line(plan, (Range){start[0], start[1]}, x, y + j * job->channels,
                           parts_of(across.size - j, across.stride), &wanted);
            }
    }
}

/* Where a tap lies along an axis of a plan's windows, and in which phase. */
typedef struct {
    int64_t place, phase;
} Tap;

/* Of the gradient's windows, `place` is counted from the cell's own position. */
static Tap reversed_tap(Axis axis, int64_t tap) {
    const int64_t ahead = tap * axis.dilation - axis.before;
    const int64_t phase = (ahead % axis.stride + axis.stride) % axis.stride;
    return (Tap){(phase - ahead) / axis.stride, phase};
}

static Axis reversed(Axis axis) {
    const int64_t first = reversed_tap(axis, axis.window - 1).place;
    const int64_t last = reversed_tap(axis, 0).place;
    return (Axis){axis.count, parts_of(axis.size, axis.stride), last - first + 1, 1, 1, -first};
}

static Tap tap_along(Axis axis, int64_t tap, int is_reversed) {
    if (!is_reversed) return (Tap){tap * axis.dilation, 0};
    const Tap found = reversed_tap(axis, tap);
    return (Tap){found.place + reversed(axis).before, found.phase};
}

static int64_t weigh(const Job *job, int is_reversed) {
    Arena arena = {(uintptr_t)job->scratch};
    Job cells = *job;
    if (is_reversed) {
        cells.x = job->y, cells.y = job->x;
        cells.down = reversed(job->down), cells.across = reversed(job->across);
    }
    const int64_t taps = tap_count(job), whole = whole_channels(job);
    Depthwise plan = take_depthwise(&cells, &arena, taps);
    plan.down = is_reversed ? job->down : (Axis){job->down.count, .stride = 1};
    plan.across = is_reversed ? job->across : (Axis){job->across.count, .stride = 1};
    const int64_t phases = plan.down.stride * plan.across.stride;
    plan.weights = take(&arena, taps * whole), plan.starts = take(&arena, phases + 1);
    if (!job->scratch) return arena.next;
    memset(plan.weights, 0, taps * whole * sizeof(float));
    for (int64_t phase = 0, k = plan.starts[0] = 0; phase < phases; plan.starts[++phase] = k)
        for (int64_t tap = 0; tap < taps; tap++) {
            const Tap v = tap_along(job->down, tap / job->across.window, is_reversed);
            const Tap u = tap_along(job->across, tap % job->across.window, is_reversed);
            if (v.phase * plan.across.stride + u.phase != phase) continue;
            for (int64_t c = 0; c < job->channels; c++)
                plan.weights[k * whole + c] = job->w[c * taps + tap];
            plan.taps[k++] = (v.place * plan.bands.width + u.place) * plan.bands.pitch;
        }
    share(job, weigh_band, &plan, band_count(&cells, &plan.bands));
    return arena.next;
}

/* Window by window. `weigh` would multiply by zeros around the gradient, and so invent NaNs. */
static void spread_infinite_weights(const Job *job) {
    const Axis down = job->down, across = job->across;
    const int64_t channels = job->channels, taps = tap_count(job);
    memset(job->x, 0, job->images * image_size(job) * sizeof(float));
    for (int64_t at = 0; at < job->images * window_count(job); at++)
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t row = at / across.count % down.count, column = at % across.count;
            const int64_t v = row * down.stride + tap / across.window * down.dilation - down.before;
            const int64_t u =
                column * across.stride + tap % across.window * across.dilation - across.before;
            if (v < 0 || v >= down.size || u < 0 || u >= across.size) continue;
            float *x = image_of(job, at / window_count(job)) + (v * across.size + u) * channels;
            for (int64_t c = 0; c < channels; c++)
                x[c] += job->y[at * channels + c] * job->w[c * taps + tap];
        }
}

/* Adds the terms of so many windows to `sums`, which is [tap, channel]. */
static void add_windows(const Depthwise *plan, const float *x, const int32_t *windows,
                        const float *g, int64_t count, float *sums, Wanted *wanted) {
    const int64_t channels = plan->job.channels, whole = whole_channels(&plan->job);
    const int64_t taps = tap_count(&plan->job);
    for (int64_t c = 0; c < channels; c += LANES)
        for (int64_t first = 0; first < taps; first += TAPS) {
            const int lanes = least(LANES, channels - c);
            const float *pixels[TAPS], *gradient = g + c;
            Vector run[TAPS] = {0};
            UNROLLED for (int k = 0; k < TAPS; k++) {
                pixels[k] = x + plan->taps[least(first + k, taps - 1)] + c;
                __asm__("" : "+r"(pixels[k]));
            }
            for (int64_t i = 0; i < count; i++, gradient += channels) {
                if (i % COLUMNS == 0) fetch(wanted);
                const Vector factor = load_first(gradient, lanes);
                UNROLLED for (int k = 0; k < TAPS; k++)
                    run[k] += factor * *(const Vector *)(pixels[k] + windows[i]);
            }
            UNROLLED for (int k = 0; k < TAPS; k++)
                if (first + k < taps) *(Vector *)(sums + (first + k) * whole + c) += run[k];
        }
}

static void add_bands(const void *argument, int64_t part, int64_t thread) {
    const Depthwise *plan = argument;
    const Job *job = &plan->job;
    const int64_t taps = tap_count(job), whole = whole_channels(job);
    const int64_t size = taps * whole;
    Accumulator sums = {buffer_of(plan->sums, thread), buffer_of(plan->totals, thread), size};
    memset(sums.sums, 0, size * sizeof(float));
    const Range bands = range_of(band_count(job, &plan->bands), 1, part, plan->parts.count);
    for (int64_t index = bands.start; index < bands.stop; index++) {
        const Band band = band_at(job, &plan->bands, index);
        if (!plan->bands.is_copied) {
            visit_band(job, plan->zeros, band, sums.sums, &sums);
            continue;
        }
        const Band next = band_after(job, &plan->bands, index);
        const int64_t windows = windows_in(job, band);
        Wanted wanted;
        const float *pixels = read_ahead(plan, band, next, &wanted, thread);
        want(&wanted, results_in(job, next));
        pace(&wanted, parts_of(windows, COLUMNS) * whole / LANES * parts_of(taps, TAPS));
        for (int64_t top = 0; top < windows; top += RUN) {
            expect_terms(&sums, 1);
            const float *g = results_in(job, band).start + top * job->channels;
            add_windows(plan, pixels, plan->bands.windows + top, g, least(RUN, windows - top),
                        sums.sums, &wanted);
        }
    }
    finish_sums(&sums);
    copy_block(gradient_of(job, plan->parts, part), taps, (Matrix){sums.sums, 1, whole},
               job->channels, taps);
}

/* Given a job with no scratch memory, these only return how many bytes it needs. */

int64_t dpt_convolution(const Job *job) { return weigh(job, 0); }

int64_t dpt_convolution_to_images(const Job *job) {
    if (!job->scratch || is_finite(job->w, weight_count(job))) return weigh(job, 1);
    return spread_infinite_weights(job), 0;
}

int64_t dpt_convolution_to_filters(const Job *job) {
    Arena arena = {(uintptr_t)job->scratch};
    const int64_t taps = tap_count(job), size = taps * whole_channels(job);
    Depthwise plan = take_depthwise(job, &arena, taps);
    plan.parts = take_parts(job, &arena, least(job->most_threads, band_count(job, &plan.bands)));
    plan.sums = take_buffers(job, &arena, size);
    plan.totals = take_totals(job, &arena, size, job->images * window_count(job));
    if (!job->scratch) return arena.next;
    for (int64_t tap = 0; tap < taps; tap++) plan.taps[tap] = tap_offset(job, &plan.bands, tap);
    share(job, add_bands, &plan, plan.parts.count);
    add_parts(job, plan.parts);
    return arena.next;
}
