/* A loop, and how one thread runs it. The structures are mirrored in calls.py.

   A generated kernel sees only dense runs of elements. Shapes, strides, broadcasting and the sum
   over workers are all dealt with here, a tile at a time, so no size ever needs a new kernel. */

#include "../include/summation.h"
#include "../include/threads.h"
#include "planes.h"

enum { MOST_AXES = 8, TILE = 1024, TILE_BYTES = TILE * 8 + 64 };
enum { LONG_ROW = 256 }; /* a longer one shares no tile */

typedef void Body(int64_t count, char **operands);
typedef void Fold(int64_t rows, int64_t columns, const char *tile, char *target,
                  int64_t row_stride, int64_t column_stride);

typedef struct {
    char *data;
    int64_t itemsize;
    int64_t is_scalar;
    int64_t is_float;
    int64_t addends; /* if above 1, the operand is the sum of so many dense arrays... */
    int64_t addend_stride; /* ...this many bytes apart: one in each worker's bucket */
    int64_t table_rows; /* if not 0, row i of the operand is row ids[i] of a table this long */
    int64_t strides[MOST_AXES];
    Fold *fold; /* these two are for a reduction */
    int64_t identity;
} Operand;

typedef struct {
    Body *body;          /* null if the one input only passes through */
    int64_t accumulates; /* the body folds each term into its tile, and does not just store it */
    int64_t flushes_denormals;
    int64_t axes, shape[MOST_AXES]; /* at least two axes, none empty */
    int64_t inputs, count;          /* of operands */
    int64_t first_reduction;        /* they come last, and all reduce the same axes */
    Operand *operands;
    const int64_t *ids;
} Loop;

#define FOR_REDUCTIONS(k, loop) for (int64_t k = (loop)->first_reduction; k < (loop)->count; k++)

INLINE int is_reduced(const Loop *loop, int64_t axis) {
    return loop->first_reduction < loop->count && !loop->operands[loop->count - 1].strides[axis];
}

/* A repeated element is written in whole lines of the cache, for which a tile has room. */
#define GATHER(T)                                                                     \
    for (int64_t row = 0; row < rows; row++, source += row_stride) {                  \
        typedef T Line __attribute__((vector_size(64), aligned(1)));                  \
        T *restrict out = (T *)tile + row * columns;                                  \
        if (column_stride == 0) {                                                     \
            const Line line = (Line){0} + *(const T *)source;                         \
            for (int64_t i = 0; i < columns; i += 64 / sizeof(T))                     \
                *(Line *)(out + i) = line;                                            \
        } else if (column_stride == sizeof(T) && columns > 4) {                       \
            memcpy(out, source, columns * sizeof(T));                                 \
        } else if (column_stride == -(int64_t)sizeof(T)) {                            \
            _Pragma("omp simd") for (int64_t i = 0; i < columns; i++)                 \
                out[i] = ((const T *)source)[-i];                                     \
        } else {                                                                      \
            for (int64_t i = 0; i < columns; i++)                                     \
                out[i] = *(const T *)(source + i * column_stride);                    \
        }                                                                             \
    }

static void gather(char *tile, const char *source, int64_t itemsize, int64_t rows, int64_t columns,
                   int64_t row_stride, int64_t column_stride) {
    switch (itemsize) {
    case 1: GATHER(uint8_t) break;
    case 2: GATHER(uint16_t) break;
    case 4: GATHER(uint32_t) break;
    default: GATHER(uint64_t)
    }
}

#define FILL(T) for (int64_t i = 0; i < count; i++) ((T *)results)[i] = identity

static void fill_identity(char *results, const Operand *reduction, int64_t count) {
    const int64_t identity = reduction->identity;
    switch (reduction->itemsize) {
    case 1: FILL(uint8_t); break;
    case 2: FILL(uint16_t); break;
    case 4: FILL(uint32_t); break;
    default: FILL(uint64_t);
    }
}

/* Always in rank order, so that every worker rounds alike. */
#define ADD_UP(T)                                                                     \
    for (int64_t addend = 1; addend < operand->addends; addend++) {                   \
        const T *so_far = (const T *)(addend == 1 ? source : tile);                   \
        const T *next = (const T *)(source + addend * operand->addend_stride);        \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++)                       \
            ((T *)tile)[i] = so_far[i] + next[i];                                     \
    }

static void add_up(char *tile, const char *source, const Operand *operand, int64_t count) {
    if (!operand->is_float) ADD_UP(int64_t)
    else if (operand->itemsize == 4) ADD_UP(float)
    else ADD_UP(double)
}

/* Where a dense tile of an input can be read: in place if possible, and otherwise in `spare`. */
static char *stage(const Operand *operand, char *source, int64_t last_axis, int64_t rows,
                   int64_t columns, char *spare) {
    int64_t row_stride = operand->strides[last_axis - 1];
    int64_t column_stride = operand->strides[last_axis];
    if (operand->addends > 1) {
        add_up(spare, source, operand, operand->is_scalar ? 1 : rows * columns);
        return spare;
    }
    int is_dense = column_stride == operand->itemsize &&
                   (rows == 1 || row_stride == columns * operand->itemsize);
    if (operand->is_scalar || is_dense) return source;
    gather(spare, source, operand->itemsize, rows, columns, row_stride, column_stride);
    return spare;
}

/* Rows lie scattered over a large table, so this also asks for one that is soon to come. It is used
   once, and asked for as such, or the rows would push all else out of the caches. */
static int64_t find_row(const Loop *loop, const Operand *table, int64_t row) {
    enum { LOOKAHEAD = 6, CACHE_LINE = 64 };
    if (table < loop->operands + loop->inputs && row + LOOKAHEAD < loop->shape[0]) {
        const char *upcoming = table->data + loop->ids[row + LOOKAHEAD] * table->strides[0];
        for (int64_t i = 0; i < table->strides[0] && i < TILE; i += CACHE_LINE)
            __builtin_prefetch(upcoming + i, 0, 0);
    }
    return (uint64_t)loop->ids[row] < (uint64_t)table->table_rows ? loop->ids[row] : 0;
}

/* Whether the body keeps running results, with no tile of terms to be folded after it. */
INLINE int folds_in_body(const Loop *loop) {
    return loop->accumulates && !is_reduced(loop, loop->axes - 1);
}

/* Few enough that the tiles of all operands fit the first-level cache, and whole vectors if that
   can be. For a reduction it follows from the rows' length alone, as the order of a sum must. */
static int64_t rows_of_tile(const Loop *loop) {
    const int64_t columns = loop->shape[loop->axes - 1];
    if (loop->ids || columns > LONG_ROW) return 1;
    const int is_small = loop->count > 4 || loop->first_reduction < loop->count;
    int64_t rows = (is_small ? TILE / 2 : TILE) / columns;
    if (folds_in_body(loop)) rows = least(rows, RUN);
    const int64_t step = LINE / least(columns & -columns, LINE);
    return rows < step ? rows : rows / step * step;
}

/* Each operand's tile, where in the operand that starts, and room for a copy of it. */
typedef struct {
    char **tiles, **sources;
    char (*spare)[TILE_BYTES];
    int64_t rows;
} Tiles;

/* Later operands lie lower, or a load would wait for a store that is a multiple of 4 KB away. */
INLINE char *spare_of(const Loop *loop, Tiles t, int64_t k) { return t.spare[loop->count - 1 - k]; }

static void run_plane(const Loop *loop, char **origins, Tiles t) {
    const int64_t last = loop->axes - 1;
    const int64_t all_rows = loop->shape[last - 1], all_columns = loop->shape[last];
    const int is_folded_after = !folds_in_body(loop);
    /* A sum down short rows has a result for each element of the tile, until the plane ends. */
    const int64_t kept_rows = least(t.rows, all_rows);
    const int is_folded_last = !is_folded_after && is_reduced(loop, last - 1) && kept_rows > 1;
    FOR_REDUCTIONS(k, loop)
        if (is_folded_last)
            fill_identity(spare_of(loop, t, k), &loop->operands[k], kept_rows * all_columns);

    for (int64_t row = 0; row < all_rows; row += t.rows)
        for (int64_t column = 0; column < all_columns; column += TILE) {
            const int64_t rows = least(t.rows, all_rows - row);
            const int64_t columns = least(TILE, all_columns - column);
            for (int64_t k = 0; k < loop->count; k++) {
                const Operand *operand = &loop->operands[k];
                const int64_t own_row = operand->table_rows ? find_row(loop, operand, row) : row;
                char *source = origins[k] + own_row * operand->strides[last - 1] +
                               column * operand->strides[last];
                if (source == t.sources[k]) continue; /* a repeated row is staged once */
                char *spare = spare_of(loop, t, k);
                if (k < loop->inputs)
                    t.tiles[k] = stage(operand, source, last, rows, columns, spare);
                else if (k < loop->first_reduction) t.tiles[k] = source;
                else t.tiles[k] = is_folded_after || is_folded_last ? spare : source;
                t.sources[k] = source;
            }
            FOR_REDUCTIONS(k, loop)
                if (is_folded_after && loop->accumulates)
                    fill_identity(t.tiles[k], &loop->operands[k], rows * columns);
            if (loop->body) loop->body(rows * columns, t.tiles);
            else if (loop->first_reduction == 1) t.tiles[1] = t.tiles[0];
            else memmove(t.tiles[1], t.tiles[0], rows * columns * loop->operands[1].itemsize);
            FOR_REDUCTIONS(k, loop) {
                const Operand *reduction = &loop->operands[k];
                if (is_folded_after)
                    reduction->fold(rows, columns, t.tiles[k], t.sources[k],
                                    reduction->strides[last - 1], reduction->strides[last]);
            }
        }

    FOR_REDUCTIONS(k, loop) {
        const Operand *reduction = &loop->operands[k];
        if (is_folded_last)
            reduction->fold(kept_rows, all_columns, t.tiles[k], origins[k], 0, reduction->itemsize);
    }
}

/* Whether a row of this input takes one element from each of many lines of the cache. */
static int is_transposed(const Loop *loop, int64_t k) {
    const Operand *operand = &loop->operands[k];
    const int64_t *strides = operand->strides + loop->axes - 2;
    return operand->itemsize == 4 && strides[0] == 4 && strides[1] >= 4 * LINE && !(strides[1] % 4);
}

/* Runs a plane in bands of rows, for which it first turns the transposed inputs. Returns 0 if that
   would not pay. Bands would change the order of a reduction. */
static int run_bands(const Loop *loop, char **origins, Tiles t) {
    enum { BAND = 16 * 1024, WIDEST = 16 * 1024 };
    const int64_t last = loop->axes - 1, rows = loop->shape[last - 1], columns = loop->shape[last];
    if (rows < LINE || columns < LINE || columns > WIDEST) return 0;
    if (loop->ids || loop->first_reduction < loop->count) return 0;
    int64_t turned = 0;
    for (int64_t k = 0; k < loop->inputs; k++) turned += is_transposed(loop, k);
    const int64_t height = round_up(least(parts_of(BAND, columns), rows), 2 * LINE);
    const int64_t pitch = columns > LONG_ROW ? round_up(columns, LINE) | LINE : columns;
    float *room = turned ? malloc(turned * height * pitch * 4) : 0;
    if (!room) return 0;

    Loop band = *loop;
    Operand operands[loop->count];
    char *starts[loop->count];
    band.operands = memcpy(operands, loop->operands, sizeof operands);
    for (int64_t row = 0; row < rows; row += height) {
        band.shape[last - 1] = least(height, rows - row);
        float *next = room;
        for (int64_t k = 0; k < loop->count; k++) {
            const int64_t *strides = loop->operands[k].strides;
            starts[k] = origins[k] + row * strides[last - 1];
            if (k >= loop->inputs || !is_transposed(loop, k)) continue;
            transpose_plane(next, pitch, (const float *)starts[k], strides[last] / 4,
                            band.shape[last - 1], columns);
            starts[k] = (char *)next, next += height * pitch, t.sources[k] = 0;
            operands[k].strides[last - 1] = pitch * 4, operands[k].strides[last] = 4;
        }
        run_plane(&band, starts, t);
    }
    free(room);
    return 1;
}

/* Folds into the reductions' results as they are. */
static void run_planes(const Loop *loop, char **starts) {
    enum { MOST_ON_STACK = 6 }; /* a Python thread may have a small one */
    const int64_t count = loop->count;
    void *scratch = count > MOST_ON_STACK ? thread_scratch(count * TILE_BYTES) : 0;
    _Alignas(64) char spare[scratch ? 1 : count][TILE_BYTES];
    char *tiles[count], *sources[count], *origins[count];
    memset(sources, 0, sizeof sources);
    memcpy(origins, starts, sizeof origins);
    const Tiles t = {tiles, sources, scratch ? scratch : spare, rows_of_tile(loop)};
    int64_t position[MOST_AXES] = {0};
    for (int64_t axis = 0; axis >= 0;) {
        if (!run_bands(loop, origins, t)) run_plane(loop, origins, t);
        for (axis = loop->axes - 3; axis >= 0; position[axis--] = 0) {
            const int64_t steps = ++position[axis] < loop->shape[axis] ? 1 : 1 - loop->shape[axis];
            for (int64_t k = 0; k < count; k++)
                origins[k] += steps * loop->operands[k].strides[axis];
            if (steps == 1) break;
        }
    }
}
