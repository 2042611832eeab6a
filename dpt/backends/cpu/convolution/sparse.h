/* Gradients that are mostly zeros, as behind a max pool. Each of the other elements is listed, and
   multiplies a row of a window, which is one run of memory in the image and in a filter that has
   its channels last. Zero times infinity is NaN, so the other operand must be finite. */

#include "bands.h"
#include "squares.h"

enum { MOST_RUN_VECTORS = 12, LONGEST_STRIP = 200 };

typedef struct {
    float value;
    int32_t offset;
} Term;

typedef struct {
    Job job;
    Bands bands;    /* of one image each */
    Buffers found;  /* a window's number, shifted, and then an output's */
    Buffers ends;   /* of each window's part of `found` */
    Buffers counts; /* of each output's terms */
    Buffers terms, totals;
    int64_t shift, run, strip;
    const int32_t *is_sparse;
    Parts parts;
} Sparse;

static int suits_sparse(const Job *job) {
    const int64_t run = job->across.window * job->channels;
    return job->groups == 1 && job->across.dilation == 1 && job->outputs % 8 == 0 && run % 8 == 0 &&
           run >= 32;
}

/* The share of nonzeros, in percent, up to which listing them beats the algorithm that would run
   otherwise. Wide vectors speed those up more. */
static int64_t most_percent(const Job *job, int is_for_filters) {
    if (!suits_winograd(job)) return 28;
    return (LANES > 8 ? 21 : 28) - (is_for_filters ? 6 : 0);
}

/* By a sample of so many images' gradients, taken by the golden ratio, with which no pattern keeps
   step. */
static int is_mostly_zeros(const Job *job, int64_t first, int64_t images, int is_for_filters) {
    const int64_t size = images * window_count(job) * job->outputs, lines = parts_of(size, LINE);
    const int64_t samples = least(lines, 128);
    const float *g = results_of(job, first);
    int64_t seen = 0, nonzeros = 0;
    for (int64_t i = 0; i < samples; i++) {
        const int64_t line = samples == lines ? i : (uint32_t)(i * 2654435769) * 0x1p-32 * lines;
        for (int64_t at = line * LINE; at < least((line + 1) * LINE, size); at += LANES) {
            const int lanes = lanes_for(size - at);
            seen += lanes, nonzeros += __builtin_popcount(nonzero_lanes(load_first(g + at, lanes)));
        }
    }
    return 100 * nonzeros <= most_percent(job, is_for_filters) * seen;
}

static Sparse take_sparse(const Job *job, Arena *arena) {
    const int64_t windows = window_count(job), results = windows * job->outputs;
    Job one = *job;
    one.most_images = 1;
    Sparse s = {*job,
                take_bands(&one, arena, (Banding){is_padded(job) * job->channels, windows, 1})};
    s.run = job->across.window * job->channels, s.shift = 64 - __builtin_clzll(job->outputs - 1);
    /* Odd, so that the outputs' lists share no set of the cache. */
    s.strip = parts_of(windows, parts_of(windows, LONGEST_STRIP)) | 1;
    s.found = take_buffers(job, arena, results + LANES);
    s.ends = take_buffers(job, arena, windows);
    s.counts = take_buffers(job, arena, job->outputs);
    s.terms = take_buffers(job, arena, 2 * (results + job->outputs));
    return s;
}

static void find_nonzeros(const Sparse *s, const float *g, int32_t *found, int32_t *ends) {
    const int64_t windows = window_count(&s->job), outputs = s->job.outputs, shift = s->shift;
    for (int64_t window = 0, count = 0; window < windows; ends[window++] = count, g += outputs) {
        Integers first = (Integers){0} + (int32_t)(window << shift);
        for (int64_t output = 0; output < outputs; output += LANES, first += LANES) {
            const unsigned set = nonzero_lanes(load_first(g + output, lanes_for(outputs - output)));
            *(Integers *)(found + count) = lane_numbers(set) + first;
            count += __builtin_popcount(set);
        }
    }
}

/* Only a single vector may be part full. */
INLINE void add_terms_to(const int vectors, int lanes, float *to, const float *from,
                         const Term *terms, int64_t count) {
    Vector sums[MOST_RUN_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = load_first(to + v * LANES, lanes);
    for (int64_t i = 0; i < count; i++) {
        const float *run = from + terms[i].offset;
        __asm__("" : "+r"(run)); /* one register as the address keeps each load fused */
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[v] += terms[i].value * load_first(run + v * LANES, lanes);
    }
    UNROLLED for (int v = 0; v < vectors; v++) store_first(to + v * LANES, sums[v], lanes);
}

/* The longest piece of a run that the registers hold. */
INLINE int64_t piece_of(int64_t left) {
    const int64_t vectors = left / LANES;
    if (vectors >= 12 && vectors != 16) return 12 * LANES;
    if (vectors < 2) return least(left, LANES);
    return LANES * (vectors >= 8 ? 8 : vectors >= 6 ? 6 : vectors >= 4 ? 4 : vectors);
}

INLINE void add_terms(int64_t piece, float *to, const float *from, const Term *terms,
                      int64_t count) {
    if (piece == 12 * LANES) add_terms_to(12, LANES, to, from, terms, count);
    else if (piece == 8 * LANES) add_terms_to(8, LANES, to, from, terms, count);
    else if (piece == 6 * LANES) add_terms_to(6, LANES, to, from, terms, count);
    else if (piece == 4 * LANES) add_terms_to(4, LANES, to, from, terms, count);
    else if (piece == 3 * LANES) add_terms_to(3, LANES, to, from, terms, count);
    else if (piece == 2 * LANES) add_terms_to(2, LANES, to, from, terms, count);
    else add_terms_to(1, lanes_for(piece), to, from, terms, count);
}

/* Within a window, of an element of a filter. */
INLINE int64_t offset_of(const Sparse *s, int64_t k) {
    return tap_offset(&s->job, &s->bands, k / s->run * s->job.across.window) + k % s->run;
}

static void list_to_image(const void *argument, int64_t n, int64_t thread) {
    const Sparse *s = argument;
    const Job *job = &s->job;
    if (!s->is_sparse[n]) return;
    const int64_t windows = window_count(job), filter = filter_size(job), outputs = job->outputs;
    const int64_t shift = s->shift;
    const float *g = results_of(job, n), *w = job->w;
    const int32_t *offsets = s->bands.windows;
    int32_t *found = buffer_of(s->found, thread), *ends = buffer_of(s->ends, thread);
    Term *terms = buffer_of(s->terms, thread);
    find_nonzeros(s, g, found, ends);
    for (int64_t i = 0, count = ends[windows - 1]; i < count; i++) {
        const int64_t window = found[i] >> shift, output = found[i] - (window << shift);
        terms[i] = (Term){g[window * outputs + output], output * filter};
    }
    const Band band = band_at(job, &s->bands, n);
    float *image = open_images(job, &s->bands, band, thread, 1);
    for (int64_t k = 0, piece; k < filter; k += piece) {
        piece = piece_of(s->run - k % s->run);
        float *tap = image + offset_of(s, k);
        for (int64_t window = 0, start = 0; window < windows; start = ends[window++])
            add_terms(piece, tap + offsets[window], w + k, terms + start, ends[window] - start);
    }
    close_images(job, &s->bands, band, image);
}

static void sparse_to_images(const Job *job, Arena *arena, const int32_t *is_sparse) {
    Sparse s = take_sparse(job, arena);
    s.is_sparse = is_sparse;
    if (job->scratch) share(job, list_to_image, &s, job->images);
}

/* A strip of windows at a time, whose pixels stay in the first-level cache for all the outputs. */
static void list_to_filters(const void *argument, int64_t part, int64_t thread) {
    const Sparse *s = argument;
    const Job *job = &s->job;
    const int64_t windows = window_count(job), filter = filter_size(job), outputs = job->outputs;
    const int64_t shift = s->shift, strip = s->strip;
    const int32_t *offsets = s->bands.windows;
    int32_t *found = buffer_of(s->found, thread), *ends = buffer_of(s->ends, thread);
    int32_t *counts = buffer_of(s->counts, thread);
    Term *terms = buffer_of(s->terms, thread);
    float *w = memset(gradient_of(job, s->parts, part), 0, outputs * filter * sizeof(float));
    Accumulator sums = {w, buffer_of(s->totals, thread), outputs * filter};
    const Range images = range_of(job->images, 1, part, s->parts.count);
    for (int64_t n = images.start; n < images.stop; n++) {
        const float *g = results_of(job, n);
        const float *image = read_band(job, &s->bands, band_at(job, &s->bands, n), (Span){0}, thread);
        find_nonzeros(s, g, found, ends);
        for (int64_t top = 0, i = 0; top < windows; top += strip) {
            memset(counts, 0, outputs * sizeof(int32_t));
            for (const int64_t end = ends[least(top + strip, windows) - 1]; i < end; i++) {
                const int64_t window = found[i] >> shift, output = found[i] - (window << shift);
                terms[output * strip + counts[output]++] =
                    (Term){g[window * outputs + output], offsets[window]};
            }
            int32_t most = 0;
            for (int64_t o = 0; o < outputs; o++) most = counts[o] > most ? counts[o] : most;
            expect_terms(&sums, most);
            for (int64_t k = 0, piece; k < filter; k += piece) {
                piece = piece_of(s->run - k % s->run);
                const float *tap = image + offset_of(s, k);
                for (int64_t o = 0; o < outputs; o++)
                    add_terms(piece, w + o * filter + k, tap, terms + o * strip, counts[o]);
            }
        }
    }
    finish_sums(&sums);
}

static void sparse_to_filters(const Job *job, Arena *arena) {
    Sparse s = take_sparse(job, arena);
    s.parts = take_parts(job, arena, least(job->most_threads, job->images));
    s.totals = take_totals(job, arena, weight_count(job), job->images * window_count(job));
    if (!job->scratch) return;
    share(job, list_to_filters, &s, s.parts.count);
    add_parts(job, s.parts);
}
