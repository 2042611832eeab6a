/* Convolution, and the gradient of the images, by Winograd's squares of 2 x 2 results. */

#include "squares.h"

enum { POINTS = 16, CHANNEL_BLOCK = 128 };
enum { MOST_KEPT = 512 * 1024 }; /* transformed filters. More are made anew for each batch. */

typedef struct {
    Batches batches;
    int64_t slices;
    int is_turned; /* the filters swap outputs and channels, and turn half way round */
    float *kept;   /* [panel, block] of transformed filters, or null */
} Winograd;

INLINE int64_t output_stride(const Winograd *plan) {
    return plan->is_turned ? 9 : 9 * plan->batches.job.channels;
}

INLINE int64_t channel_stride(const Winograd *plan) {
    return plan->is_turned ? 9 * plan->batches.job.outputs : 9;
}

/* A stage takes one panel of outputs and one block of channels. */
typedef struct {
    int64_t output, width, channel, depth;
    const float *w;
} Stage;

INLINE int64_t block_count(const Batches *batches) {
    return parts_of(batches->job.channels, batches->block);
}

static Stage stage_at(const Winograd *plan, int64_t index) {
    const Batches *b = &plan->batches;
    const int64_t output = index / block_count(b) * PANEL;
    const int64_t channel = index % block_count(b) * b->block;
    return (Stage){output, least(PANEL, b->job.outputs - output), channel,
                   least(b->block, b->job.channels - channel),
                   b->job.w + output * output_stride(plan) + channel * channel_stride(plan)};
}

/* The nine taps of the filters of so many outputs, in the corner of a square. */
INLINE void load_taps(Vector x[POINTS], const float *w, int64_t stride, int lanes, int is_turned) {
    float padded[LANES][9];
    if (lanes < LANES) {
        memset(padded, 0, sizeof padded);
        for (int i = 0; i < lanes; i++) memcpy(padded[i], w + i * stride, sizeof padded[i]);
        w = padded[0], stride = 9;
    }
    Vector taps[9];
    transpose_fours(taps + 5, w + 5, stride);
    transpose_fours(taps + 4, w + 4, stride), transpose_fours(taps, w, stride);
    if (is_turned) UNROLLED for (int tap = 0; tap < 9; tap++) x[tap + tap / 3] = taps[8 - tap];
    else UNROLLED for (int tap = 0; tap < 9; tap++) x[tap + tap / 3] = taps[tap];
}

static void transform_filters(const Winograd *plan, Stage stage, float *to) {
    const int64_t stride = panel_stride(stage.width, 0), step = plan->batches.filters_step;
    const int64_t by_output = output_stride(plan), by_channel = channel_stride(plan);
    const int is_turned = plan->is_turned;
    for (int64_t o = 0; o < stage.width; o += LANES)
        for (int64_t c = 0; c < stage.depth; c++) {
            Vector x[POINTS];
            load_taps(x, stage.w + o * by_output + c * by_channel, by_output,
                      lanes_for(stage.width - o), is_turned);
            transform(small_filters_in, x, 4, 3, 4);
            float *point = to + c * stride + o;
            UNROLLED for (int p = 0; p < POINTS; p++, point += step) *(Vector *)point = x[p];
        }
}

INLINE float *kept_filters(const Winograd *plan, int64_t stage) {
    return plan->kept + stage * POINTS * plan->batches.filters_step;
}

static void keep_filters(const void *plan, int64_t item, int64_t thread) {
    transform_filters(plan, stage_at(plan, item), kept_filters(plan, item));
}

static void write_square(const Batches *batches, Square square, Stage stage, const float *from) {
    const int64_t step = batches->results_step;
    float *corners[4];
    for (int k = 0; k < 4; k++) corners[k] = result_at(&batches->job, square, k / 2, k % 2);
    for (int64_t o = 0; o < stage.width; o += LANES) {
        Vector x[POINTS];
        UNROLLED for (int p = 0; p < POINTS; p++) x[p] = *(const Vector *)(from + p * step + o);
        transform(small_results_out, x, 4, 4, 2);
        UNROLLED for (int k = 0; k < 4; k++)
            if (corners[k])
                store_first(corners[k] + stage.output + o, x[k / 2 * 4 + k % 2],
                            lanes_for(stage.width - o));
    }
}

/* Fetches the operands of the next product, and shares of what follows. */
static void multiply_points(const Winograd *plan, Stage stage, Stage next, const float *filters,
                            int64_t squares, Span upcoming, Span targets, int64_t thread) {
    const Batches *b = &plan->batches;
    const int64_t stride = greatest(output_stride(plan), channel_stride(plan));
    const float *pixels = buffer_of(b->pixels, thread);
    float *results = buffer_of(b->results, thread);
    for (int64_t p = 0; p < POINTS; p++, filters += b->filters_step) {
        const int64_t point = stage.channel / b->block * POINTS + p;
        const Block block = {{pixels + point * b->pixels_step, b->by_block, b->ones},
                             {filters, stage.depth},
                             {results + p * b->results_step, b->by_panel, stage.channel > 0},
                             squares, round_up(stage.width, LANES), 0, stage.depth};
        Wanted wanted;
        want_nothing(&wanted);
        if (POINTS * b->job.channels * b->job.outputs > MOST_RESIDENT) {
            const int64_t following = (point + 1) % (block_count(b) * POINTS);
            want(&wanted, span_of(pixels + following * b->pixels_step, squares * b->block));
            if (plan->kept) want(&wanted, span_of(filters + b->filters_step, b->filters_step));
            else if (plan->is_turned)
                want_filters(&wanted, next.w, stride, next.depth, next.width, p, POINTS);
            else want_filters(&wanted, next.w, stride, next.width, next.depth, p, POINTS);
        }
        want(&wanted, part_of(upcoming, p, POINTS)), want(&wanted, part_of(targets, p, POINTS));
        multiply(&block, &wanted);
    }
}

static void convolve_batch(const void *argument, int64_t item, int64_t thread) {
    const Winograd *plan = argument;
    const Batches *b = &plan->batches;
    const int64_t batch = item / plan->slices, blocks = block_count(b);
    const Range outputs = range_of(b->job.outputs, PANEL, item % plan->slices, plan->slices);
    const int64_t first = outputs.start / PANEL * blocks;
    const int64_t stages = parts_of(outputs.stop, PANEL) * blocks - first;
    Square squares[MOST_SQUARES];
    const int64_t count = read_batch(4, small_pixels_in, b, batch, squares, thread);
    /* Where the filters are large, these would not stay in the cache. */
    const Span upcoming = plan->kept ? lines_of(b, batch + 1, 0) : (Span){0};
    const Span targets = plan->kept && stages == blocks ? lines_of(b, batch, 1) : (Span){0};
    for (int64_t i = 0; i < stages; i++) {
        const Stage stage = stage_at(plan, first + i);
        const Stage next = stage_at(plan, first + (i + 1) % stages);
        float *filters = plan->kept ? kept_filters(plan, first + i) : buffer_of(b->filters, thread);
        if (!plan->kept) transform_filters(plan, stage, filters);
        multiply_points(plan, stage, next, filters, count, part_of(upcoming, i, stages),
                        part_of(targets, i, stages), thread);
        const float *results = buffer_of(b->results, thread);
        for (int64_t k = 0; i % blocks == blocks - 1 && k < count; k++)
            write_square(b, squares[k], stage, results + k * PANEL);
    }
}

static void winograd_with(const Job *job, Arena *arena, int is_turned) {
    const int is_kept = POINTS * job->channels * job->outputs <= MOST_KEPT;
    const int64_t squares = is_kept ? 48 : MOST_SQUARES;
    Winograd plan = {take_batches(job, arena, 2, squares, CHANNEL_BLOCK), .is_turned = is_turned};
    const int64_t stages = parts_of(job->outputs, PANEL) * block_count(&plan.batches);
    if (is_kept) plan.kept = take(arena, stages * POINTS * plan.batches.filters_step);
    if (!job->scratch) return;
    if (is_kept) share(job, keep_filters, &plan, stages);
    plan.slices = slices_for(job, plan.batches.count);
    share(job, convolve_batch, &plan, plan.batches.count * plan.slices);
}

static void winograd(const Job *job, Arena *arena) { winograd_with(job, arena, 0); }

static Axis reversed(Axis axis) { return (Axis){axis.count, axis.size, 3, 1, 1, 2 - axis.before}; }

/* This is the convolution of the gradient with the filters turned. */
static void winograd_to_images(const Job *job, Arena *arena) {
    Job back = *job;
    back.channels = job->outputs, back.outputs = job->channels, back.x = job->y, back.y = job->x;
    back.down = reversed(job->down), back.across = reversed(job->across);
    winograd_with(&back, arena, 1);
}
