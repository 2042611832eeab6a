/* Transposes elements of 4 bytes, of any type, a square of vectors at a time. */

#include "../include/vectors.h"

/* The sizes are those of the target, and strides count elements. */
static void transpose_plane(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                            int64_t rows, int64_t columns) {
    const int64_t whole_rows = rows / LANES * LANES, whole_columns = columns / LANES * LANES;
    for (int64_t j = 0; j < whole_columns; j += LANES)
        for (int64_t i = 0; i < whole_rows; i += LANES)
            transpose_square(to + i * to_stride + j, to_stride, from + j * from_stride + i,
                             from_stride);
    for (int64_t j = whole_rows < rows ? 0 : whole_columns; j < columns; j++)
        for (int64_t i = j < whole_columns ? whole_rows : 0; i < rows; i++)
            memcpy(to + i * to_stride + j, from + j * from_stride + i, 4);
}
