/* Products of dense operands. A block of b is packed into panels that stay in the second-level
   cache. Unlike in BLAS, a is read where it lies unless it is transposed, and c is written once for
   each block, in order, with no pass to clear it. A row's result does not depend on the others. */

enum { PACKED_ELEMENTS = 64 * 1024, DEEPEST = 512, DEEPEST_TRANSPOSED = 128 };
enum { TRANSPOSED_ROWS = 4 * TILE_COLUMNS };

typedef struct {
    const float *panels;
    int64_t depth, width, c_stride, adds;
    Upcoming a, b;
    float edge[TILE_ROWS * TILE_COLUMNS]; /* for a tile that would reach past the end of a row */
} Block;

INLINE void block_tiles(const int rows, Matrix a, float *c, Block *b) {
    const int64_t depth = b->depth, width = b->width, stride = b->c_stride;
    for (int64_t column = 0; column < width; column += TILE_COLUMNS) {
        fetch_share(&b->a);
        fetch_share(&b->b);
        UNROLLED for (int i = 0; i < rows; i++)
            __builtin_prefetch(c + (rows + i) * stride + column, 0, 2);
        const int64_t rest = width - column, is_edge = rest < TILE_COLUMNS;
        if (is_edge && b->adds)
            copy_block(b->edge, TILE_COLUMNS, (Matrix){c + column, stride, 1}, rows, rest);
        multiply_tile(rows, a, b->panels + column * depth, TILE_COLUMNS,
                      is_edge ? b->edge : c + column, is_edge ? TILE_COLUMNS : stride, depth,
                      b->adds);
        if (is_edge) copy_block(c + column, stride, (Matrix){b->edge, TILE_COLUMNS, 1}, rows, rest);
    }
}

INLINE int64_t tiles_in(int64_t rows, int64_t columns) {
    return round_up(rows, TILE_ROWS) / TILE_ROWS * (round_up(columns, TILE_COLUMNS) / TILE_COLUMNS);
}

OUTLINED void block_rows(int64_t count, Matrix a, float *c, Block *b) {
    for (int64_t row = 0, rows; row < count; row += rows) {
        rows = tile_rows(count - row);
        FOR_TILE_ROWS(rows, block_tiles, from(a, row, 0), c + row * b->c_stride, b);
    }
}

static void plain_block(int64_t count, const float *a, int64_t stride, float *c, Block *b) {
    const Matrix left = {a, stride, 1};
    for (int64_t row = 0, rows; row < count; row += rows) {
        rows = tile_rows(count - row);
        b->a = upcoming(from(left, row + rows, 0), rows, b->depth, tiles_in(rows, b->width));
        block_rows(rows, from(left, row, 0), c + row * b->c_stride, b);
    }
}

static void transposed_block(int64_t count, Matrix a, float *c, Block *b) {
    _Alignas(64) float strips[TRANSPOSED_ROWS * DEEPEST_TRANSPOSED];
    for (int64_t row = 0; row < count; row += TILE_COLUMNS) {
        if (row % TRANSPOSED_ROWS == 0) {
            const int64_t rows = least(TRANSPOSED_ROWS, count - row), next = row + rows;
            pack(strips, transposed(from(a, row, 0)), b->depth, rows);
            const Matrix following = next < count ? from(a, next, 0) : from(a, 0, b->depth);
            b->a = upcoming(following, TRANSPOSED_ROWS, b->depth, tiles_in(rows, b->width));
        }
        const Matrix strip = {strips + row % TRANSPOSED_ROWS * b->depth, 1, TILE_COLUMNS};
        block_rows(least(TILE_COLUMNS, count - row), strip, c + row * b->c_stride, b);
    }
}

/* The size of the fewest equal parts that are at most `limit` long. */
INLINE int64_t even_part(int64_t size, int64_t limit) {
    const int64_t parts = (size + limit - 1) / limit;
    return round_up((size + parts - 1) / parts, TILE_COLUMNS);
}

OUTLINED void multiply_dense(Matrix a, Matrix b, float *c, int64_t m, int64_t n, int64_t k) {
    _Alignas(64) float panels[PACKED_ELEMENTS];
    const int is_plain = a.column_stride == 1;
    const int64_t depth = even_part(k, is_plain ? DEEPEST : DEEPEST_TRANSPOSED);
    const int64_t capacity = PACKED_ELEMENTS / (is_plain ? 1 : 2);
    const int64_t width = even_part(n, capacity / depth / TILE_COLUMNS * TILE_COLUMNS);
    for (int64_t column = 0; column < n; column += width)
        for (int64_t top = 0; top < k; top += depth) {
            Block block = {panels, least(depth, k - top), least(width, n - column), n, top > 0};
            pack(panels, from(b, top, column), block.depth, block.width);
            const int64_t next_top = top + depth < k ? top + depth : 0;
            const int64_t next_column = next_top ? column : column + width;
            block.b = upcoming(from(b, next_top, next_column), least(depth, k - next_top),
                               least(width, n - next_column), tiles_in(m, block.width));
            if (is_plain) plain_block(m, from(a, 0, top).data, a.row_stride, c + column, &block);
            else transposed_block(m, from(a, 0, top), c + column, &block);
        }
}
