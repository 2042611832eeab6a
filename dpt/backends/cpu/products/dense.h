/* Products of dense operands. A block of b is packed into panels that stay in the second-level
   cache, while the next is fetched. A few rows of a at a time stay in the first, and go along all
   the panels. Unlike in BLAS, a is read where it lies if it can be, and no pass clears c. */

#include <unistd.h>

#include "product.h"

enum { PANEL_VECTORS = REGISTERS / 8, PANEL_WIDTH = PANEL_VECTORS * LANES };
enum { DEEPEST = 384, MOST_PACKED = 128 * 1024 };
enum { DEEPEST_STRIP = 256, STRIP_ROWS = 8 * TILE_ROWS };
enum { STEPS_PER_FETCH = 4, MOST_FETCHED = DEEPEST / STEPS_PER_FETCH };

typedef struct {
    const float *panels;
    int64_t panel_step; /* from one to the next */
    int64_t b_stride;   /* 0 if they are packed */
    int64_t depth, width, adds;
    int64_t is_distant; /* the operands are too large to be in the cache already */
    Matrix c, addend;
    Upcoming a, b;
    int64_t fetches;
    const float *fetched[MOST_FETCHED + 1]; /* the lines that the next tile asks for */
} Block;

typedef void Tile(Matrix a, int64_t row, int64_t count, int64_t column, const float *b, Block *);

/* Gives `count` rows of c, of at most `rows`, along one panel. The sums are registers. */
INLINE void panel_tile(const int rows, const int vectors, Matrix a, int64_t row, int64_t count,
                       int64_t column, const float *b, Block *block) {
    const int64_t b_stride = block->b_stride ? block->b_stride : vectors * LANES;
    const float *left[TILE_ROWS];
    Vector sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        left[i] = from(a, least(i, count - 1), 0).data;
        __asm__("" : "+r"(left[i])); /* one register each, so that an address is one sum */
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (Vector){0};
    }
    /* Asking for all lines at once would stall the arithmetic until most of them had come. */
    const float **line = block->fetched, **end = line + block->fetches;
    for (int64_t steps = block->depth, at = 0; steps;) {
        int64_t run = steps;
        if (line < end) {
            __builtin_prefetch(*line++, 0, 2), __builtin_prefetch(*line++, 0, 2);
            run = least(steps, 2 * STEPS_PER_FETCH);
        }
        steps -= run;
        _Pragma("GCC unroll 2") do {
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[i][v] += left[i][at] * ((const Vector *)b)[v];
            at += a.column_stride, b += b_stride;
        } while (--run);
    }
    const int last = least(LANES, block->width - column - (vectors - 1) * LANES);
    const int adds = block->adds;
    const Matrix c = from(block->c, row, column), addend = block->addend;
    UNROLLED for (int i = 0; i < rows; i++) {
        if (i == count) break;
        float *out = (float *)from(c, i, 0).data;
        const float *extra = from(addend, row + i, column).data;
        UNROLLED for (int v = 0; v < vectors; v++) {
            const int lanes = v < vectors - 1 ? LANES : last;
            if (adds) sums[i][v] += load_first(out + v * LANES, lanes);
            if (addend.data) sums[i][v] += load_first(extra + v * LANES, lanes);
            store_first(out + v * LANES, sums[i][v], lanes);
        }
    }
}

#define TILE(rows, vectors)                                                                    \
    static void tile_##rows##_##vectors(Matrix a, int64_t row, int64_t count, int64_t column, \
                                        const float *b, Block *block) {                        \
        panel_tile(rows, vectors, a, row, count, column, b, block);                            \
    }

TILE(4, 1) TILE(4, 2) TILE(6, 1) TILE(6, 2)
#if REGISTERS == 32
TILE(4, 3) TILE(4, 4) TILE(6, 3) TILE(6, 4)
static Tile *const TILES[][4] = {{tile_4_1, tile_4_2, tile_4_3, tile_4_4},
                                 {tile_6_1, tile_6_2, tile_6_3, tile_6_4}};
#else
static Tile *const TILES[][2] = {{tile_4_1, tile_4_2}, {tile_6_1, tile_6_2}};
#endif

/* How many of the rows that are left the next tile takes. Eight are two fours, not six and two. */
INLINE int64_t next_rows(int64_t left) { return left == 7 || left == 8 ? 4 : least(left, 6); }

INLINE int64_t tiles_in(int64_t rows, int64_t columns) {
    return parts_of(rows, TILE_ROWS) * parts_of(columns, PANEL_WIDTH);
}

static void fetch_in_tile(Block *block, Upcoming *upcoming) {
    Upcoming u = *upcoming;
    const int64_t most = least(block->fetches + u.share, block->depth / STEPS_PER_FETCH);
    int64_t count = block->fetches;
    while (count < most && u.runs) block->fetched[count++] = next_line(&u);
    *upcoming = u, block->fetches = count;
}

/* `a` has just those rows. */
static void along_panels(Matrix a, int64_t row, int64_t count, Block *block) {
    const float *b = block->panels;
    for (int64_t column = 0; column < block->width; column += PANEL_WIDTH, b += block->panel_step) {
        const int64_t width = least(PANEL_WIDTH, block->width - column);
        block->fetches = 0;
        if (block->is_distant) {
            Upcoming c = upcoming(from(block->c, row, column), count, width, 1);
            fetch_in_tile(block, &c), fetch_in_tile(block, &block->a), fetch_in_tile(block, &block->b);
        }
        TILES[count > 4][parts_of(width, LANES) - 1](a, row, count, column, b, block);
    }
}

/* A block of a factor in single precision: where it lies, or else in `spare`. */
static Matrix widened(const Product *p, Matrix x, int64_t rows, int64_t columns, float *spare) {
    if (!p->is_bfloat16) return x;
    if (x.column_stride != 1 && x.row_stride == 1 && rows > 1)
        return transposed(widened(p, transposed(x), columns, rows, spare));
    for (int64_t i = 0; i < rows; i++) {
        const uint16_t *row = (const uint16_t *)x.data + i * x.row_stride;
        uint32_t *to = (uint32_t *)spare + i * columns;
        if (x.column_stride == 1) {
            _Pragma("omp simd") for (int64_t j = 0; j < columns; j++) to[j] = row[j] << 16;
        } else {
            for (int64_t j = 0; j < columns; j++) to[j] = row[j * x.column_stride] << 16;
        }
    }
    return (Matrix){spare, columns, 1};
}

/* Like `upcoming`, for a factor. It counts in single precision. */
static Upcoming upcoming_factor(const Product *p, Matrix x, int64_t rows, int64_t columns,
                                int64_t tiles) {
    if (x.column_stride != 1 && x.row_stride != 1) return (Upcoming){0};
    Upcoming next = upcoming(x, rows, columns, tiles);
    if (p->is_bfloat16) next.stride /= 2, next.length /= 2, next.share -= next.share / 2;
    return next;
}

/* A panel has as many vectors in a row as it needs. The source is read in order, by patches. */
static void pack_panels(const Product *p, float *panels, Matrix b, int64_t depth, int64_t width) {
    OFF_STACK float spare[DEEPEST * PANEL_WIDTH];
    const int64_t edge = width / PANEL_WIDTH * PANEL_WIDTH, band = b.column_stride == 1 ? 8 : depth;
    if (width % LANES)
        memset(panels + edge * depth, 0, depth * round_up(width - edge, LANES) * sizeof(float));
    for (int64_t top = 0; top < depth; top += band)
        for (int64_t column = 0; column < width; column += PANEL_WIDTH) {
            const int64_t rows = least(band, depth - top);
            const int64_t columns = least(PANEL_WIDTH, width - column);
            const int64_t stride = round_up(columns, LANES);
            const Matrix patch = widened(p, factor_from(p, b, top, column), rows, columns, spare);
            copy_block(panels + column * depth + top * stride, stride, patch, rows, columns);
        }
}

static void by_rows(const Product *p, Matrix a, Block *block) {
    _Alignas(64) float spare[TILE_ROWS * DEEPEST];
    for (int64_t row = 0, count; row < p->m; row += count) {
        count = next_rows(p->m - row);
        const int64_t next = row + count, following = least(TILE_ROWS, p->m - next);
        block->a = upcoming_factor(p, factor_from(p, a, next, 0), following, block->depth,
                                   tiles_in(1, block->width));
        const Matrix rows = widened(p, factor_from(p, a, row, 0), count, block->depth, spare);
        along_panels(rows, row, count, block);
    }
}

/* Where a lies by columns, a tile's rows would take a line of the cache for each step. So strips of
   it are copied, with a tile's part of each column side by side. */
static void by_strips(const Product *p, Matrix a, Block *block) {
    enum { SLOT = 8, BAND = 8 };
    OFF_STACK float strip[STRIP_ROWS / TILE_ROWS][DEEPEST_STRIP + 2][SLOT];
    _Alignas(64) float spare[BAND * STRIP_ROWS];
    const int64_t depth = block->depth;
    for (int64_t first = 0; first < p->m; first += STRIP_ROWS) {
        const int64_t rows = least(STRIP_ROWS, p->m - first), next = first + rows;
        for (int64_t top = 0; top < depth; top += BAND) {
            const int64_t steps = least(BAND, depth - top);
            const Matrix band = widened(p, factor_from(p, a, first, top), rows, steps, spare);
            for (int64_t k = 0; k < steps; k++) {
                const float *column = from(band, 0, k).data;
                int64_t i = 0, tile = 0;
                for (; i + TILE_ROWS <= rows; i += TILE_ROWS)
                    memcpy(strip[tile++][top + k], column + i, TILE_ROWS * sizeof(float));
                if (i < rows) memcpy(strip[tile][top + k], column + i, (rows - i) * sizeof(float));
            }
        }
        block->a = upcoming_factor(p, factor_from(p, a, next, 0), least(STRIP_ROWS, p->m - next),
                                   depth, tiles_in(rows, block->width));
        for (int64_t i = 0; i < rows; i += TILE_ROWS) {
            const Matrix tile = {strip[i / TILE_ROWS], 1, SLOT};
            along_panels(tile, first + i, least(TILE_ROWS, rows - i), block);
        }
    }
}

/* The part of the product from step `top` on. Each block's terms are summed apart and then added,
   which rounds better than one long sum. */
static Block block_at(const Product *p, int64_t top, int64_t depth, int64_t column, int64_t width) {
    const int is_in_place = p->addend.data == p->c.data;
    Block block = {.depth = least(depth, p->k - top), .width = least(width, p->n - column)};
    block.adds = top > 0 || is_in_place, block.c = from(p->c, 0, column);
    block.panel_step = block.depth * PANEL_WIDTH;
    block.is_distant = p->m * (p->n + p->k) + p->k * p->n > MOST_PACKED;
    if (top + depth >= p->k && p->addend.data && !is_in_place)
        block.addend = from(p->addend, 0, column);
    return block;
}

INLINE int is_by_columns(const Product *p) {
    return p->a.row_stride == 1 && p->a.column_stride > 2 * LINE;
}

INLINE int64_t block_depth(const Product *p) {
    return even_part(p->k, is_by_columns(p) ? DEEPEST_STRIP : DEEPEST, 8);
}

/* A third of the second-level cache, so that the next block fits beside it. */
static int64_t packed_elements(void) {
    static int64_t elements;
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (!elements) elements = least(sysconf(_SC_LEVEL2_CACHE_SIZE) / 12, MOST_PACKED);
#endif
    return greatest(elements, 64 * 1024);
}

/* Packing would not pay for a few rows, or for a b that is small and dense as it is. */
static int reads_in_place(const Product *p) {
    if (p->is_bfloat16 || p->b.column_stride != 1 || p->b.row_stride <= 0 || p->n % LANES) return 0;
    return p->m <= TILE_ROWS || (p->b.row_stride <= 128 && least(p->m, p->k) <= 64);
}

OUTLINED void multiply_dense(const Product *p) {
    OFF_STACK float panels[MOST_PACKED];
    const int in_place = reads_in_place(p);
    const int64_t depth = in_place && p->b.row_stride > 128 ? 16 : block_depth(p);
    const int64_t widest = packed_elements() / depth / PANEL_WIDTH * PANEL_WIDTH;
    const int64_t width = even_part(p->n, widest, PANEL_WIDTH);
    for (int64_t column = 0; column < p->n; column += width)
        for (int64_t top = 0; top < p->k; top += depth) {
            Block block = block_at(p, top, depth, column, width);
            const Matrix b = factor_from(p, p->b, top, column);
            if (in_place) {
                block.panels = b.data, block.b_stride = b.row_stride, block.panel_step = PANEL_WIDTH;
            } else {
                pack_panels(p, panels, b, block.depth, block.width);
                block.panels = panels;
            }
            const int64_t next_top = top + depth < p->k ? top + depth : 0;
            const int64_t next_column = next_top ? column : column + width;
            block.b = upcoming_factor(p, factor_from(p, p->b, next_top, next_column),
                                      least(depth, p->k - next_top), least(width, p->n - next_column),
                                      tiles_in(p->m, block.width));
            (is_by_columns(p) ? by_strips : by_rows)(p, factor_from(p, p->a, 0, top), &block);
        }
}
