/* What Winograd's algorithms share: the results are cut into squares, and a batch of those, from
   any images, has its pixels transformed. Each point of a square is then a matrix product. */

#include "implicit_gemm.h"
#include "winograd_transforms.h"

#define ALL_POINTS _Pragma("GCC unroll 36")

enum { MOST_SQUARES = 144 };

static int suits_winograd(const Job *job) {
    const Axis a = job->down, b = job->across;
    return a.window == 3 && b.window == 3 && a.stride * b.stride * a.dilation * b.dilation == 1 &&
           job->groups == 1 && least(job->channels, job->outputs) >= 16 &&
           job->channels % 8 == 0 && job->outputs % 8 == 0 && least(a.count, b.count) > 1;
}

typedef struct {
    Job job;
    int64_t side, down, across; /* a square's results, and an image's squares, along an axis */
    int64_t size, count;        /* of a batch, and how many there are */
    int64_t block;              /* of channels, that one product takes */
    /* Transformed. A line to spare after each point keeps them in different sets of the cache. */
    Buffers pixels;  /* [block, point, square, channel] */
    Buffers results; /* [point, square, output], for one panel */
    Buffers filters; /* [point, channel, output], for one panel and one block */
    int64_t pixels_step, results_step, filters_step;
    const float *zeros;
    int32_t *ones, *by_block, *by_panel; /* their multiples */
} Batches;

INLINE int64_t square_count(const Batches *batches, int64_t images) {
    return images * batches->down * batches->across;
}

static Batches take_batches(const Job *job, Arena *arena, int64_t side, int64_t most_squares,
                            int64_t block) {
    Batches b = {*job, side, parts_of(job->down.count, side), parts_of(job->across.count, side)};
    const int64_t points = (side + 2) * (side + 2), squares = square_count(&b, job->most_images);
    b.size =
        least(round_up(parts_of(squares, parts_of(squares, most_squares)), TILE_ROWS), squares);
    b.count = parts_of(square_count(&b, job->images), b.size);
    b.block = least(block, round_up(job->channels, LANES));
    b.pixels_step = b.size * b.block + LINE, b.results_step = b.size * PANEL + LINE;
    b.filters_step = b.block * PANEL + LINE;
    b.pixels = take_buffers(job, arena, parts_of(job->channels, b.block) * points * b.pixels_step);
    b.results = take_buffers(job, arena, points * b.results_step);
    b.filters = take_buffers(job, arena, points * b.filters_step);
    b.zeros = (float *)take_multiples(job, arena, greatest(job->channels, job->outputs), 0);
    b.ones = take_multiples(job, arena, b.block, 1);
    b.by_block = take_multiples(job, arena, b.size, b.block);
    b.by_panel = take_multiples(job, arena, greatest(b.size, b.block), PANEL);
    return b;
}

typedef struct {
    int64_t image, row, column;
} Square;

static Square square_at(const Batches *batches, int64_t index) {
    const int64_t line = index / batches->across;
    return (Square){line / batches->down, line % batches->down * batches->side,
                    index % batches->across * batches->side};
}

INLINE Range squares_in(const Batches *batches, int64_t batch) {
    const int64_t all = square_count(batches, batches->job.images);
    return (Range){least(batch * batches->size, all), least((batch + 1) * batches->size, all)};
}

/* About the lines of the images, or of the results, that a batch covers. */
static Span lines_of(const Batches *batches, int64_t batch, int of_results) {
    const Job *job = &batches->job;
    const Range squares = squares_in(batches, batch);
    if (squares.start == squares.stop) return (Span){0};
    const Square first = square_at(batches, squares.start);
    const Square last = square_at(batches, squares.stop - 1);
    const int64_t height = of_results ? job->down.count : job->down.size;
    const int64_t line =
        of_results ? job->across.count * job->outputs : job->across.size * job->channels;
    const float *data = of_results ? job->y : job->x;
    const int64_t bottom = least(last.row + batches->side + !of_results, height);
    return (Span){data + (first.image * height + least(first.row, height)) * line,
                  data + (last.image * height + bottom) * line};
}

/* Where a result of a square lies, or null if that is outside the image. */
INLINE float *result_at(const Job *job, Square square, int i, int j) {
    const int64_t v = square.row + i, u = square.column + j;
    if (v >= job->down.count || u >= job->across.count) return 0;
    return results_of(job, square.image) + (v * job->across.count + u) * job->outputs;
}

INLINE void transform_pixels(const int side, Transform *along, const Batches *batches,
                             Square square, float *to) {
    const Job *job = &batches->job;
    const Axis down = job->down, across = job->across;
    const int64_t channels = job->channels, block = batches->block, step = batches->pixels_step;
    const int points = side * side;
    const float *pixels[36];
    for (int i = 0; i < side; i++)
        for (int j = 0; j < side; j++) {
            const int64_t v = square.row + i - down.before, u = square.column + j - across.before;
            const int is_inside = v >= 0 && v < down.size && u >= 0 && u < across.size;
            pixels[i * side + j] =
                is_inside ? image_of(job, square.image) + (v * across.size + u) * channels
                          : batches->zeros;
        }
    for (int64_t first = 0; first < channels; first += block, to += points * step)
        for (int64_t c = first; c < least(first + block, channels); c += LANES) {
            const int lanes = lanes_for(channels - c);
            Vector x[36];
            ALL_POINTS for (int p = 0; p < points; p++) x[p] = load_first(pixels[p] + c, lanes);
            transform(along, x, side, side, side);
            float *point = to + c - first;
            ALL_POINTS for (int p = 0; p < points; p++, point += step) *(Vector *)point = x[p];
        }
}

/* Lists a batch's squares, transforms their pixels, and returns how many they are. */
INLINE int64_t read_batch(const int side, Transform *along, const Batches *batches, int64_t batch,
                          Square *squares, int64_t thread) {
    const Range range = squares_in(batches, batch);
    float *pixels = buffer_of(batches->pixels, thread);
    for (int64_t i = 0; i < range.stop - range.start; i++) {
        squares[i] = square_at(batches, range.start + i);
        transform_pixels(side, along, batches, squares[i], pixels + i * batches->block);
    }
    return range.stop - range.start;
}

/* Asks for a share of the filters of some outputs and channels, of which one or the other lie side
   by side. */
static void want_filters(Wanted *wanted, const float *w, int64_t row_stride, int64_t rows,
                         int64_t filters, int64_t index, int64_t count) {
    const Range own = range_of(rows, 1, index, count);
    for (int64_t row = own.start; row < own.stop; row++)
        want(wanted, span_of(w + row * row_stride, 9 * filters));
}
