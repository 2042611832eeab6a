/* A block of queries, each in a lane of its own, and its products. A softmax then runs down a
   column of vectors, and the scores never leave the cache.

   A block has one vector or two. The functions that take `vectors` are inlined for each number. */

#include "../include/summation.h"
#include "../include/tiles.h"

enum { BLOCK = 2 * LANES, FEWEST_ROWS = 4, MOST_ROWS = REGISTERS == 32 ? 8 : 6 };
enum { MOST_OPERANDS = 7, LINES_PER_TILE = MOST_ROWS * LANES / 8 };

typedef Vector Lanes[2];

#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)
#define EACH_LANE _Pragma("omp simd") for (int i = 0; i < LANES; i++)
#define EACH_KEY for (int64_t j = 0; j < keys; j++)

/* The operands of the next head, which the tiles fetch one after another. */
typedef struct {
    Upcoming operands[MOST_OPERANDS];
    int count;
} Lookahead;

INLINE void block_tile(const int rows, const int vectors, Matrix a, const float *b, float *c,
                       int64_t stride, int64_t depth, int adds) {
    Lanes sums[MOST_ROWS];
    UNROLLED for (int i = 0; i < rows; i++)
        EACH_VECTOR sums[i][v] = adds ? ((Vector *)(c + i * stride))[v] : (Vector){0};
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++, b += stride)
        UNROLLED for (int i = 0; i < rows; i++)
            EACH_VECTOR sums[i][v] += element(a, i, k) * ((const Vector *)b)[v];
    UNROLLED for (int i = 0; i < rows; i++)
        EACH_VECTOR ((Vector *)(c + i * stride))[v] = sums[i][v];
}

/* Rows of a, times a panel. It takes the rows in fours, so a and c must be padded. */
INLINE void multiply(const int vectors, Lookahead *next, int64_t count, Matrix a, const void *b,
                     void *c, int64_t stride, int64_t depth, int adds) {
    for (int64_t left = round_up(count, FEWEST_ROWS), rows; left; left -= rows) {
        if (next->count) {
            fetch_share(&next->operands[next->count - 1]);
            next->count -= !next->operands[next->count - 1].runs;
        }
        rows = left == MOST_ROWS || left >= MOST_ROWS + FEWEST_ROWS ? MOST_ROWS : FEWEST_ROWS;
        if (rows == MOST_ROWS) block_tile(MOST_ROWS, vectors, a, b, c, stride, depth, adds);
        else block_tile(FEWEST_ROWS, vectors, a, b, c, stride, depth, adds);
        a = from(a, rows, 0), c = (float *)c + rows * stride;
    }
}

/* For each key, its row of `dense` times each lane of `columns`. */
OUTLINED void multiply_each_key(int vectors, Lookahead *next, Lanes *c, Matrix dense,
                                Lanes *columns, int64_t keys, int64_t width) {
    const Matrix a = {dense.data, dense.row_stride, 1};
    if (vectors == 1) multiply(1, next, keys, a, columns, c, BLOCK, width, 0);
    else multiply(2, next, keys, a, columns, c, BLOCK, width, 0);
}

OUTLINED void sum_run_of_keys(int vectors, Lookahead *next, Lanes *c, Matrix dense, Lanes *weights,
                              int64_t keys, int64_t width) {
    const Matrix a = {dense.data, 1, dense.row_stride};
    if (vectors == 1) multiply(1, next, width, a, weights, c, BLOCK, keys, 0);
    else multiply(2, next, width, a, weights, c, BLOCK, keys, 0);
}

/* Each lane's weighted sum of the rows of `dense`. Long runs are added in double precision. */
static void sum_keys(int vectors, Lookahead *next, Lanes *c, Matrix dense, Lanes *weights,
                     int64_t keys, int64_t width) {
    if (keys <= LONGEST_PLAIN_SUM)
        return sum_run_of_keys(vectors, next, c, dense, weights, keys, width);
    for (int64_t column = 0, columns; column < width; column += columns) {
        double totals[4 * BLOCK * BLOCK];
        columns = least(4 * BLOCK, width - column);
        Accumulator sums = {(float *)c[column], totals, columns * BLOCK};
        for (int64_t key = 0; key < keys; key += LONGEST_PLAIN_SUM) {
            const int64_t length = least(LONGEST_PLAIN_SUM, keys - key);
            expect_terms(&sums, length);
            sum_run_of_keys(vectors, next, c + column, from(dense, key, column), weights + key,
                            length, columns);
        }
        finish_sums(&sums);
    }
}

/* Adds to each key's sum the block's rows, by that key's weights. The sums lie as the rows do. */
OUTLINED void add_to_keys(Lookahead *next, float *sums, Lanes *weights, Matrix rows, int64_t count,
                          int64_t keys) {
    const int64_t stride = rows.row_stride;
    for (int64_t column = 0; column < stride; column += BLOCK)
        multiply(2, next, keys, (Matrix){weights, BLOCK, 1}, from(rows, 0, column).data,
                 sums + column, stride, count, 1);
}

/* Copies `count` rows of x into `dense`, and pads them with zeros to `rows` whole rows. */
static void copy_padded(Matrix dense, int64_t rows, Matrix x, int64_t count, int64_t width) {
    float *to = (float *)dense.data;
    const int64_t stride = dense.row_stride, filled = width == stride ? count : 0;
    if (rows > filled) memset(to + filled * stride, 0, (rows - filled) * stride * sizeof(float));
    copy_block(to, stride, x, count, width);
}

/* Each of `count` rows of x becomes a lane. */
static void to_lanes(Lanes *to, Matrix x, int64_t count, int64_t length) {
    if (count % LANES) memset(to, 0, length * sizeof(Lanes));
    copy_block((float *)to, BLOCK, transposed(x), length, count);
}

/* The same by way of `dense`, where the rows are padded to whole squares. */
static void to_lanes_by(Matrix dense, Lanes *to, Matrix x, int64_t count, int64_t width) {
    copy_padded(dense, round_up(count, LANES), x, count, width);
    to_lanes(to, dense, round_up(count, LANES), round_up(width, LANES));
}

static void from_lanes_by(Matrix dense, Matrix to, Lanes *x, int64_t count, int64_t width) {
    const Matrix lanes = {x, 1, BLOCK};
    if (count % LANES == 0) return copy_block((float *)to.data, to.row_stride, lanes, count, width);
    copy_block((float *)dense.data, dense.row_stride, lanes, round_up(count, LANES), width);
    copy_block((float *)to.data, to.row_stride, dense, count, width);
}

/* exp(x) for x <= 0, but 0 in place of a denormal, which is slow on many processors. */
INLINE Vector weight(Vector x) {
    const Integers is_normal = ~(x < -87);
    x = (Vector)((Integers)x & is_normal);
    /* The sum's last bits are the exponent of 2^n, where x = n ln 2 + r. */
    const float shift = 0x1.8p23f + 127;
    const Vector shifted = x * 1.44269504f + shift, n = shifted - shift;
    const Vector r = x - n * 0x1.62e4p-1f - n * 1.42860677e-6f;
    Vector series = r * (1.0f / 5040) + 1.0f / 720;
    series = (r * series + 1.0f / 120) * r + 1.0f / 24;
    series = (r * series + 1.0f / 6) * r + 0.5f;
    series = (r * series + 1) * r + 1;
    return series * (Vector)((Integers)shifted << 23 & is_normal);
}

/* Each lane's sum over the keys of an expression of j and v. Runs are added in double precision. */
#define SUM_OVER_KEYS(result, term)                                              \
    do {                                                                         \
        double totals[2][LANES] = {0};                                           \
        for (int64_t j = 0; j < keys;) {                                         \
            Lanes sums = {0};                                                    \
            for (const int64_t end = least(keys, j + 2 * RUN); j < end; j++)     \
                EACH_VECTOR sums[v] += term;                                     \
            EACH_VECTOR EACH_LANE totals[v][i] += sums[v][i];                    \
        }                                                                        \
        EACH_VECTOR EACH_LANE ((float *)result)[v * LANES + i] = totals[v][i];   \
    } while (0)
