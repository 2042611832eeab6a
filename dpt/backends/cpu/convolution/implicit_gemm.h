/* A matrix product whose left operand is read where it lies, by tables of offsets. The order of
   each sum depends on nothing but the number of its terms. */

#include "prefetch.h"
#include "scratch.h"

enum { PANEL_VECTORS = REGISTERS / 8, PANEL = PANEL_VECTORS * LANES, MOST_DEPTH = 320 };
enum { MOST_RESIDENT = 64 * 1024 }; /* floats of panels that stay in the cache beside the rest */
enum { STEPS_PER_FETCH = 4 };

/* Element (i, k) is data[rows[i] + steps[k]]. */
typedef struct {
    const float *data;
    const int32_t *rows, *steps;
} Operand;

/* Panels of PANEL columns and `depth` rows. The last is as few whole vectors wide as will do. */
typedef struct {
    const float *data;
    int64_t depth;
} Panels;

/* Row i starts at data[rows[i]]. Rows may overlap if they are added to. */
typedef struct {
    float *data;
    const int32_t *rows;
    int adds;
} Target;

typedef struct {
    Operand a;
    Panels b;
    Target c;
    int64_t rows, width;
    int64_t top, depth; /* the steps to take */
} Block;

INLINE int64_t panel_stride(int64_t width, int64_t column) {
    return round_up(least(PANEL, width - column), LANES);
}

/* Zeros fill it out, since what happens to lie there could be slow to multiply. */
static void fill_panel(float *panel, Matrix x, int64_t depth, int64_t width) {
    const int64_t stride = panel_stride(width, 0);
    if (width < stride) memset(panel, 0, depth * stride * sizeof(float));
    copy_block(panel, stride, x, depth, least(PANEL, width));
}

/* A row's last vector has so many lanes. Four, as in many groups, are faster with no mask. */
INLINE void write_tile(const int height, const int vectors, int last,
                       Vector sums[TILE_ROWS][PANEL_VECTORS], Target c, int64_t count) {
    typedef float Four __attribute__((vector_size(16), aligned(4)));
    UNROLLED for (int i = 0; i < height; i++) {
        if (i == count) break;
        float *out = c.data + c.rows[i];
        UNROLLED for (int v = 0; v < vectors; v++, out += LANES) {
            const int lanes = v < vectors - 1 ? LANES : last;
            const Vector sum = sums[i][v];
            const Four four = {sum[0], sum[1], sum[2], sum[3]};
            if (__builtin_constant_p(lanes) && lanes == 4)
                *(Four *)out = c.adds ? four + *(Four *)out : four;
            else store_first(out, c.adds ? sum + load_first(out, lanes) : sum, lanes);
        }
    }
}

/* Gives `count` rows of c, of at most `height`, along one panel. The sums are registers. */
INLINE void offset_tile(const int height, const int vectors, const Block *block, int64_t row,
                        int64_t count, int64_t column, Wanted *wanted) {
    const Target c = {block->c.data + column, block->c.rows + row, block->c.adds};
    const float *rows[TILE_ROWS];
    Vector sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED for (int i = 0; i < height; i++) {
        rows[i] = block->a.data + block->a.rows[row + least(i, count - 1)];
        __asm__("" : "+r"(rows[i])); /* one register each, so that an address is one sum */
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (LANES == LINE && vectors > 1) /* a smaller tile would not repay it */
                __builtin_prefetch(c.data + c.rows[least(i, count - 1)] + v * LANES, 1, 3);
            sums[i][v] = (Vector){0};
        }
    }
    const Vector *b = (const Vector *)(block->b.data + column * block->b.depth);
    b += block->top * vectors;
    const int32_t *step = block->a.steps + block->top, *end = step + block->depth;
#define STEP(k)                                      \
    UNROLLED for (int i = 0; i < height; i++)        \
        UNROLLED for (int v = 0; v < vectors; v++)   \
            sums[i][v] += rows[i][step[k]] * b[(k) * vectors + v]
    for (; step + STEPS_PER_FETCH <= end; step += STEPS_PER_FETCH, b += STEPS_PER_FETCH * vectors) {
        fetch(wanted);
        UNROLLED for (int k = 0; k < STEPS_PER_FETCH; k++) STEP(k);
    }
    for (; step < end; step++, b += vectors) STEP(0);
#undef STEP
    const int last = least(LANES, block->width - column - (vectors - 1) * LANES);
    if (last == LANES) write_tile(height, vectors, LANES, sums, c, count);
    else if (vectors == 1 && last == 4) write_tile(height, vectors, 4, sums, c, count);
    else write_tile(height, vectors, last, sums, c, count);
}

typedef void Tile(const Block *, int64_t row, int64_t count, int64_t column, Wanted *);

#define TILE(height, vectors)                                                             \
    static void tile_##height##_##vectors(const Block *block, int64_t row, int64_t count, \
                                          int64_t column, Wanted *wanted) {               \
        offset_tile(height, vectors, block, row, count, column, wanted);                  \
    }

TILE(6, 1) TILE(6, 2)
#if REGISTERS == 32
TILE(6, 3) TILE(6, 4) TILE(4, 4)
static Tile *const TILES[][4] = {{tile_6_1, tile_6_2, tile_6_3, tile_4_4},
                                 {tile_6_1, tile_6_2, tile_6_3, tile_6_4}};
#else
TILE(4, 2)
static Tile *const TILES[][2] = {{tile_6_1, tile_4_2}, {tile_6_1, tile_6_2}};
#endif

/* A few rows at a time go along all the panels. Eight are two fours, not six and two. */
static void multiply(const Block *block, Wanted *wanted) {
    const int64_t tiles = parts_of(block->rows, TILE_ROWS) * parts_of(block->width, PANEL);
    pace(wanted, tiles * (block->depth / STEPS_PER_FETCH));
    for (int64_t row = 0, count, left; (left = block->rows - row); row += count) {
        count = left == 7 || left == 8 ? 4 : least(left, TILE_ROWS);
        for (int64_t column = 0; column < block->width; column += PANEL) {
            const int64_t vectors = panel_stride(block->width, column) / LANES;
            TILES[count > 4][vectors - 1](block, row, count, column, wanted);
        }
    }
}

/* Into how many ranges the outputs are cut, so that so many items occupy all threads evenly. */
static int64_t slices_for(const Job *job, int64_t items) {
    const int64_t threads = job->most_threads;
    int64_t slices = 1;
    while (items * slices < 8 * threads && items * slices % threads) slices++;
    return job->groups == 1 ? least(slices, parts_of(job->outputs, PANEL)) : 1;
}

/* For the gradient of the filters, threads take parts of the images, and each has all the filters.
   Where those are the larger, they take ranges of the outputs instead. */
static int64_t gradient_slices(const Job *job) {
    return 2 * weight_count(job) > job->images * image_size(job) ? slices_for(job, 1) : 1;
}
