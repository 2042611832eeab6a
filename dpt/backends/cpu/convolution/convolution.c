/* Convolution and its gradients. The plain algorithm, which suits every job, is a matrix product
   that reads the windows where they lie in one padded image. The headers hold two faster ones. */

#include "images.h"
#include "implicit_gemm.h"
#include "sparse.h"
#include "winograd.h"

/* An algorithm does the images that are not done yet. One that may leave some marks those that it
   did. It adds to a gradient of the filters. With no scratch memory, it only measures its need. */
typedef void Algorithm(const Job *job, Arena *arena, int32_t *is_done);

static void plain(const Job *job, Arena *arena, int32_t *is_done) {
    const int64_t windows = window_count(job), filter = filter_size(job);
    const int64_t outputs = job->outputs / job->groups, channels = job->channels / job->groups;
    const Padded image = take_padded(job, arena);
    const int64_t width = round_up(outputs, PANEL);
    float *panels = take(arena, job->groups * width * filter);
    int32_t *rows = take(arena, windows);
    if (!job->scratch) return;
    set_up_padded(job, image);
    fill_multiples(rows, windows, job->outputs);
    const Matrix w = {job->w, 1, filter};
    for (int64_t group = 0; group < job->groups; group++)
        pack(panels + group * width * filter, from(w, 0, group * outputs), filter, outputs);
    for (int64_t n = 0; n < job->images; n++) {
        read_image(job, image, n);
        const float *panel = panels;
        for (int64_t group = 0; group < job->groups; group++)
            for (int64_t o = 0; o < outputs; o += PANEL, panel += PANEL * filter) {
                const Operand a = {image.data + group * channels, image.windows, image.taps};
                const Target c = {results_of(job, n) + group * outputs + o, rows, outputs - o};
                multiply(a, windows, filter, panel, c);
            }
    }
}

/* Each window's gradient is added to the image, a run of neighbouring elements at a time. */
static void plain_to_images(const Job *job, Arena *arena, int32_t *is_done) {
    const int64_t windows = window_count(job), filter = filter_size(job);
    const int64_t outputs = job->outputs / job->groups, channels = job->channels / job->groups;
    const int taps_adjoin = job->groups == 1 && job->across.dilation == 1;
    const int64_t run = taps_adjoin ? channels * job->across.window : channels;
    const Padded image = take_padded(job, arena);
    const int64_t width = round_up(run, PANEL);
    float *panels = take(arena, filter / run * width * job->outputs), *panel = panels;
    int32_t *rows = take(arena, windows), *steps = take(arena, outputs);
    if (!job->scratch) return;
    set_up_padded(job, image);
    fill_multiples(rows, windows, job->outputs);
    fill_multiples(steps, outputs, 1);
    const Matrix w = {job->w, filter, 1};
    for (int64_t group = 0; group < job->groups; group++)
        for (int64_t start = 0; start < filter; start += run, panel += width * outputs)
            pack(panel, from(w, group * outputs, start), outputs, run);
    for (int64_t n = 0; n < job->images; n++) {
        if (is_done[n]) continue;
        panel = panels;
        for (int64_t group = 0; group < job->groups; group++)
            for (int64_t start = 0; start < filter; start += run)
                for (int64_t k = 0; k < run; k += PANEL, panel += PANEL * outputs) {
                    float *tap = image.data + group * channels + image.taps[start + k];
                    const Operand a = {results_of(job, n) + group * outputs, rows, steps};
                    multiply(a, windows, outputs, panel, (Target){tap, image.windows, run - k, 1});
                }
        write_image(job, image, n);
    }
}

static void plain_to_filters(const Job *job, Arena *arena, int32_t *is_done) {
    const int64_t windows = window_count(job), filter = filter_size(job);
    const int64_t outputs = job->outputs / job->groups, channels = job->channels / job->groups;
    const int64_t width = round_up(outputs, PANEL);
    const Padded image = take_padded(job, arena);
    float *totals = take(arena, job->groups * width * filter); /* [panel, filter, PANEL] */
    float *panel = take(arena, MOST_DEPTH * PANEL);
    int32_t *rows = take(arena, filter);
    Accumulator sums = take_accumulator(arena, totals, job->groups * width * filter);
    if (!job->scratch) return;
    set_up_padded(job, image);
    fill_multiples(rows, filter, PANEL);
    memset(totals, 0, job->groups * width * filter * sizeof(float));
    for (int64_t n = 0; n < job->images; n++) {
        if (is_done[n]) continue;
        read_image(job, image, n);
        for (int64_t top = 0; top < windows; top += MOST_DEPTH) {
            expect_terms(&sums, 1);
            for (int64_t group = 0; group < job->groups; group++)
                for (int64_t o = 0; o < outputs; o += PANEL) {
                    const int64_t depth = least(MOST_DEPTH, windows - top);
                    const float *g = results_of(job, n) + top * job->outputs + group * outputs + o;
                    pack_panel(panel, (Matrix){g, job->outputs, 1}, depth, outputs - o);
                    const Operand a = {image.data + group * channels, image.taps,
                                       image.windows + top};
                    const Target c = {totals + (group * width + o) * filter, rows, PANEL, 1};
                    multiply(a, filter, depth, panel, c);
                }
        }
    }
    finish_sums(&sums);
    for (int64_t output = 0; output < job->outputs; output++) {
        const int64_t slot = output / outputs * width + output % outputs, lane = slot % PANEL;
        for (int64_t k = 0; k < filter; k++)
            job->w[output * filter + k] += totals[(slot - lane) * filter + k * PANEL + lane];
    }
}

typedef struct {
    Algorithm *sparse, *winograd, *plain;
} Algorithms;

static const Algorithms ALGORITHMS[] = {
    {0, winograd, plain},
    {sparse_to_images, winograd_to_images, plain_to_images},
    {sparse_to_filters, winograd_to_filters, plain_to_filters},
};

/* Returns how much scratch memory it needs. */
static int64_t run(const Job *job, Algorithms by) {
    Arena arena = {(uintptr_t)job->scratch};
    int32_t *is_done = take(&arena, job->images);
    int64_t done = 0;
    if (job->scratch) memset(is_done, 0, job->images * sizeof(int32_t));
    Arena shared = arena;
    if (by.sparse && suits_sparse(job)) by.sparse(job, &shared, is_done);
    for (int64_t n = 0; job->scratch && n < job->images; n++) done += is_done[n];
    if (done < job->images) (suits_winograd(job) ? by.winograd : by.plain)(job, &arena, is_done);
    return (arena.next > shared.next ? arena.next : shared.next) - (uintptr_t)job->scratch;
}

/* For any of the three functions below. The job must not have scratch memory yet. */
int64_t dpt_scratch(const Job *job) {
    int64_t most = 0;
    for (int i = 0; i < 3; i++) {
        const int64_t needed = run(job, ALGORITHMS[i]);
        most = needed > most ? needed : most;
    }
    return most;
}

OP(convolution, 0) { run(job, ALGORITHMS[0]); }

OP(convolution_to_images, 0) { run(job, ALGORITHMS[1]); }

OP(convolution_to_filters, 1) {
    memset(job->w, 0, job->outputs * filter_size(job) * sizeof(float));
    run(job, ALGORITHMS[2]);
}
