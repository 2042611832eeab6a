/* A band is as many windows as have their pixels in the second-level cache at once: those of a few
   small images, or some rows of a large one. If there is padding, it is read from a copy. */

#include "prefetch.h"
#include "scratch.h"

enum { BAND_ELEMENTS = 64 * 1024 }; /* of pixels and results together */
enum { MOST_BAND_ELEMENTS = 16 * BAND_ELEMENTS }; /* of several images with few windows */
enum { FETCH_SPAN = 4 * LINE };

typedef struct {
    int64_t images, rows; /* the most in a band */
    int64_t height, width, pitch; /* an image's lines, their pixels, and a pixel's floats */
    int64_t is_copied;
    Buffers copies;
    int32_t *windows; /* the offset of each */
} Bands;

typedef struct {
    int64_t image, images, row, rows;
} Band;

/* How far so many windows reach. */
INLINE int64_t reach(Axis axis, int64_t windows) {
    return (windows - 1) * axis.stride + (axis.window - 1) * axis.dilation + 1;
}

INLINE int is_padded(const Job *job) {
    const Axis a = job->down, b = job->across;
    return a.before || b.before || reach(a, a.count) > a.size || reach(b, b.count) > b.size;
}

/* Pixels that lie a power of two apart would push one another out of the cache. */
INLINE int64_t spread_pitch(int64_t channels) {
    return channels % 128 ? channels : channels + LINE;
}

typedef struct {
    int64_t pitch;         /* of the copy, or 0 to work on the images where they lie */
    int64_t least_windows; /* that a band should have, if it is to be worth its filters */
    int holds_images;      /* all of an image's bands are in one copy, to be added to in turn */
} Banding;

/* An image's rows are divided alike in any shard. */
static Bands take_bands(const Job *job, Arena *arena, Banding how) {
    const Axis down = job->down, across = job->across;
    const int64_t each = across.stride * down.stride * job->channels + job->outputs;
    const int64_t windows = greatest(BAND_ELEMENTS / each, how.least_windows);
    const int64_t rows = greatest(windows / across.count, 1);
    Bands bands = {1, parts_of(down.count, parts_of(down.count, rows)), down.size, across.size,
                   job->channels, how.pitch != 0};
    if (bands.is_copied) {
        bands.height = reach(down, how.holds_images ? down.count : bands.rows);
        bands.width = reach(across, across.count), bands.pitch = how.pitch;
        if (how.holds_images) {
            bands.height = greatest(bands.height, down.before + down.size);
            bands.width = greatest(bands.width, across.before + across.size);
        }
    }
    const int64_t line = bands.width * bands.pitch;
    const int64_t image = bands.height * line + window_count(job) * job->outputs;
    const int64_t images = least(parts_of(rows, down.count), MOST_BAND_ELEMENTS / image);
    if (images > 1) {
        const int64_t count = round_up(parts_of(job->most_images, images), job->most_threads);
        bands.images = parts_of(job->most_images, count);
    }
    const int64_t copied = bands.is_copied ? bands.images * bands.height * line : 0;
    bands.copies = take_buffers(job, arena, copied + LANES); /* for a vector at the last pixel */
    int32_t *window = bands.windows = take(arena, bands.images * bands.rows * across.count);
    for (int64_t n = 0; job->scratch && n < bands.images; n++)
        for (int64_t i = 0; i < bands.rows; i++)
            for (int64_t j = 0; j < across.count; j++)
                *window++ =
                    (n * bands.height + i * down.stride) * line + j * across.stride * bands.pitch;
    return bands;
}

INLINE int64_t bands_down(const Job *job, const Bands *bands) {
    return parts_of(job->down.count, bands->rows);
}

INLINE int64_t band_count(const Job *job, const Bands *bands) {
    return parts_of(job->images, bands->images) * bands_down(job, bands);
}

INLINE int64_t most_windows(const Job *job, const Bands *bands) {
    return bands->images * bands->rows * job->across.count;
}

/* Past the last, it has no images. */
static Band band_at(const Job *job, const Bands *bands, int64_t index) {
    const int64_t image = index / bands_down(job, bands) * bands->images;
    const int64_t row = index % bands_down(job, bands) * bands->rows;
    return (Band){image, greatest(least(bands->images, job->images - image), 0), row,
                  least(bands->rows, job->down.count - row)};
}

INLINE int64_t windows_in(const Job *job, Band band) {
    return band.images * band.rows * job->across.count;
}

/* The band to fetch during that one. It has no images if it would not stay in the cache. */
static Band band_after(const Job *job, const Bands *bands, int64_t index) {
    Band next = band_at(job, bands, index + 1);
    if (windows_in(job, next) * (job->channels + job->outputs) > 3 * BAND_ELEMENTS) next.images = 0;
    return next;
}

INLINE int64_t tap_offset(const Job *job, const Bands *bands, int64_t tap) {
    const int64_t i = tap / job->across.window, j = tap % job->across.window;
    return (i * job->down.dilation * bands->width + j * job->across.dilation) * bands->pitch;
}

static Span pixels_of(const Job *job, Band band) {
    const Axis down = job->down;
    const int64_t top = band.row * down.stride - down.before;
    const int64_t line = job->across.size * job->channels;
    const int64_t bottom = least(top + reach(down, band.rows), down.size);
    const int64_t start = greatest(top, 0), stop = (band.images - 1) * down.size + bottom;
    return span_of(image_of(job, band.image) + start * line, greatest(stop - start, 0) * line);
}

INLINE Span results_in(const Job *job, Band band) {
    return span_of(results_of(job, band.image) + band.row * job->across.count * job->outputs,
                   windows_in(job, band) * job->outputs);
}

/* It fetches once for each FETCH_SPAN floats, so memory is kept busy meanwhile. */
static void copy_pixels(float *to, int64_t to_pitch, const float *from, int64_t from_pitch,
                        int64_t count, int64_t channels, Wanted *wanted) {
    if (to_pitch == from_pitch) channels *= count, count = 1;
    for (; count; count--, to += to_pitch, from += from_pitch) {
        int64_t c = 0;
        for (; c + FETCH_SPAN <= channels; c += FETCH_SPAN) {
            fetch(wanted);
            UNROLLED for (int k = 0; k < FETCH_SPAN; k += LANES)
                *(Vector *)(to + c + k) = *(const Vector *)(from + c + k);
        }
        for (; c < channels; c += LANES) {
            const int lanes = least(LANES, channels - c);
            store_first(to + c, load_first(from + c, lanes), lanes);
        }
    }
}

/* Returns where its first window starts. If it is copied, `upcoming` is fetched meanwhile. */
static const float *read_band(const Job *job, const Bands *bands, Band band, Span upcoming,
                              int64_t thread) {
    const Axis down = job->down, across = job->across;
    const int64_t channels = job->channels, pitch = bands->pitch, width = bands->width;
    const int64_t top = band.row * down.stride - down.before;
    if (!bands->is_copied) return image_of(job, band.image) + top * width * pitch;
    float *copy = buffer_of(bands->copies, thread);
    const int64_t left = least(greatest(across.before, 0), width);
    const int64_t right = least(greatest(across.before + across.size, left), width);
    Wanted wanted;
    want_nothing(&wanted), want(&wanted, upcoming);
    pace(&wanted, band.images * reach(down, band.rows) * across.size * channels / FETCH_SPAN);
    for (int64_t n = 0; n < band.images; n++)
        for (int64_t i = 0; i < reach(down, band.rows); i++) {
            float *line = copy + (n * bands->height + i) * width * pitch;
            const int64_t stop = top + i >= 0 && top + i < down.size ? right : left;
            const int64_t first = (top + i) * across.size + left - across.before;
            memset(line, 0, left * pitch * sizeof(float));
            if (stop > left)
                copy_pixels(line + left * pitch, pitch,
                            image_of(job, band.image + n) + first * channels, channels, stop - left,
                            channels, &wanted);
            memset(line + stop * pitch, 0, (width - stop) * pitch * sizeof(float));
        }
    return copy;
}

/* For bands that hold images: where the gradient of this band's images is put together... */
INLINE float *open_images(const Job *job, const Bands *bands, Band band, int64_t thread,
                          int clears) {
    float *data = bands->is_copied ? buffer_of(bands->copies, thread) : image_of(job, band.image);
    const int64_t size = band.images * bands->height * bands->width * bands->pitch;
    return clears ? memset(data, 0, size * sizeof(float)) : data;
}

/* ...and its way to the job's own. */
OUTLINED void close_images(const Job *job, const Bands *bands, Band band, const float *data) {
    const Axis down = job->down, across = job->across;
    Wanted nothing = {0};
    for (int64_t n = 0; bands->is_copied && n < band.images; n++)
        for (int64_t i = 0; i < down.size; i++) {
            const int64_t pixel =
                (n * bands->height + down.before + i) * bands->width + across.before;
            copy_pixels(image_of(job, band.image + n) + i * across.size * job->channels,
                        job->channels, data + pixel * bands->pitch, bands->pitch, across.size,
                        job->channels, &nothing);
        }
}
