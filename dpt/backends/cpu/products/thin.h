/* Products with a single row or column, as when a text is generated. They go at the pace of memory,
   so the matrix is read once, in the order in which it lies. */

#include "product.h"

/* y = x w, where x and y are strided vectors, and w has dense rows or dense columns. */
typedef struct {
    Matrix x, w, y, addend;
    int64_t depth, width;
} VectorProduct;

enum { THIN_RUN = 4, THIN_WIDTH = 2048, THIN_DEPTH = 256 };

INLINE void put_result(const VectorProduct *v, int64_t j, float sum) {
    if (v->addend.data) sum += element(v->addend, 0, j);
    *(float *)from(v->y, 0, j).data = sum;
}

static void add_rows(const VectorProduct *v, int64_t left, int64_t width) {
    _Alignas(64) float sums[THIN_WIDTH], totals[THIN_WIDTH];
    memset(totals, 0, width * sizeof(float));
    for (int64_t top = 0; top < v->depth; top += THIN_DEPTH) {
        const int64_t end = least(top + THIN_DEPTH, v->depth), stride = v->w.row_stride;
        memset(sums, 0, width * sizeof(float));
        for (int64_t k = top; k < end;) {
            const float *w = from(v->w, k, left).data;
            float x[THIN_RUN];
            if (k + THIN_RUN > end) {
                x[0] = element(v->x, 0, k++);
                _Pragma("omp simd") for (int64_t j = 0; j < width; j++) sums[j] += x[0] * w[j];
                continue;
            }
            UNROLLED for (int i = 0; i < THIN_RUN; i++) x[i] = element(v->x, 0, k++);
            _Pragma("omp simd") for (int64_t j = 0; j < width; j++)
                sums[j] = sums[j] + x[0] * w[j] + x[1] * w[stride + j] + x[2] * w[2 * stride + j] +
                          x[3] * w[3 * stride + j];
        }
        _Pragma("omp simd") for (int64_t j = 0; j < width; j++) totals[j] += sums[j];
    }
    for (int64_t j = 0; j < width; j++) put_result(v, left + j, totals[j]);
}

static void dot_columns(const VectorProduct *v) {
    const float *x = v->x.data;
    for (int64_t j = 0; j < v->width; j += THIN_RUN) {
        const float *w[THIN_RUN];
        Vector sums[THIN_RUN] = {0};
        UNROLLED for (int i = 0; i < THIN_RUN; i++)
            w[i] = from(v->w, 0, least(j + i, v->width - 1)).data;
        int64_t k = 0;
        for (; k + LANES <= v->depth; k += LANES)
            UNROLLED for (int i = 0; i < THIN_RUN; i++)
                sums[i] += *(const Vector *)(x + k) * *(const Vector *)(w[i] + k);
        UNROLLED for (int i = 0; i < THIN_RUN; i++) {
            sums[i] += load_first(x + k, v->depth - k) * load_first(w[i] + k, v->depth - k);
            if (j + i < v->width) put_result(v, j + i, sum_of_lanes(sums[i]));
        }
    }
}

/* Returns whether the product was of this kind. */
static int multiply_thin(const Product *p) {
    if (p->is_bfloat16 || least(p->m, p->n) > 1) return 0;
    const VectorProduct v =
        p->m == 1 ? (VectorProduct){p->a, p->b, p->c, p->addend, p->k, p->n}
                  : (VectorProduct){transposed(p->b), transposed(p->a), transposed(p->c),
                                    transposed(p->addend), p->k, p->m};
    if (v.w.row_stride == 1 && v.x.column_stride == 1 && v.depth >= LANES) dot_columns(&v);
    else if (v.w.column_stride != 1) return 0;
    else for (int64_t j = 0; j < v.width; j += THIN_WIDTH) add_rows(&v, j, least(THIN_WIDTH, v.width - j));
    return 1;
}
