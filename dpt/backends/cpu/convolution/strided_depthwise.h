/* Depthwise 3 x 3 windows with a stride use each pixel too seldom for a padded copy to pay. So they
   are read in place and in the order of memory, through a pointer for each tap. One in the padding
   points at zeros. */

#include "bands.h"

INLINE int is_read_in_place(const Job *job) {
    return job->down.stride * job->across.stride >= 4 && job->channels % LANES == 0 &&
           job->down.window == 3 && job->across.window == 3;
}

/* Weighs a window into `y`, or else adds its terms to the gradient of the filters, given that of
   `y`. Filters are [tap, channel]. */
INLINE void visit_window(const Job *job, const float *zeros, const float *image, int64_t row,
                         int64_t column, float *filters, float *y, const int is_gradient) {
    const Axis down = job->down, across = job->across;
    const int64_t channels = job->channels;
    const float *pixels[3 * 3];
    UNROLLED for (int k = 0; k < 3 * 3; k++) {
        const uint64_t v = row * down.stride - down.before + k / 3 * down.dilation;
        const uint64_t u = column * across.stride - across.before + k % 3 * across.dilation;
        const int is_inside = v < (uint64_t)down.size && u < (uint64_t)across.size;
        pixels[k] = is_inside ? image + (v * across.size + u) * channels : zeros;
    }
    for (int64_t c = 0; c < channels; c += LANES) {
        Vector result = is_gradient ? *(const Vector *)(y + c) : (Vector){0};
        float *filter = filters + c;
        UNROLLED for (int k = 0; k < 3 * 3; k++, filter += channels) {
            const Vector pixel = *(const Vector *)(pixels[k] + c);
            if (is_gradient) *(Vector *)filter += result * pixel;
            else result += *(const Vector *)filter * pixel;
        }
        if (!is_gradient) *(Vector *)(y + c) = result;
    }
}

/* `sums` is null, or holds the gradient of the filters. */
INLINE void visit_band(const Job *given, const float *zeros, Band band, float *filters,
                       Accumulator *sums) {
    const Job job = *given; /* which no store can change */
    float *y = (float *)results_in(&job, band).start;
    for (int64_t n = band.image; n < band.image + band.images; n++)
        for (int64_t row = band.row; row < band.row + band.rows; row++)
            for (int64_t column = 0; column < job.across.count; column++, y += job.channels) {
                if (sums) expect_terms(sums, 1);
                visit_window(&job, zeros, image_of(&job, n), row, column, filters, y, sums != 0);
            }
}
