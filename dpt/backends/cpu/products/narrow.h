/* Products with so few columns that they are all overhead to dense.h. Each sum has the order that
   it would have there. */

#include "dense.h"

enum { NARROW_ROWS = 8, SHALLOW = 32 };

INLINE int is_narrow(const Product *p) {
    if (p->is_bfloat16 || p->n > LINE || least(p->m, p->n) == 1) return 0;
    return p->k <= SHALLOW || p->m <= NARROW_ROWS;
}

/* One vector's worth of columns, over some of the inner axis. */
typedef struct {
    Matrix a, c, addend;
    const Vector *b;
    int64_t depth;
    int lanes, adds;
} Strip;

INLINE void narrow_tile(const int rows, Strip s, int64_t row) {
    Vector sums[NARROW_ROWS];
    UNROLLED for (int i = 0; i < rows; i++) sums[i] = (Vector){0};
    Matrix a = from(s.a, row, 0);
    for (int64_t k = 0; k < s.depth; k++, a = from(a, 0, 1))
        UNROLLED for (int i = 0; i < rows; i++) sums[i] += element(a, i, 0) * s.b[k];
    if (s.adds)
        UNROLLED for (int i = 0; i < rows; i++)
            sums[i] += load_first(from(s.c, row + i, 0).data, s.lanes);
    if (s.addend.data)
        UNROLLED for (int i = 0; i < rows; i++)
            sums[i] += load_first(from(s.addend, row + i, 0).data, s.lanes);
    UNROLLED for (int i = 0; i < rows; i++)
        store_first((float *)from(s.c, row + i, 0).data, sums[i], s.lanes);
}

OUTLINED void multiply_narrow(const Product *p) {
    _Alignas(64) Vector panel[DEEPEST];
    const int64_t m = p->m, depth = p->k <= SHALLOW ? p->k : block_depth(p);
    const int is_in_place = p->addend.data == p->c.data;
    for (int64_t column = 0; column < p->n; column += LANES)
        for (int64_t top = 0; top < p->k; top += depth) {
            Strip s = {from(p->a, 0, top), from(p->c, 0, column), .b = panel};
            s.depth = least(depth, p->k - top), s.lanes = least(LANES, p->n - column);
            s.adds = top > 0 || is_in_place;
            if (top + depth >= p->k && p->addend.data && !is_in_place)
                s.addend = from(p->addend, 0, column);
            const Matrix b = from(p->b, top, column);
            if (b.column_stride == 1) {
                for (int64_t k = 0; k < s.depth; k++)
                    panel[k] = load_first(from(b, k, 0).data, s.lanes);
            } else {
                if (s.lanes < LANES) memset(panel, 0, s.depth * sizeof *panel);
                copy_block((float *)panel, LANES, b, s.depth, s.lanes);
            }
            int64_t row = 0;
            for (; row + NARROW_ROWS <= m; row += NARROW_ROWS) narrow_tile(NARROW_ROWS, s, row);
            if (m & 4) narrow_tile(4, s, row), row += 4;
            if (m & 2) narrow_tile(2, s, row), row += 2;
            if (m & 1) narrow_tile(1, s, row);
        }
}
