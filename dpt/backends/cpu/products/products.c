/* Matrix products: which algorithm takes one, and how threads share it. The structures are mirrored
   in calls.py. */

#include "../include/summation.h"
#include "../include/threads.h"
#include "blas.h"
#include "dense.h"
#include "narrow.h"
#include "sparse.h"
#include "thin.h"

enum { PRODUCTS_PER_ELEMENT = 2 * LANES }; /* that take as long as streaming it */

static int64_t cost_of(const Product *p) {
    return p->m * p->n * p->k / PRODUCTS_PER_ELEMENT + (p->m + p->n) * p->k / 2;
}

/* Threads take blocks of c. Each packs its own operands, so the blocks are as square as can be. */

typedef struct {
    const Product *product;
    Side side;
    int64_t rows, columns; /* of a block */
} Grid;

static void multiply_block(const void *job, int64_t item, int64_t thread) {
    const Grid *grid = job;
    const int64_t across = parts_of(grid->product->n, grid->columns);
    const Product p = block_of(grid->product, item / across * grid->rows, grid->rows,
                               item % across * grid->columns, grid->columns);
    if (is_narrow(grid->product)) return multiply_narrow(&p);
    if (grid->side != NEITHER && multiply_skipping(&p, grid->side)) return;
    if (multiply_by_blas(&p)) return;
    if (least(grid->product->m, grid->product->n) > 1 || !multiply_thin(&p)) multiply_dense(&p);
}

static void shallow_product(const Product *p) {
    enum { AMPLE_SIDE = 768 }; /* large enough to halve, so that a slow core holds up less */
    const int64_t threads = threads_for(cost_of(p));
    if (threads == 1 && is_narrow(p)) return multiply_narrow(p);
    int64_t down = 1, across = 1;
    while (threads > 1 && down * across < 8 * threads) {
        const int64_t rows = p->m / down, columns = p->n / across;
        if (down * across % threads == 0 && greatest(rows, columns) < AMPLE_SIDE) break;
        if (rows > columns) down++;
        else across++;
    }
    const Side side = p->addend.data == p->c.data ? NEITHER : sparse_side(p);
    const Grid grid = {p, side, round_up(parts_of(p->m, down), TILE_ROWS),
                       round_up(parts_of(p->n, across), PANEL_WIDTH)};
    const int64_t blocks = parts_of(p->m, grid.rows) * parts_of(p->n, grid.columns);
    for_each_item(multiply_block, &grid, blocks, threads);
}

/* Products with a long inner axis, such as a weight's gradient over many rows. Its halves are
   multiplied apart, a second half into `spare`. */

static Product half_of(const Product *p, int is_second, float *spare) {
    Product half = *p;
    half.k = p->k - p->k / 2;
    if (!is_second) return half;
    half.a = factor_from(p, p->a, 0, half.k), half.b = factor_from(p, p->b, half.k, 0);
    half.k = p->k / 2, half.c = (Matrix){spare, p->n, 1}, half.addend = (Matrix){0};
    return half;
}

static void pairwise_product(const Product *p, float *spare) {
    if (p->k <= DEEPEST_PLAIN_PRODUCT) return shallow_product(p);
    const Product first = half_of(p, 0, spare), second = half_of(p, 1, spare);
    pairwise_product(&first, spare);
    pairwise_product(&second, spare + p->m * p->n);
    add_block(p->c, second.c, p->m, p->n);
}

static void deep_product(const Product *p) {
    if (p->k <= DEEPEST_PLAIN_PRODUCT) return shallow_product(p);
    char *spare = allocate_partials(p->k / DEEPEST_PLAIN_PRODUCT, p->m * p->n * sizeof(float));
    if (!spare) return shallow_product(p);
    pairwise_product(p, (float *)spare);
    free(spare);
}

static void deep_part(const void *parts, int64_t item, int64_t thread) {
    deep_product((const Product *)parts + item);
}

/* If c is too small to share, threads take the first few halvings' parts. The sum is the same. */
static void whole_product(const Product *p) {
    enum { MOST_PARTS = 64, MOST_RESULTS = 64 * 1024 };
    const int64_t size = p->m * p->n, threads = threads_for(cost_of(p));
    int64_t count = 1;
    while (threads > 1 && size <= MOST_RESULTS && count < least(4 * threads, MOST_PARTS) &&
           p->k / count > DEEPEST_PLAIN_PRODUCT)
        count *= 2;
    float *spare = count > 1 ? malloc(count * size * sizeof(float)) : 0;
    if (!spare) return deep_product(p);
    Product parts[MOST_PARTS] = {*p};
    for (int64_t step = count / 2; step; step /= 2)
        for (int64_t i = 0; i < count; i += 2 * step) {
            parts[i + step] = half_of(parts + i, 1, spare + (i + step) * size);
            parts[i] = half_of(parts + i, 0, 0);
        }
    for_each_item(deep_part, parts, count, threads);
    for (int64_t step = 1; step < count; step *= 2)
        for (int64_t i = 0; i < count; i += 2 * step)
            add_block(parts[i].c, parts[i + step].c, p->m, p->n);
    free(spare);
}

/* A batch of products, along two axes. The results follow each other. */

typedef struct {
    Product first;
    int64_t outer, inner;
    int64_t a_strides[2], b_strides[2]; /* in bytes */
} Batch;

static void multiply_entry(const void *job, int64_t item, int64_t thread) {
    const Batch *batch = job;
    const int64_t i = item / batch->inner, j = item % batch->inner;
    Product p = batch->first;
    p.a.data = (const char *)p.a.data + i * batch->a_strides[0] + j * batch->a_strides[1];
    p.b.data = (const char *)p.b.data + i * batch->b_strides[0] + j * batch->b_strides[1];
    p.c = from(p.c, item * p.m, 0);
    whole_product(&p);
}

void dpt_product(const Batch *batch) {
    const int64_t count = batch->outer * batch->inner;
    const int64_t threads = threads_for(count * cost_of(&batch->first));
    for_each_item(multiply_entry, batch, count, count < threads ? 1 : threads);
}

/* A product that a scan repeats with the same b, which is therefore packed only once. A panel stays
   in the cache for all the rows. */

typedef struct {
    Product product;
    float *panels; /* room for b, with its rows padded to whole vectors */
    int64_t goes_back;
} PackedProduct;

INLINE float *panel_at(const PackedProduct *packed, int64_t top, int64_t column) {
    const int64_t width = round_up(least(PANEL_WIDTH, packed->product.n - column), LANES);
    return packed->panels + column * packed->product.k + top * width;
}

static void pack_column(const void *job, int64_t item, int64_t thread) {
    const Product *p = job;
    const int64_t column = item * PANEL_WIDTH, depth = block_depth(p);
    for (int64_t top = 0; top < p->k; top += depth)
        pack_panels(p, panel_at(job, top, column), factor_from(p, p->b, top, column),
                    least(depth, p->k - top), least(PANEL_WIDTH, p->n - column));
}

static void multiply_column(const void *job, int64_t item, int64_t thread) {
    const Product *p = job;
    if (((const PackedProduct *)job)->goes_back) item = (p->n - 1) / PANEL_WIDTH - item;
    const int64_t column = item * PANEL_WIDTH, depth = block_depth(p);
    for (int64_t top = 0; top < p->k; top += depth) {
        Block block = block_at(p, top, depth, column, PANEL_WIDTH);
        block.is_distant = 0;
        block.panels = panel_at(job, top, column);
        by_rows(p, factor_from(p, p->a, 0, top), &block);
    }
}

static void for_each_column(Work *work, const PackedProduct *packed) {
    const Product *p = &packed->product;
    for_each_item(work, packed, parts_of(p->n, PANEL_WIDTH), threads_for(cost_of(p)));
}

void dpt_pack(const PackedProduct *packed) { for_each_column(pack_column, packed); }

/* One thread takes the panels to and fro, and so begins with those that are still in its cache. */
void dpt_packed_product(PackedProduct *packed) {
    packed->goes_back = !packed->goes_back && threads_for(cost_of(&packed->product)) == 1;
    for_each_column(multiply_column, packed);
}
