/* The gradient of the filters, by Winograd's squares of 4 x 4 results. */

#include "squares.h"

enum { LARGE_POINTS = 36, GRADIENT_BLOCK = 32 };

typedef struct {
    Batches batches;
    int64_t slices;
    Parts parts;
    Buffers totals;
} WinogradGradient;

static void transform_results(const Batches *batches, Square square, int64_t output, int64_t width,
                              float *to) {
    const int64_t step = batches->results_step;
    const float *results[16];
    for (int k = 0; k < 16; k++) {
        const float *result = result_at(&batches->job, square, k / 4, k % 4);
        results[k] = result ? result + output : batches->zeros;
    }
    for (int64_t o = 0; o < width; o += LANES) {
        Vector x[LARGE_POINTS];
        UNROLLED for (int k = 0; k < 16; k++)
            x[k / 4 * 6 + k % 4] = load_first(results[k] + o, lanes_for(width - o));
        transform(large_results_in, x, 6, 4, 6);
        float *point = to + o;
        ALL_POINTS for (int p = 0; p < LARGE_POINTS; p++, point += step) *(Vector *)point = x[p];
    }
}

/* For so many outputs and channels, whose filters start at `w`. */
static void write_filters(const Batches *batches, const float *from, int64_t width, int64_t depth,
                          float *w, int adds) {
    enum { ROW = GRADIENT_BLOCK * 9 };
    const int64_t step = batches->filters_step, filter = filter_size(&batches->job);
    const int64_t count = 9 * depth;
    _Alignas(64) Vector taps[ROW];
    _Alignas(64) float rows[LANES][ROW];
    for (int64_t o = 0; o < width; o += LANES, w += LANES * filter) {
        for (int64_t c = 0; c < depth; c++) {
            Vector x[LARGE_POINTS];
            const float *point = from + c * PANEL + o;
            ALL_POINTS for (int p = 0; p < LARGE_POINTS; p++) x[p] = *(Vector *)(point + p * step);
            transform(large_filters_out, x, 6, 6, 3);
            UNROLLED for (int tap = 0; tap < 9; tap++) taps[c * 9 + tap] = x[tap / 3 * 6 + tap % 3];
        }
        const int lanes = lanes_for(width - o);
        copy_block(adds ? rows[0] : w, adds ? ROW : filter, (Matrix){taps, 1, LANES}, lanes, count);
        for (int i = 0; adds && i < lanes; i++)
            _Pragma("omp simd") for (int64_t k = 0; k < count; k++) w[i * filter + k] += rows[i][k];
    }
}

static void add_batch(const Batches *b, int64_t batch, Range outputs, float *w, int adds,
                      int64_t thread) {
    const int64_t channels = b->job.channels;
    const int64_t blocks = parts_of(channels, b->block), filter = filter_size(&b->job);
    float *pixels = buffer_of(b->pixels, thread), *results = buffer_of(b->results, thread);
    float *filters = buffer_of(b->filters, thread);
    Square squares[MOST_SQUARES];
    const int64_t count = read_batch(6, large_pixels_in, b, batch, squares, thread);
    const Span next_pixels = lines_of(b, batch + 1, 0), next_results = lines_of(b, batch + 1, 1);
    const int64_t turns = parts_of(outputs.stop - outputs.start, PANEL) * blocks * LARGE_POINTS;
    for (int64_t output = outputs.start, turn = 0; output < outputs.stop; output += PANEL) {
        const int64_t width = least(PANEL, outputs.stop - output), stride = panel_stride(width, 0);
        for (int64_t i = 0; i < count; i++)
            transform_results(b, squares[i], output, width, results + i * stride);
        for (int64_t channel = 0, point = 0; channel < channels; channel += b->block) {
            const int64_t depth = least(b->block, channels - channel);
            float *target = w + output * filter + channel * 9;
            for (int64_t p = 0; p < LARGE_POINTS; p++, point++, turn++) {
                const Block block = {{pixels + point * b->pixels_step, b->ones, b->by_block},
                                     {results + p * b->results_step, count},
                                     {filters + p * b->filters_step, b->by_panel},
                                     depth, stride, 0, count};
                Wanted wanted;
                want_nothing(&wanted);
                const int64_t following = (point + 1) % (blocks * LARGE_POINTS);
                want(&wanted, span_of(pixels + following * b->pixels_step, count * b->block));
                want_filters(&wanted, target, filter, width, depth, p, LARGE_POINTS);
                if (blocks <= 4) {
                    want(&wanted, part_of(next_pixels, turn, turns));
                    want(&wanted, part_of(next_results, turn, turns));
                }
                multiply(&block, &wanted);
            }
            write_filters(b, filters, width, depth, target, adds);
        }
    }
}

static void add_batches(const void *argument, int64_t item, int64_t thread) {
    const WinogradGradient *plan = argument;
    const Job *job = &plan->batches.job;
    const int64_t part = item / plan->slices, filter = filter_size(job);
    const Range batches = range_of(plan->batches.count, 1, part, plan->parts.count);
    const Range outputs = range_of(job->outputs, PANEL, item % plan->slices, plan->slices);
    float *w = gradient_of(job, plan->parts, part);
    Accumulator sums = {w + outputs.start * filter, buffer_of(plan->totals, thread),
                        (outputs.stop - outputs.start) * filter};
    for (int64_t batch = batches.start; batch < batches.stop; batch++) {
        expect_terms(&sums, 1);
        add_batch(&plan->batches, batch, outputs, w, batch > batches.start, thread);
    }
    finish_sums(&sums);
}

static void winograd_to_filters(const Job *job, Arena *arena) {
    WinogradGradient plan = {take_batches(job, arena, 4, 66, GRADIENT_BLOCK), gradient_slices(job)};
    const int64_t count = plan.batches.count;
    plan.parts = take_parts(job, arena, least(job->most_threads / plan.slices, count));
    plan.totals = take_totals(job, arena, weight_count(job), count);
    if (!job->scratch) return;
    share(job, add_batches, &plan, plan.parts.count * plan.slices);
    add_parts(job, plan.parts);
}
