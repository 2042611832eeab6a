/* The products that go to the BLAS inside NumPy, whose integers have 64 bits. */

#include "product.h"

enum { ROW_MAJOR = 101, AS_STORED = 111, TRANSPOSED = 112 };

/* How far apart its dense rows or columns lie, or 0 if BLAS cannot take it. */
INLINE int64_t leading_stride(Matrix x, int64_t rows, int64_t columns) {
    if (x.column_stride == 1) return x.row_stride >= columns ? x.row_stride : 0;
    return x.row_stride == 1 && x.column_stride >= rows ? x.column_stride : 0;
}

#define ORIENTATION(x) (x.column_stride == 1 ? AS_STORED : TRANSPOSED)
#define GEMM(T, p, adds)                                                                         \
    ((void (*)(int, int, int, int64_t, int64_t, int64_t, T, const void *, int64_t, const void *, \
               int64_t, T, const void *, int64_t))p->gemm)(                                      \
        ROW_MAJOR, ORIENTATION(p->a), ORIENTATION(p->b), p->m, p->n, p->k, 1, p->a.data,         \
        leading_stride(p->a, p->m, p->k), p->b.data, leading_stride(p->b, p->k, p->n), adds,     \
        p->c.data, p->c.row_stride)

/* With fewer than 16 lanes, its assembly is faster than dense.h on a wide layer. Its own threads
   would spin beside the pool's, so it is used only where it has none. Returns whether it was. */
static int multiply_by_blas(const Product *p) {
    enum { NARROW_WEIGHTS = 128 * 1024, FEW = 64 };
    const int64_t weights = p->n * (p->a.column_stride == 1 ? p->k : p->m);
    if (LANES == 16 || p->is_bfloat16 || weights <= NARROW_WEIGHTS) return 0;
    if (least(p->k, least(p->m, p->n)) < FEW || p->blas_threads() > 1) return 0;
    if (!leading_stride(p->a, p->m, p->k) || !leading_stride(p->b, p->k, p->n)) return 0;
    const int is_in_place = p->addend.data == p->c.data;
    GEMM(float, p, is_in_place);
    if (p->addend.data && !is_in_place) add_block(p->c, p->addend, p->m, p->n);
    return 1;
}

void dpt_double_product(const Product *p) { GEMM(double, p, 0); }
