/* What the kernels in single precision are built from: strided matrices, and the product of a few
   rows with a narrow panel. Each element of it is summed in the order of its terms. */

#include "vectors.h"

enum { TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES };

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

/* Copies the first TILE_COLUMNS of x into a panel, with zeros for any past its `width`. */
INLINE void pack_panel(float *panel, Matrix x, int64_t depth, int64_t width) {
    if (x.column_stride != 1) {
        if (width < TILE_COLUMNS) memset(panel, 0, depth * TILE_COLUMNS * sizeof(float));
        copy_block(panel, TILE_COLUMNS, x, depth, least(TILE_COLUMNS, width));
        return;
    }
    const float *row = x.data;
    for (int64_t k = 0; k < depth; k++, panel += TILE_COLUMNS, row += x.row_stride) {
        if (width >= TILE_COLUMNS) memcpy(panel, row, TILE_COLUMNS * sizeof(float));
        else for (int j = 0; j < TILE_COLUMNS; j++) panel[j] = j < width ? row[j] : 0;
    }
}

/* Copies all of x into panels that follow each other. Where it can, it reads x in order. */
static void pack(float *panels, Matrix x, int64_t depth, int64_t width) {
    const int64_t whole = x.column_stride == 1 ? width / TILE_COLUMNS * TILE_COLUMNS : 0;
    for (int64_t k = 0; whole && k < depth; k++)
        for (int64_t column = 0; column < whole; column += TILE_COLUMNS) {
            __builtin_prefetch(from(x, k + 8, column).data);
            memcpy(panels + column * depth + k * TILE_COLUMNS, from(x, k, column).data,
                   TILE_COLUMNS * sizeof(float));
        }
    for (int64_t column = whole; column < width; column += TILE_COLUMNS)
        pack_panel(panels + column * depth, from(x, 0, column), depth, width - column);
}

/* Sets, or adds to, `rows` by TILE_COLUMNS of c. With a constant `rows` the sums are registers. */
INLINE void multiply_tile(const int rows, Matrix a, const float *b, int64_t b_stride, float *c,
                          int64_t c_stride, int64_t depth, int adds) {
    Vector sums[TILE_ROWS][2];
    UNROLLED for (int i = 0; i < rows; i++) {
        const Vector *out = (Vector *)(c + i * c_stride);
        sums[i][0] = adds ? out[0] : (Vector){0};
        sums[i][1] = adds ? out[1] : (Vector){0};
    }
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
        const Vector *right = (const Vector *)(b + k * b_stride);
        UNROLLED for (int i = 0; i < rows; i++) {
            sums[i][0] += element(a, i, k) * right[0];
            sums[i][1] += element(a, i, k) * right[1];
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        Vector *out = (Vector *)(c + i * c_stride);
        out[0] = sums[i][0];
        out[1] = sums[i][1];
    }
}

/* How many of the rows that are left the next tile takes: 6, 4 or 1. Fewer than 4 would leave the
   multipliers waiting, so 8 are taken as two fours. */
INLINE int tile_rows(int64_t left) { return left >= 6 && left != 8 ? 6 : left >= 4 ? 4 : 1; }

#define FOR_TILE_ROWS(rows, function, ...)            \
    do {                                              \
        if (rows == 6) function(6, __VA_ARGS__);      \
        else if (rows == 4) function(4, __VA_ARGS__); \
        else function(1, __VA_ARGS__);                \
    } while (0)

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
