/* A matrix product in single precision, as the algorithms see it. Mirrored in calls.py. */

#include "../include/tiles.h"

/* For a large array of a function's own, since a Python thread may have a small stack. */
#define OFF_STACK static _Thread_local _Alignas(64)

typedef struct {
    int64_t m, n, k;
    int64_t is_bfloat16; /* of a and b */
    Matrix a, b;
    Matrix c;      /* with dense rows */
    Matrix addend; /* null, or with dense rows: a bias, or a total, which may be c itself */
    void *gemm;    /* of BLAS, for this precision */
    int (*blas_threads)(void);
} Product;

/* Like `from`, for a or b. */
INLINE Matrix factor_from(const Product *p, Matrix x, int64_t row, int64_t column) {
    const int64_t offset = row * x.row_stride + column * x.column_stride;
    x.data = (const char *)x.data + offset * (p->is_bfloat16 ? 2 : 4);
    return x;
}

/* The product that gives a block of c. */
static Product block_of(const Product *p, int64_t row, int64_t rows, int64_t column,
                        int64_t columns) {
    Product block = *p;
    block.m = least(rows, p->m - row), block.n = least(columns, p->n - column);
    block.a = factor_from(p, p->a, row, 0), block.b = factor_from(p, p->b, 0, column);
    block.c = from(p->c, row, column);
    if (p->addend.data) block.addend = from(p->addend, row, column);
    return block;
}

/* Both have dense rows. */
static void add_block(Matrix to, Matrix x, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i++) {
        float *out = (float *)from(to, i, 0).data;
        const float *row = from(x, i, 0).data;
        _Pragma("omp simd") for (int64_t j = 0; j < columns; j++) out[j] += row[j];
    }
}

/* The size of the fewest equal parts that are at most about `limit` long, in whole steps. */
INLINE int64_t even_part(int64_t size, int64_t limit, int64_t step) {
    return round_up(parts_of(size, parts_of(size, limit)), step);
}
