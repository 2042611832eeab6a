/* The algorithm that suits every job: a matrix product that reads the windows where they lie. */

#include "bands.h"
#include "implicit_gemm.h"

typedef struct {
    Job job;
    Bands bands;
    int64_t slices;
    int64_t run;      /* the columns of one product, whose panels follow each other */
    float *panels;
    int32_t *taps;    /* the offsets within a window, for the first group */
    int32_t *rows, *steps;
    Parts parts;
    Buffers sums, totals, gradients;
} Direct;

/* With 1 x 1 windows each pixel is as good as an image, so bands need not end where images do. */
static Job flattened(const Job *given) {
    Job job = *given;
    if (tap_count(&job) > 1 || job.down.stride * job.across.stride > 1 || is_padded(&job))
        return job;
    job.images *= window_count(given), job.most_images *= window_count(given);
    job.down = job.across = (Axis){1, 1, 1, 1, 1, 0};
    return job;
}

/* Large filters come from memory again for each band, which must then have many windows. */
static Banding banding(const Job *job, int is_copied) {
    const int64_t least_windows = weight_count(job) > MOST_RESIDENT ? 192 : 48;
    return (Banding){is_copied ? spread_pitch(job->channels) : 0, least_windows};
}

/* Takes all of the block's steps, in parts. If its panels are too large to stay in the cache, it
   takes one at a time, and fetches the next part meanwhile. */
static void multiply_in_parts(Block block, int64_t widest, Span first, Span second) {
    const int64_t depth = block.b.depth, width = block.width, adds = block.c.adds;
    const int64_t parts = parts_of(depth, MOST_DEPTH), step = parts_of(depth, parts);
    const int is_resident = depth * width <= MOST_RESIDENT;
    if (!is_resident) widest = PANEL;
    const int64_t turns = parts * parts_of(width, widest);
    for (int64_t column = 0, turn = 0; column < width; column += widest) {
        block.width = least(widest, width - column);
        for (block.top = 0; block.top < depth; block.top += step, turn++) {
            block.depth = least(step, depth - block.top), block.c.adds = adds || block.top;
            Wanted wanted;
            want_nothing(&wanted);
            const int64_t done = (block.top + block.depth) * panel_stride(block.width, 0);
            if (!is_resident) want(&wanted, span_of(block.b.data + done, step * PANEL));
            want(&wanted, part_of(first, turn, turns)), want(&wanted, part_of(second, turn, turns));
            multiply(&block, &wanted);
        }
        block.b.data += widest * depth, block.c.data += widest;
    }
}

INLINE int64_t panels_size(const Direct *plan, int64_t depth) {
    return round_up(plan->run, LANES) * depth;
}

/* Convolution. */

static void pack_filters(const void *argument, int64_t item, int64_t thread) {
    const Direct *plan = argument;
    const int64_t filter = filter_size(&plan->job), across = parts_of(plan->run, PANEL);
    const int64_t group = item / across, column = item % across * PANEL;
    const Matrix w = {plan->job.w + (group * plan->run + column) * filter, 1, filter};
    float *panel = plan->panels + group * panels_size(plan, filter) + column * filter;
    fill_panel(panel, w, filter, plan->run - column);
}

static void convolve_band(const void *argument, int64_t item, int64_t thread) {
    const Direct *plan = argument;
    const Job *job = &plan->job;
    const int64_t index = item / plan->slices, filter = filter_size(job);
    const Band band = band_at(job, &plan->bands, index);
    const Band next = band_after(job, &plan->bands, index);
    const Range outputs = range_of(plan->run, PANEL, item % plan->slices, plan->slices);
    const float *pixels = read_band(job, &plan->bands, band, (Span){0}, thread);
    float *results = (float *)results_in(job, band).start + outputs.start;
    for (int64_t group = 0, groups = job->groups; group < groups; group++) {
        const Block block = {
            {pixels + group * (job->channels / groups), plan->bands.windows, plan->taps},
            {plan->panels + group * panels_size(plan, filter) + outputs.start * filter, filter},
            {results + group * plan->run, plan->rows},
            windows_in(job, band), outputs.stop - outputs.start};
        multiply_in_parts(block, block.width, part_of(pixels_of(job, next), group, groups),
                          part_of(results_in(job, next), group, groups));
    }
}

static void direct(const Job *given, Arena *arena) {
    Direct plan = {flattened(given), .run = given->outputs / given->groups};
    const Job *job = &plan.job;
    const int64_t filter = filter_size(job), taps = tap_count(job);
    plan.bands = take_bands(job, arena, banding(job, is_padded(job)));
    plan.panels = take(arena, job->groups * panels_size(&plan, filter));
    plan.taps = take(arena, filter);
    plan.rows = take_multiples(job, arena, most_windows(job, &plan.bands), job->outputs);
    if (!job->scratch) return;
    for (int64_t k = 0; k < filter; k++)
        plan.taps[k] = k < taps ? tap_offset(job, &plan.bands, k) : plan.taps[k - taps] + 1;
    share(job, pack_filters, &plan, job->groups * parts_of(plan.run, PANEL));
    plan.slices = slices_for(job, band_count(job, &plan.bands));
    share(job, convolve_band, &plan, band_count(job, &plan.bands) * plan.slices);
}

/* The gradient of the images. Each window's is added to its pixels, a run of neighbouring elements
   at a time: a pixel's channels, or all of a window's row if those alone would not fill panels. */

INLINE int64_t runs_in_window(const Direct *plan) { return filter_size(&plan->job) / plan->run; }

static void pack_run(const void *argument, int64_t item, int64_t thread) {
    const Direct *plan = argument;
    const Job *job = &plan->job;
    const int64_t outputs = job->outputs / job->groups, channels = job->channels / job->groups;
    const int64_t filter = filter_size(job), taps = tap_count(job);
    const int64_t across = parts_of(plan->run, PANEL);
    const int64_t run = item / across, column = item % across * PANEL;
    const int64_t width = least(PANEL, plan->run - column), stride = panel_stride(width, 0);
    const float *w = job->w + run / runs_in_window(plan) * outputs * filter;
    float *panel = plan->panels + run * panels_size(plan, outputs) + column * outputs;
    if (taps == 1) return fill_panel(panel, (Matrix){w + column, filter, 1}, outputs, width);
    int32_t places[PANEL];
    for (int64_t j = 0, k = run % runs_in_window(plan) * plan->run + column; j < width; j++, k++)
        places[j] = k % channels * taps + k / channels;
    for (int64_t o = 0; o < outputs; o++, panel += stride, w += filter)
        for (int64_t j = 0; j < stride; j++) panel[j] = j < width ? w[places[j]] : 0;
}

INLINE int covers_once(Axis axis) {
    return axis.window == axis.stride && reach(axis, axis.count) == axis.size && !axis.before &&
           (axis.window == 1 || axis.dilation == 1);
}

static void spread_to_images(const void *argument, int64_t item, int64_t thread) {
    const Direct *plan = argument;
    const Job *job = &plan->job;
    const Bands *bands = &plan->bands;
    const int64_t outputs = job->outputs / job->groups, channels = job->channels / job->groups;
    const int64_t first = item * bands_down(job, bands), runs = job->groups * runs_in_window(plan);
    const int adds = !(covers_once(job->down) && covers_once(job->across));
    /* Where runs overlap, a pixel's terms keep their order only if one panel is taken at a time. */
    const int64_t widest = adds && plan->run > channels ? PANEL : plan->run;
    float *images = open_images(job, bands, band_at(job, bands, first), thread, adds);
    for (int64_t index = first; index < first + bands_down(job, bands); index++) {
        const Band band = band_at(job, bands, index), next = band_after(job, bands, index);
        float *top = images + band.row * job->down.stride * bands->width * bands->pitch;
        for (int64_t run = 0; run < runs; run++) {
            const int64_t group = run / runs_in_window(plan);
            const int64_t tap = run % runs_in_window(plan) * plan->run / channels;
            const Block block = {
                {results_in(job, band).start + group * outputs, plan->rows, plan->steps},
                {plan->panels + run * panels_size(plan, outputs), outputs},
                {top + tap_offset(job, bands, tap) + group * channels, bands->windows, adds},
                windows_in(job, band), plan->run};
            multiply_in_parts(block, widest, part_of(results_in(job, next), run, runs),
                              part_of(pixels_of(job, next), run, runs));
        }
    }
    close_images(job, bands, band_at(job, bands, first), images);
}

static void direct_to_images(const Job *given, Arena *arena) {
    Direct plan = {flattened(given), .run = given->channels / given->groups};
    const Job *job = &plan.job;
    const int64_t outputs = job->outputs / job->groups;
    if (job->groups == 1 && job->across.dilation == 1 && job->channels % PANEL)
        plan.run *= job->across.window;
    Banding how = banding(job, is_padded(job));
    how.holds_images = 1;
    plan.bands = take_bands(job, arena, how);
    const int64_t runs = job->groups * runs_in_window(&plan);
    plan.panels = take(arena, runs * panels_size(&plan, outputs));
    plan.rows = take_multiples(job, arena, most_windows(job, &plan.bands), job->outputs);
    plan.steps = take_multiples(job, arena, outputs, 1);
    if (!job->scratch) return;
    share(job, pack_run, &plan, runs * parts_of(plan.run, PANEL));
    share(job, spread_to_images, &plan, parts_of(job->images, plan.bands.images));
}

/* The gradient of the filters. Its sums are kept as [group, panel, a filter's element, output]. */

enum { GRADIENT_DEPTH = 256 };

INLINE int64_t sums_stride(const Direct *plan) { return panel_stride(plan->run, 0); }

static void add_band(const Direct *plan, int64_t index, Range outputs, Accumulator *sums,
                     int is_first, int64_t thread) {
    const Job *job = &plan->job;
    const Band band = band_at(job, &plan->bands, index);
    const Band next = band_after(job, &plan->bands, index);
    const float *pixels = read_band(job, &plan->bands, band, (Span){0}, thread);
    const int64_t windows = windows_in(job, band), filter = filter_size(job);
    const int64_t parts = parts_of(windows, GRADIENT_DEPTH), step = parts_of(windows, parts);
    const int64_t turns = parts * job->groups * parts_of(outputs.stop - outputs.start, PANEL);
    float *panel = buffer_of(plan->gradients, thread);
    for (int64_t top = 0, turn = 0; top < windows; top += step) {
        const int64_t depth = least(step, windows - top);
        const Matrix g = from((Matrix){results_in(job, band).start, job->outputs, 1}, top, 0);
        float *target = sums->sums;
        expect_terms(sums, 1);
        for (int64_t group = 0; group < job->groups; group++)
            for (int64_t o = outputs.start; o < outputs.stop; o += PANEL) {
                const int64_t width = least(PANEL, outputs.stop - o);
                fill_panel(panel, from(g, 0, group * plan->run + o), depth, width);
                const Block block = {
                    {pixels + group * (job->channels / job->groups), plan->taps,
                     plan->bands.windows + top},
                    {panel, depth}, {target, plan->rows, top || !is_first},
                    filter, round_up(width, LANES), 0, depth};
                Wanted wanted;
                want_nothing(&wanted);
                want(&wanted, part_of(pixels_of(job, next), turn, turns));
                want(&wanted, part_of(results_in(job, next), turn++, turns));
                multiply(&block, &wanted);
                target += filter * sums_stride(plan);
            }
    }
}

static void gather_to_filters(const void *argument, int64_t item, int64_t thread) {
    const Direct *plan = argument;
    const Job *job = &plan->job;
    const int64_t part = item / plan->slices, filter = filter_size(job);
    const Range bands = range_of(band_count(job, &plan->bands), 1, part, plan->parts.count);
    const Range outputs = range_of(plan->run, PANEL, item % plan->slices, plan->slices);
    const int64_t stride = sums_stride(plan);
    const int64_t panels = parts_of(outputs.stop - outputs.start, PANEL);
    const int64_t size = job->groups * panels * stride * filter;
    Accumulator sums = {buffer_of(plan->sums, thread), buffer_of(plan->totals, thread), size};
    for (int64_t index = bands.start; index < bands.stop; index++)
        add_band(plan, index, outputs, &sums, index == bands.start, thread);
    finish_sums(&sums);
    const float *panel = sums.sums;
    for (int64_t group = 0; group < job->groups; group++)
        for (int64_t o = outputs.start; o < outputs.stop; o += PANEL, panel += filter * stride)
            copy_block(gradient_of(job, plan->parts, part) + (group * plan->run + o) * filter,
                       filter, (Matrix){panel, 1, stride}, least(PANEL, outputs.stop - o), filter);
}

static void direct_to_filters(const Job *given, Arena *arena) {
    Direct plan = {flattened(given), .run = given->outputs / given->groups};
    const Job *job = &plan.job;
    const int64_t filter = filter_size(job), channels = job->channels / job->groups;
    const int is_crowded = job->across.stride == 1 && spread_pitch(job->channels) != job->channels;
    plan.bands = take_bands(job, arena, banding(job, is_padded(job) || is_crowded));
    const int64_t bands = band_count(job, &plan.bands);
    plan.slices = gradient_slices(job);
    plan.parts = take_parts(job, arena, least(job->most_threads / plan.slices, bands));
    const int64_t panels = parts_of(parts_of(plan.run, PANEL), plan.slices);
    const int64_t size = job->groups * panels * sums_stride(&plan) * filter;
    const int64_t terms = bands * parts_of(most_windows(job, &plan.bands), GRADIENT_DEPTH);
    plan.sums = take_buffers(job, arena, size), plan.totals = take_totals(job, arena, size, terms);
    plan.gradients = take_buffers(job, arena, GRADIENT_DEPTH * PANEL);
    plan.taps = take(arena, filter), plan.rows = take(arena, filter);
    if (!job->scratch) return;
    for (int64_t tap = 0, k = 0; tap < tap_count(job); tap++) /* so a tile reads one pixel */
        for (int64_t c = 0, offset = tap_offset(job, &plan.bands, tap); c < channels; c++, k++) {
            plan.taps[k] = offset + c;
            plan.rows[k] = (c * tap_count(job) + tap) * sums_stride(&plan);
        }
    share(job, gather_to_filters, &plan, plan.parts.count * plan.slices);
    add_parts(job, plan.parts);
}
