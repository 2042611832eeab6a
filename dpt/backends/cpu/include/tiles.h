/* What the kernels in single precision are built from: strided matrices, and ways to copy and fetch
   them. */

#include "vectors.h"

enum { TILE_ROWS = 6 };

typedef struct {
    const void *data;
    int64_t row_stride, column_stride; /* in elements */
} Matrix;

INLINE float element(Matrix x, int64_t row, int64_t column) {
    return ((const float *)x.data)[row * x.row_stride + column * x.column_stride];
}

INLINE Matrix from(Matrix x, int64_t row, int64_t column) {
    x.data = (const float *)x.data + row * x.row_stride + column * x.column_stride;
    return x;
}

INLINE Matrix transposed(Matrix x) { return (Matrix){x.data, x.column_stride, x.row_stride}; }

static inline int is_finite(const float *x, int64_t count) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t exponent = ((const uint32_t *)x)[i] & 0x7F800000;
        largest = exponent > largest ? exponent : largest;
    }
    return largest != 0x7F800000;
}

/* Copies a block into rows that are `stride` apart. */
OUTLINED void copy_block(float *to, int64_t stride, Matrix x, int64_t rows, int64_t columns) {
    const int64_t whole_columns = columns / LANES * LANES, rest = columns - whole_columns;
    if (x.column_stride == 1) {
        for (int64_t i = 0; i < rows; i++, to += stride) {
            const float *row = from(x, i, 0).data;
            for (int64_t j = 0; j < whole_columns; j += LANES)
                *(Vector *)(to + j) = *(const Vector *)(row + j);
            if (rest) store_first(to + whole_columns, load_first(row + whole_columns, rest), rest);
        }
        return;
    }
    const int has_squares = x.row_stride == 1 && rows >= LANES && columns >= LANES;
    for (int64_t j = 0; has_squares && j < columns; j += LANES)
        for (int64_t i = 0; i < rows; i += LANES) { /* the last squares overlap their neighbours */
            const int64_t top = least(i, rows - LANES), left = least(j, columns - LANES);
            transpose_square(to + top * stride + left, stride, from(x, top, left).data,
                             x.column_stride);
        }
    for (int64_t i = 0; !has_squares && i < rows; i++)
        for (int64_t j = 0; j < columns; j++) to[i * stride + j] = element(x, i, j);
}

/* Part of an operand that is soon needed. Each tile asks for a share of it, so that the wait for
   memory overlaps the arithmetic. */
typedef struct {
    const float *run; /* of elements that lie side by side */
    int64_t runs, stride, length, position, share;
} Upcoming;

INLINE Upcoming upcoming(Matrix x, int64_t rows, int64_t columns, int64_t tiles) {
    if (rows <= 0 || columns <= 0) return (Upcoming){0};
    const int64_t share = rows * columns / LINE / tiles + 1;
    if (x.column_stride == 1) return (Upcoming){x.data, rows, x.row_stride, columns, 0, share};
    return (Upcoming){x.data, columns, x.column_stride, rows, 0, share};
}

/* There must be runs left. */
INLINE const float *next_line(Upcoming *u) {
    const float *line = u->run + u->position;
    if ((u->position += LINE) >= u->length) u->run += u->stride, u->runs--, u->position = 0;
    return line;
}

INLINE void fetch_share(Upcoming *upcoming) {
    Upcoming u = *upcoming;
    for (int64_t i = 0; i < u.share && u.runs; i++) __builtin_prefetch(next_line(&u), 0, 2);
    *upcoming = u;
}
