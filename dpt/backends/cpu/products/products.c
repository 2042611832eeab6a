/* Matrix products. BLAS does them, except for three kinds in single precision at which it is slow.
   The exceptions are tuned for, and limited to, AVX2. Product is mirrored in calls.py. */

#include <stdlib.h>

#include "../include/summation.h"
#include "../include/tiles.h"

typedef struct {
    void *gemm; /* cblas_sgemm or cblas_dgemm, with 64-bit integers */
    void *gemv; /* cblas_sgemv, likewise */
    int (*blas_threads)(void);
    int64_t is_double, m, n, k;
    Matrix a, b; /* one stride of each is 1 */
    void *c; /* dense, m by n */
} Product;

#if defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
#define HAS_OWN_PRODUCTS

/* Small products. With a few dozen rows BLAS spends a third of its time rearranging the operands.
   Here they are read where they lie, a block of b that fits the first-level cache at a time. */

enum { BLOCK_ELEMENTS = 4096 };

INLINE void small_tiles(const int rows, Matrix a, const float *b, float *c, int64_t n,
                        int64_t depth, int is_first, const float *upcoming) {
    for (int64_t column = 0; column < n; column += TILE_COLUMNS) {
        UNROLLED for (int i = 0; i < rows; i++) {
            __builtin_prefetch(c + (i + rows) * n + column, 1);
            __builtin_prefetch(upcoming + i * n + column);
            __builtin_prefetch(from(a, i, depth + column / 4).data);
        }
        multiply_tile(rows, a, b + column, n, c + column, n, depth, !is_first);
    }
}

static int small_product(const Product *p) {
    const int64_t m = p->m, n = p->n;
    if (p->b.column_stride != 1 || n % TILE_COLUMNS || n > 128 || least(m, p->k) > 64) return 0;
    if (m * n * p->k > 1 << 23 && p->blas_threads() > 1) return 0;
    const int64_t block = BLOCK_ELEMENTS / n;
    for (int64_t k = 0; k < p->k; k += block) {
        const float *b = (const float *)p->b.data + k * n;
        const int64_t depth = least(block, p->k - k);
        for (int64_t row = 0, rows; row < m; row += rows) {
            const Matrix a = from(p->a, row, k);
            const float *upcoming = b + (block + least(row, block)) * n;
            float *c = (float *)p->c + row * n;
            rows = tile_rows(m - row);
            FOR_TILE_ROWS(rows, small_tiles, a, b, c, n, depth, k == 0, upcoming);
        }
    }
    return 1;
}

/* Products with many zeros. About half of what a ReLU gives is zero, and so is half of the gradient
   that it passes back. Listing the other elements and skipping the rest saves that much arithmetic.
   Each listed element multiplies one row of a panel of the dense operand, held in the cache. */

#include "../include/nonzeros.h"

enum { VECTORS = 8, PANEL_WIDTH = VECTORS * LANES, PANEL_DEPTH = 112, STRIP_ROWS = 512 };
enum { SAMPLES = 512, MOST_NONZERO_SAMPLES = SAMPLES * 6 / 10, SMALLEST_SIDE = 128 };

typedef struct {
    float *values;
    uint8_t *depths; /* of each value, within its panel */
    uint8_t *counts; /* of the values for each panel depth and row */
} Listing;

static int nonzero_samples(Matrix x, int64_t rows, int64_t columns) {
    int count = 0;
    for (uint32_t i = 0; i < SAMPLES; i++) /* the golden ratio spreads them over the columns */
        count += element(x, i * rows / SAMPLES, (i * 2654435769u * (uint64_t)columns) >> 32) != 0;
    return count;
}

static void list_nonzeros(Matrix x, int64_t rows, int64_t depth, Listing listing) {
    enum { GROUP = 32 };
    _Alignas(64) float group[GROUP][PANEL_DEPTH];
    for (int64_t top = 0; top < depth; top += PANEL_DEPTH) {
        const int64_t length = least(PANEL_DEPTH, depth - top);
        if (length < PANEL_DEPTH) memset(group, 0, sizeof group);
        for (int64_t row = 0; row < rows; row++) {
            const int64_t members = least(GROUP, rows - row);
            if (row % GROUP == 0)
                copy_block(*group, PANEL_DEPTH, from(x, row, top), members, length);
            int64_t count = 0;
            for (int64_t k = 0; k < length; k += LANES) {
                const __m256 values = _mm256_load_ps(&group[row % GROUP][k]);
                const unsigned set = nonzero_lanes(values);
                const __m256i order = (__m256i)lane_numbers(set);
                const uint64_t depths = lanes_of[set] + k * 0x0101010101010101;
                _mm256_storeu_ps(listing.values + count, _mm256_permutevar8x32_ps(values, order));
                memcpy(listing.depths + count, &depths, sizeof depths);
                count += __builtin_popcount(set);
            }
            *listing.counts++ = count;
            listing.values += count;
            listing.depths += count;
        }
    }
}

/* Returns whether all of it is finite. Zero times infinity is NaN, so otherwise nothing may be
   skipped. */
static int fill_panel(Vector panel[][VECTORS], Matrix x, int64_t depth, int64_t width) {
    if (width < PANEL_WIDTH) memset(panel, 0, depth * sizeof panel[0]);
    copy_block((float *)panel, PANEL_WIDTH, x, depth, width);
    Vector probes[VECTORS] = {0};
    for (int64_t k = 0; k < depth; k++)
        UNROLLED for (int v = 0; v < VECTORS; v++) probes[v] += panel[k][v] * 0;
    for (int v = 1; v < VECTORS; v++) probes[0] += probes[v];
    return !nonzero_lanes(probes[0]);
}

static Listing add_panel(Vector strip[][VECTORS], int64_t rows, Vector panel[][VECTORS],
                         Listing listing) {
    for (int64_t row = 0; row < rows; row++) {
        Vector sums[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[v] = strip[row][v];
        const int64_t count = *listing.counts++;
        for (int64_t i = 0; i < count; i++) {
            const Vector *right = panel[listing.depths[i]];
            __asm__("" : "+r"(right)); /* one register as the address keeps each load fused */
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[v] += listing.values[i] * right[v];
        }
        listing.values += count;
        listing.depths += count;
        UNROLLED for (int v = 0; v < VECTORS; v++) strip[row][v] = sums[v];
    }
    return listing;
}

static void store_strip(Matrix c, Vector strip[][VECTORS], int64_t rows, int64_t width) {
    const Matrix source = {strip, PANEL_WIDTH, 1};
    if (c.column_stride == 1) copy_block((float *)c.data, c.row_stride, source, rows, width);
    else copy_block((float *)c.data, c.column_stride, transposed(source), width, rows);
}

static int multiply_skipping(Matrix sparse, Matrix dense, Matrix c, int64_t m, int64_t n,
                             int64_t depth) {
    static _Alignas(64) Vector strip[STRIP_ROWS][VECTORS], panel[PANEL_DEPTH][VECTORS];
    static char *memory; /* steps run one at a time, so one listing serves all products */
    static int64_t capacity;
    const int64_t needed = STRIP_ROWS * depth + LANES; /* a listing is written a vector at a time */
    if (capacity < needed) {
        free(memory);
        memory = malloc(6 * needed);
        capacity = memory ? needed : 0;
        if (!memory) return 0;
    }
    const Listing listing = {(float *)memory, (uint8_t *)memory + 4 * capacity,
                             (uint8_t *)memory + 5 * capacity};
    for (int64_t row = 0; row < m; row += STRIP_ROWS) {
        const int64_t rows = least(STRIP_ROWS, m - row);
        list_nonzeros(from(sparse, row, 0), rows, depth, listing);
        for (int64_t column = 0; column < n; column += PANEL_WIDTH) {
            const int64_t width = least(PANEL_WIDTH, n - column);
            Listing rest = listing;
            memset(strip, 0, rows * sizeof strip[0]);
            for (int64_t k = 0; k < depth; k += PANEL_DEPTH) {
                const int64_t length = least(PANEL_DEPTH, depth - k);
                if (!fill_panel(panel, from(dense, k, column), length, width)) return 0;
                rest = add_panel(strip, rows, panel, rest);
            }
            store_strip(from(c, row, column), strip, rows, width);
        }
    }
    return 1;
}

static int sparse_product(const Product *p) {
    if (least(p->k, least(p->m, p->n)) < SMALLEST_SIDE || p->blas_threads() > 1) return 0;
    const int in_a = nonzero_samples(p->a, p->m, p->k), in_b = nonzero_samples(p->b, p->k, p->n);
    if (least(in_a, in_b) > MOST_NONZERO_SAMPLES) return 0;
    const Matrix c = {p->c, p->n, 1};
    if (in_a <= in_b) return multiply_skipping(p->a, p->b, c, p->m, p->n, p->k);
    return multiply_skipping(transposed(p->b), transposed(p->a), transposed(c), p->n, p->m, p->k);
}

/* Products for a narrow layer, whose weights or their gradient fit the second-level cache. */

#include "dense.h"

static int narrow_product(const Product *p) {
    const int64_t weights = p->n * (p->a.column_stride == 1 ? p->k : p->m);
    if (p->n < TILE_COLUMNS || p->m < 2 * TILE_ROWS) return 0; /* mostly padding, or packing */
    if (weights > 2 * PACKED_ELEMENTS || p->blas_threads() > 1) return 0;
    multiply_dense(p->a, p->b, p->c, p->m, p->n, p->k);
    return 1;
}
#endif

enum { ROW_MAJOR = 101, AS_STORED = 111, TRANSPOSED = 112 };
#define ORIENTATION(x) (x.column_stride == 1 ? AS_STORED : TRANSPOSED)
#define STORED(x) x.data, x.row_stride * x.column_stride
#define GEMM(T, BETA)                                                                            \
    ((void (*)(int, int, int, int64_t, int64_t, int64_t, T, const void *, int64_t, const void *, \
               int64_t, T, void *, int64_t))p->gemm)(ROW_MAJOR, ORIENTATION(p->a),               \
        ORIENTATION(p->b), p->m, p->n, p->k, 1, STORED(p->a), STORED(p->b), BETA, p->c, p->n)

/* A single row, as when a text is generated. GEMM would first copy all of b. */

enum { FEWEST_FOR_GEMV = 32 * 1024 };

static int row_product(const Product *p) {
    if (p->is_double || p->m != 1 || p->n * p->k < FEWEST_FOR_GEMV || !p->gemv) return 0;
    const int by_rows = p->b.column_stride == 1;
    ((void (*)(int, int, int64_t, int64_t, float, const void *, int64_t, const void *, int64_t,
               float, void *, int64_t))p->gemv)(ROW_MAJOR, by_rows ? TRANSPOSED : AS_STORED,
        by_rows ? p->k : p->n, by_rows ? p->n : p->k, 1, STORED(p->b), p->a.data,
        p->a.column_stride, 0, p->c, 1);
    return 1;
}

static void plain_product(const Product *p) {
    if (row_product(p)) return;
#ifdef HAS_OWN_PRODUCTS
    if (!p->is_double && (small_product(p) || sparse_product(p) || narrow_product(p))) return;
#endif
    if (p->is_double) GEMM(double, 0);
    else GEMM(float, 0);
}

/* A product that is added to a total, which may be c itself. */

typedef struct {
    Product product;
    const void *total;
} AddedProduct;

void dpt_add_product(const AddedProduct *added) {
    const Product *p = &added->product;
    if (p->c != added->total) memcpy(p->c, added->total, p->m * p->n * (p->is_double ? 8 : 4));
    if (p->is_double) GEMM(double, 1);
    else GEMM(float, 1);
}

/* Products with a long inner axis, such as a weight's gradient over many rows. Its halves are
   multiplied apart, a second half into `spare`. Results that stay in the cache are cheap to add. */

enum { CACHED_RESULTS = 64 * 1024 };

#define ADD_SPARE(T) \
    _Pragma("omp simd") for (int64_t i = 0; i < size; i++) ((T *)p.c)[i] += ((T *)spare)[i]

static void pairwise_product(Product p, char *spare) {
    const int64_t size = p.m * p.n, itemsize = p.is_double ? 8 : 4;
    const int is_cheap = size <= CACHED_RESULTS && p.blas_threads && p.blas_threads() == 1;
    if (p.k <= (is_cheap ? LONGEST_PLAIN_SUM : DEEPEST_PLAIN_PRODUCT)) return plain_product(&p);
    Product later = p;
    later.k = p.k / 2, later.c = spare, p.k -= later.k;
    later.a.data = (const char *)p.a.data + p.k * p.a.column_stride * itemsize;
    later.b.data = (const char *)p.b.data + p.k * p.b.row_stride * itemsize;
    pairwise_product(p, spare);
    pairwise_product(later, spare + size * itemsize);
    if (p.is_double) {
        ADD_SPARE(double);
    } else {
        ADD_SPARE(float);
    }
}

void dpt_product(const Product *p) {
    if (p->k <= DEEPEST_PLAIN_PRODUCT) return plain_product(p);
    const int64_t bytes = p->m * p->n * (p->is_double ? 8 : 4);
    char *spare = allocate_partials(p->k / LONGEST_PLAIN_SUM, bytes);
    if (!spare) return plain_product(p);
    pairwise_product(*p, spare);
    free(spare);
}

/* A product that a scan repeats with the same b, which is therefore packed only once. Each panel
   stays in the first-level cache for all the rows, while the next is fetched. */

typedef struct {
    Product product;
    float *panels; /* room for b, with its rows padded to whole panels */
} PackedProduct;

#ifdef HAS_OWN_PRODUCTS
enum { PACKED_DEPTH = 256 };

static int uses_panels(const Product *p) {
    return p->m * p->n * p->k <= 1 << 21 || p->blas_threads() == 1;
}

void dpt_pack(const PackedProduct *packed) {
    const Product *p = &packed->product;
    for (int64_t top = 0; top < p->k && uses_panels(p); top += PACKED_DEPTH)
        pack(packed->panels + top * round_up(p->n, TILE_COLUMNS), from(p->b, top, 0),
             least(PACKED_DEPTH, p->k - top), p->n);
}

void dpt_packed_product(const PackedProduct *packed) {
    const Product *p = &packed->product;
    if (!uses_panels(p)) return dpt_product(p);
    Block block = {packed->panels, .c_stride = p->n};
    for (int64_t top = 0; top < p->k; top += PACKED_DEPTH)
        for (int64_t column = 0; column < p->n; column += TILE_COLUMNS) {
            block.depth = least(PACKED_DEPTH, p->k - top), block.adds = top > 0;
            block.width = least(TILE_COLUMNS, p->n - column);
            const int64_t size = block.depth * TILE_COLUMNS;
            const Matrix next = {block.panels + size, size, 1};
            block.b = upcoming(next, p->m > TILE_ROWS, size, tiles_in(p->m, 1));
            block_rows(p->m, from(p->a, 0, top), (float *)p->c + column, &block);
            block.panels += size;
        }
}
#else
void dpt_pack(const PackedProduct *packed) {}
void dpt_packed_product(const PackedProduct *packed) { dpt_product(&packed->product); }
#endif
