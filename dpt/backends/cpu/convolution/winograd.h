/* Winograd's minimal filtering for 3 x 3 windows: a square of 2 x 2 results takes 16 products for
   each pair of channels, not 36. Its transforms only add and halve, so it rounds about as well as
   the plain sum, and a window of zeros gives exactly zero. Larger squares have neither property. */

enum { POINTS = 16, SQUARES = 48, POINT_STRIDE = (SQUARES + 1) * PANEL };

static int suits_winograd(const Job *job) {
    const Axis a = job->down, b = job->across;
    return a.window == 3 && b.window == 3 && a.stride * b.stride * a.dilation * b.dilation == 1 &&
           job->groups == 1 && job->channels % PANEL == 0 && job->outputs % PANEL == 0 &&
           least(a.count, b.count) > 1;
}

/* Up to SQUARES squares, of any images. */
typedef struct {
    int64_t count, stride;
    float *pixels;        /* transformed: [square, point, channel], with squares `stride` apart */
    float *results;       /* transformed, for one panel of outputs: [point, square, PANEL] */
    float *filters;       /* transformed: [panel of outputs, point, channel, PANEL] */
    float *zeros, *spare; /* stand in for what lies outside an image */
    float *corners[SQUARES][4];
    int32_t *ones, *panel_rows, *starts; /* the multiples of 1, PANEL and `stride` */
    Accumulator *gradient;               /* of `filters`, where they stand for theirs */
} Batch;

static Batch take_batch(const Job *job, Arena *arena) {
    const int64_t channels = job->channels, longest = channels + job->outputs + SQUARES;
    Batch batch = {.stride = POINTS * channels + PANEL};
    batch.pixels = take(arena, SQUARES * batch.stride);
    batch.results = take(arena, POINTS * POINT_STRIDE);
    batch.filters = take(arena, POINTS * channels * job->outputs);
    batch.zeros = take(arena, longest), batch.spare = take(arena, longest);
    batch.ones = take(arena, longest), batch.panel_rows = take(arena, longest);
    batch.starts = take(arena, SQUARES);
    if (!job->scratch) return batch;
    memset(batch.zeros, 0, longest * sizeof(float));
    fill_multiples(batch.ones, longest, 1);
    fill_multiples(batch.panel_rows, longest, PANEL);
    fill_multiples(batch.starts, SQUARES, batch.stride);
    return batch;
}

/* The transforms along one axis, in place on elements that lie `s` apart. */
typedef void Transform(Vector *x, int s);

INLINE void pixels_in(Vector *x, int s) {
    const Vector a = x[0], b = x[s], c = x[2 * s], d = x[3 * s];
    x[0] = a - c, x[s] = b + c, x[2 * s] = c - b, x[3 * s] = b - d;
}

INLINE void filters_in(Vector *x, int s) {
    const Vector ends = x[0] + x[2 * s], middle = x[s];
    x[3 * s] = x[2 * s], x[s] = (ends + middle) * 0.5f, x[2 * s] = (ends - middle) * 0.5f;
}

INLINE void filters_out(Vector *x, int s) {
    const Vector mean = (x[s] + x[2 * s]) * 0.5f;
    x[0] += mean, x[s] = (x[s] - x[2 * s]) * 0.5f, x[2 * s] = mean + x[3 * s];
}

INLINE void results_in(Vector *x, int s) {
    const Vector a = x[0], b = x[s];
    x[s] = a + b, x[2 * s] = a - b, x[3 * s] = -b;
}

INLINE void results_out(Vector *x, int s) {
    x[0] += x[s] + x[2 * s], x[s] -= x[2 * s] + x[3 * s];
}

/* Along both axes of a 4 x 4 square. What is not needed of it is never computed. */
INLINE void transform(Transform *along, Vector x[POINTS]) {
    UNROLLED for (int i = 0; i < 4; i++) along(x + 4 * i, 1);
    UNROLLED for (int j = 0; j < 4; j++) along(x + j, 4);
}

static void add_square(const Job *job, Batch *batch, int64_t n, int64_t row, int64_t column,
                       float *outside) {
    const Axis down = job->down, across = job->across;
    const int64_t channels = job->channels;
    const float *image = image_of(job, n), *pixels[POINTS];
    UNROLLED for (int p = 0; p < POINTS; p++) {
        const int64_t v = row + p / 4 - down.before, u = column + p % 4 - across.before;
        const int is_inside = v >= 0 && v < down.size && u >= 0 && u < across.size;
        pixels[p] = is_inside ? image + (v * across.size + u) * channels : batch->zeros;
    }
    float *results = results_of(job, n), *to = batch->pixels + batch->count * batch->stride;
    UNROLLED for (int p = 0; p < 4; p++) {
        const int64_t v = row + p / 2, u = column + p % 2;
        batch->corners[batch->count][p] = v < down.count && u < across.count
                                              ? results + (v * across.count + u) * job->outputs
                                              : outside;
    }
    for (int64_t c = 0; c < channels; c += LANES) {
        Vector x[POINTS];
        UNROLLED for (int p = 0; p < POINTS; p++) x[p] = *(const Vector *)(pixels[p] + c);
        transform(pixels_in, x);
        UNROLLED for (int p = 0; p < POINTS; p++) *(Vector *)(to + p * channels + c) = x[p];
    }
    batch->count++;
}

static void over_squares(const Job *job, Batch *batch, const int32_t *is_done, float *outside,
                         void finish(const Job *, const Batch *)) {
    for (int64_t n = 0; n < job->images; n++)
        for (int64_t row = 0; row < job->down.count && !is_done[n]; row += 2)
            for (int64_t column = 0; column < job->across.count; column += 2) {
                add_square(job, batch, n, row, column, outside);
                if (batch->count == SQUARES) finish(job, batch), batch->count = 0;
            }
    if (batch->count) finish(job, batch);
}

INLINE float *filters_at(const Job *job, const Batch *batch, int64_t output, int64_t point) {
    const int64_t panel = output / PANEL * POINTS + point;
    return batch->filters + panel * job->channels * PANEL + output % PANEL;
}

INLINE Vector *results_at(const Batch *batch, int64_t point, int64_t square, int64_t lane) {
    return (Vector *)(batch->results + point * POINT_STRIDE + square * PANEL + lane);
}

static void write_results(const Job *job, const Batch *batch) {
    for (int64_t output = 0; output < job->outputs; output += PANEL) {
        for (int p = 0; p < POINTS; p++) {
            const Operand a = {batch->pixels + p * job->channels, batch->starts, batch->ones};
            const Target c = {(float *)results_at(batch, p, 0, 0), batch->panel_rows, PANEL};
            multiply(a, batch->count, job->channels, filters_at(job, batch, output, p), c);
        }
        for (int64_t square = 0; square < batch->count; square++)
            for (int lane = 0; lane < PANEL; lane += LANES) {
                Vector x[POINTS];
                UNROLLED for (int p = 0; p < POINTS; p++)
                    x[p] = *results_at(batch, p, square, lane);
                transform(results_out, x);
                UNROLLED for (int p = 0; p < 4; p++)
                    *(Vector *)(batch->corners[square][p] + output + lane) = x[p / 2 * 4 + p % 2];
            }
    }
}

static void add_to_filters(const Job *job, const Batch *batch) {
    expect_terms(batch->gradient, 1);
    for (int64_t output = 0; output < job->outputs; output += PANEL) {
        for (int64_t square = 0; square < batch->count; square++)
            for (int lane = 0; lane < PANEL; lane += LANES) {
                Vector x[POINTS] = {0};
                UNROLLED for (int p = 0; p < 4; p++)
                    x[p / 2 * 4 + p % 2] = *(Vector *)(batch->corners[square][p] + output + lane);
                transform(results_in, x);
                UNROLLED for (int p = 0; p < POINTS; p++)
                    *results_at(batch, p, square, lane) = x[p];
            }
        for (int p = 0; p < POINTS; p++) {
            const Operand a = {batch->pixels + p * job->channels, batch->ones, batch->starts};
            const Target c = {filters_at(job, batch, output, p), batch->panel_rows, PANEL, 1};
            multiply(a, job->channels, batch->count, (float *)results_at(batch, p, 0, 0), c);
        }
    }
}

/* The filter for an output and a channel starts at `w`, and has its taps `tap_stride` apart. */
static void winograd_with(const Job *job, Arena *arena, const int32_t *is_done, const float *w,
                          int64_t output_stride, int64_t tap_stride, int64_t channel_stride) {
    Batch batch = take_batch(job, arena);
    if (!job->scratch) return;
    for (int64_t output = 0; output < job->outputs; output += LANES)
        for (int64_t c = 0; c < job->channels; c++) {
            const float *filter = w + output * output_stride + c * channel_stride;
            Vector x[POINTS] = {0};
            for (int tap = 0; tap < 9; tap++)
                UNROLLED for (int lane = 0; lane < LANES; lane++)
                    x[tap + tap / 3][lane] = filter[lane * output_stride + tap * tap_stride];
            transform(filters_in, x);
            UNROLLED for (int p = 0; p < POINTS; p++)
                *(Vector *)(filters_at(job, &batch, output, p) + c * PANEL) = x[p];
        }
    over_squares(job, &batch, is_done, batch.spare, write_results);
}

static void winograd(const Job *job, Arena *arena, int32_t *is_done) {
    winograd_with(job, arena, is_done, job->w, filter_size(job), job->channels, 1);
}

static Axis reversed(Axis axis) {
    return (Axis){axis.count, axis.size, 3, 1, 1, 2 - axis.before};
}

/* This is the convolution of the gradient with the filters turned half way round. */
static void winograd_to_images(const Job *job, Arena *arena, int32_t *is_done) {
    const Job back = {job->images, job->outputs, job->channels, 1, reversed(job->down),
                      reversed(job->across), job->y, job->x, .scratch = job->scratch};
    const float *last_tap = job->w + 8 * job->channels;
    winograd_with(&back, arena, is_done, last_tap, 1, -job->channels, filter_size(job));
}

static void winograd_to_filters(const Job *job, Arena *arena, int32_t *is_done) {
    Batch batch = take_batch(job, arena);
    const int64_t channels = job->channels;
    Accumulator sums = take_accumulator(arena, batch.filters, POINTS * channels * job->outputs);
    if (!job->scratch) return;
    memset(batch.filters, 0, sums.size * sizeof(float));
    batch.gradient = &sums;
    over_squares(job, &batch, is_done, batch.zeros, add_to_filters);
    finish_sums(&sums);
    for (int64_t output = 0; output < job->outputs; output += LANES)
        for (int64_t c = 0; c < channels; c++) {
            Vector x[POINTS];
            UNROLLED for (int p = 0; p < POINTS; p++)
                x[p] = *(Vector *)(filters_at(job, &batch, output, p) + c * PANEL);
            transform(filters_out, x);
            for (int lane = 0; lane < LANES; lane++)
                UNROLLED for (int tap = 0; tap < 9; tap++)
                    job->w[((output + lane) * 9 + tap) * channels + c] += x[tap + tap / 3][lane];
        }
}
