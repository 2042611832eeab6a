/* Gradients that are mostly zeros, as behind a max pool. Each of the other elements is listed, and
   multiplies a row of a window, which is one run of memory in both the image and the filter.

   Each image decides for itself, so its result does not depend on its neighbours in the batch.
   Zero times infinity is NaN, so nothing is skipped unless the other operand is finite. */

enum { MOST_PERCENT_LISTED = 28, MOST_RUN_VECTORS = 12, LONGEST_BAND = 200 };

typedef struct {
    float value;
    int32_t offset;
} Term;

typedef struct {
    Padded image;
    int32_t *found;  /* a window's number, shifted, and then an output's */
    int32_t *ends;   /* of each window's part of `found` */
    int32_t *counts; /* of each output's terms */
    Term *terms;
    int64_t shift, run, band;
} Sparse;

static int suits_sparse(const Job *job) {
    const int64_t run = job->across.window * job->channels;
    return job->groups == 1 && job->across.dilation == 1 && job->outputs % LANES == 0 &&
           run % LANES == 0 && run >= 4 * LANES;
}

static Sparse take_sparse(const Job *job, Arena *arena) {
    const int64_t windows = window_count(job), results = windows * job->outputs;
    Sparse s = {take_padded(job, arena), .run = job->across.window * job->channels};
    s.shift = 64 - __builtin_clzll(job->outputs - 1);
    const int64_t bands = (windows + LONGEST_BAND - 1) / LONGEST_BAND;
    s.band = ((windows + bands - 1) / bands) | 1; /* odd, so that the outputs' lists share no set */
    s.found = take(arena, results + LANES);
    s.ends = take(arena, windows);
    s.counts = take(arena, job->outputs);
    s.terms = take(arena, 2 * (results + job->outputs));
    return s;
}

/* Returns whether they are few enough. */
static int find_nonzeros(const Job *job, Sparse s, const float *g) {
    const int64_t windows = window_count(job), outputs = job->outputs;
    const int64_t most = windows * outputs * MOST_PERCENT_LISTED / 100;
    int64_t count = 0;
    for (int64_t window = 0; window < windows && count <= most; s.ends[window++] = count) {
        Integers first = (Integers){0} + (int32_t)(window << s.shift);
        for (int64_t output = 0; output < outputs; output += LANES, g += LANES, first += LANES) {
            const unsigned set = nonzero_lanes(*(const Vector *)g);
            *(Integers *)(s.found + count) = lane_numbers(set) + first;
            count += __builtin_popcount(set);
        }
    }
    return count <= most;
}

INLINE void add_terms_to(const int vectors, float *to, const float *from, const Term *terms,
                         int64_t count) {
    Vector sums[MOST_RUN_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = ((Vector *)to)[v];
    for (int64_t i = 0; i < count; i++) {
        const Vector *run = (const Vector *)(from + terms[i].offset);
        __asm__("" : "+r"(run)); /* one register as the address keeps each load fused */
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] += terms[i].value * run[v];
    }
    UNROLLED for (int v = 0; v < vectors; v++) ((Vector *)to)[v] = sums[v];
}

/* The longest piece of a run that the registers hold. */
INLINE int64_t piece_of(int64_t left) {
    const int64_t vectors = left / LANES;
    if (vectors >= 12 && vectors != 16) return 12 * LANES;
    return LANES * (vectors >= 8 ? 8 : vectors >= 6 ? 6 : vectors >= 4 ? 4 : 1);
}

INLINE void add_terms(int64_t piece, float *to, const float *from, const Term *terms,
                      int64_t count) {
    if (piece == 12 * LANES) add_terms_to(12, to, from, terms, count);
    else if (piece == 8 * LANES) add_terms_to(8, to, from, terms, count);
    else if (piece == 6 * LANES) add_terms_to(6, to, from, terms, count);
    else if (piece == 4 * LANES) add_terms_to(4, to, from, terms, count);
    else add_terms_to(1, to, from, terms, count);
}

static void sparse_to_images(const Job *job, Arena *arena, int32_t *is_done) {
    const Sparse s = take_sparse(job, arena);
    const int64_t windows = window_count(job), filter = filter_size(job), outputs = job->outputs;
    if (!job->scratch || !is_finite(job->w, outputs * filter)) return;
    set_up_padded(job, s.image);
    for (int64_t n = 0; n < job->images; n++) {
        const float *g = results_of(job, n);
        if (!(is_done[n] = find_nonzeros(job, s, g))) continue;
        for (int64_t i = 0, count = s.ends[windows - 1]; i < count; i++) {
            const int64_t window = s.found[i] >> s.shift, output = s.found[i] - (window << s.shift);
            s.terms[i] = (Term){g[window * outputs + output], output * filter};
        }
        for (int64_t k = 0, piece; k < filter; k += piece) {
            piece = piece_of(s.run - k % s.run);
            float *tap = s.image.data + s.image.taps[k];
            for (int64_t window = 0, start = 0; window < windows; start = s.ends[window++])
                add_terms(piece, tap + s.image.windows[window], job->w + k, s.terms + start,
                          s.ends[window] - start);
        }
        write_image(job, s.image, n);
    }
}

/* A band of windows at a time, whose pixels stay in the first-level cache for all the outputs. */
static void sparse_to_filters(const Job *job, Arena *arena, int32_t *is_done) {
    const Sparse s = take_sparse(job, arena);
    const int64_t windows = window_count(job), filter = filter_size(job), outputs = job->outputs;
    Accumulator sums = take_accumulator(arena, job->w, outputs * filter);
    if (!job->scratch) return;
    set_up_padded(job, s.image);
    for (int64_t n = 0; n < job->images; n++) {
        const float *g = results_of(job, n);
        is_done[n] = find_nonzeros(job, s, g) && is_finite(image_of(job, n), image_size(job));
        if (!is_done[n]) continue;
        read_image(job, s.image, n);
        for (int64_t top = 0, i = 0; top < windows; top += s.band) {
            memset(s.counts, 0, outputs * sizeof(int32_t));
            for (const int64_t end = s.ends[least(top + s.band, windows) - 1]; i < end; i++) {
                const int64_t window = s.found[i] >> s.shift;
                const int64_t output = s.found[i] - (window << s.shift);
                s.terms[output * s.band + s.counts[output]++] =
                    (Term){g[window * outputs + output], s.image.windows[window]};
            }
            int32_t most = 0;
            for (int64_t o = 0; o < outputs; o++) most = s.counts[o] > most ? s.counts[o] : most;
            expect_terms(&sums, most);
            for (int64_t k = 0, piece; k < filter; k += piece) {
                piece = piece_of(s.run - k % s.run);
                const float *tap = s.image.data + s.image.taps[k];
                for (int64_t output = 0; output < outputs; output++)
                    add_terms(piece, job->w + output * filter + k, tap, s.terms + output * s.band,
                              s.counts[output]);
            }
        }
    }
    finish_sums(&sums);
}
