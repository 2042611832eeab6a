/* The driver, which runs lists of prepared calls. Its structures are mirrored in calls.py.

   A generated kernel sees only dense runs of elements. Shapes, strides, broadcasting and the sum
   over workers are all dealt with here, a tile at a time, so no size ever needs a new kernel. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../include/summation.h"
#include "../include/vectors.h"

enum { MOST_AXES = 8, TILE = 1024, TILE_BYTES = TILE * 8 + 64 };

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
} Operand;

typedef struct {
    Body *body; /* null for a plain copy */
    Fold *fold; /* if set, the last output is a reduction */
    int64_t identity, reduced_count, adds_floats;
    int64_t flushes_denormals;
    int64_t axes, shape[MOST_AXES]; /* at least two axes, none empty */
    int64_t inputs, outputs;
    Operand *operands;
    const int64_t *ids;
} Loop;

typedef struct {
    void (*function)(const void *);
    const void *argument;
} NativeCall;

#define GATHER(T)                                                                     \
    for (int64_t row = 0; row < rows; row++, source += row_stride) {                  \
        T *restrict out = (T *)tile + row * columns;                                  \
        if (column_stride == 0) {                                                     \
            T element = *(const T *)source;                                           \
            for (int64_t i = 0; i < columns; i++) out[i] = element;                   \
        } else if (column_stride == sizeof(T)) {                                      \
            memcpy(out, source, columns * sizeof(T));                                 \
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

static void run_plane(const Loop *loop, char **origins) {
    const int64_t count = loop->inputs + loop->outputs, last = loop->axes - 1;
    const int64_t all_rows = loop->shape[last - 1], all_columns = loop->shape[last];
    const int64_t tile_columns = all_columns < TILE ? all_columns : TILE;
    const int64_t tile_rows = loop->ids ? 1 : TILE / tile_columns;
    _Alignas(64) char spare[loop->inputs + 1][TILE_BYTES];
    char *tiles[count], *sources[count];
    memset(sources, 0, sizeof sources);

    for (int64_t row = 0; row < all_rows; row += tile_rows) {
        for (int64_t column = 0; column < all_columns; column += tile_columns) {
            int64_t rows = all_rows - row < tile_rows ? all_rows - row : tile_rows;
            int64_t columns = all_columns - column < TILE ? all_columns - column : TILE;
            for (int64_t k = 0; k < count; k++) {
                const Operand *operand = &loop->operands[k];
                const int64_t own_row = operand->table_rows ? find_row(loop, operand, row) : row;
                char *source = origins[k] + own_row * operand->strides[last - 1] +
                               column * operand->strides[last];
                if (k >= loop->inputs) tiles[k] = source;
                else if (source != sources[k]) /* a repeated row, such as a bias, is staged once */
                    tiles[k] = stage(operand, source, last, rows, columns, spare[k]);
                sources[k] = source;
            }
            const Operand *final = &loop->operands[count - 1];
            if (loop->fold) tiles[count - 1] = spare[loop->inputs];
            if (loop->body) loop->body(rows * columns, tiles);
            else if (loop->fold) tiles[1] = tiles[0];
            else memmove(tiles[1], tiles[0], rows * columns * final->itemsize);
            if (loop->fold)
                loop->fold(rows, columns, tiles[count - 1], sources[count - 1],
                           final->strides[last - 1], final->strides[last]);
        }
    }
}

static void run_planes(const Loop *loop, char **starts) {
    const int64_t count = loop->inputs + loop->outputs;
    if (loop->axes == 2) return run_plane(loop, starts);
    int64_t planes = 1;
    for (int64_t axis = 0; axis < loop->axes - 2; axis++) planes *= loop->shape[axis];
    for (int64_t plane = 0; plane < planes; plane++) {
        char *origins[count];
        for (int64_t k = 0; k < count; k++) origins[k] = starts[k];
        for (int64_t axis = loop->axes - 3, rest = plane; axis >= 0; axis--) {
            for (int64_t k = 0; k < count; k++)
                origins[k] += rest % loop->shape[axis] * loop->operands[k].strides[axis];
            rest /= loop->shape[axis];
        }
        run_plane(loop, origins);
    }
}

/* How often a reduction adds to each of its results. A tile's part of a row counts once. */
static int64_t additions(const Loop *loop) {
    const Operand *reduced = &loop->operands[loop->inputs + loop->outputs - 1];
    const int64_t last = loop->axes - 1;
    int64_t product = reduced->strides[last] ? 1 : (loop->shape[last] + TILE - 1) / TILE;
    for (int64_t axis = 0; axis < last; axis++)
        if (!reduced->strides[axis]) product *= loop->shape[axis];
    return product;
}

/* Halves the outermost axis of a sum until it is a short run. A second half goes to `spare`. */
static void sum_pairwise(Loop *loop, char **starts, char *spare) {
    const int64_t count = loop->inputs + loop->outputs;
    const Operand *reduced = &loop->operands[count - 1];
    if (additions(loop) <= (reduced->itemsize == 4 ? RUN : LONGEST_PLAIN_SUM))
        return run_planes(loop, starts);
    int64_t axis = 0;
    while (reduced->strides[axis] || loop->shape[axis] == 1) axis++;
    const int64_t size = loop->shape[axis], bytes = loop->reduced_count * reduced->itemsize;
    const int64_t middle = loop->shape[axis] = size - size / 2;
    sum_pairwise(loop, starts, spare);

    char *later[count];
    for (int64_t k = 0; k < count; k++)
        later[k] = starts[k] + middle * loop->operands[k].strides[axis];
    later[count - 1] = memset(spare, 0, bytes);
    loop->shape[axis] = size - middle;
    sum_pairwise(loop, later, spare + bytes);
    loop->fold(1, loop->reduced_count, spare, starts[count - 1], 0, reduced->itemsize);
    loop->shape[axis] = size;
}

/* Returns whether the sum was long, and is done. */
static int run_long_sum(const Loop *loop, char **starts) {
    const int64_t terms = additions(loop);
    if (terms <= LONGEST_PLAIN_SUM) return 0;
    const int64_t itemsize = loop->operands[loop->inputs + loop->outputs - 1].itemsize;
    char *spare = allocate_partials(terms, loop->reduced_count * itemsize);
    if (!spare) return 0;
    Loop part = *loop;
    sum_pairwise(&part, starts, spare);
    free(spare);
    return 1;
}

void dpt_loop(const Loop *loop) {
    const int64_t count = loop->inputs + loop->outputs;
    if (loop->fold) {
        const Operand *reduced = &loop->operands[count - 1];
        gather(reduced->data, (const char *)&loop->identity, reduced->itemsize, 1,
               loop->reduced_count, 0, 0);
    }
    const unsigned mode = float_mode();
    if (loop->flushes_denormals) set_float_mode(mode | FLUSH_DENORMALS);
    char *starts[count];
    for (int64_t k = 0; k < count; k++) starts[k] = loop->operands[k].data;
    if (!(loop->adds_floats && run_long_sum(loop, starts))) run_planes(loop, starts);
    if (loop->flushes_denormals) set_float_mode(mode);
}

void dpt_run(const NativeCall *calls) {
    for (; calls->function; calls++) calls->function(calls->argument);
}

/* Scans. These structures are mirrored in ../scans.py. */

typedef struct {
    char *data;
    int64_t row_stride, step_stride;
} Rows;

typedef struct {
    Rows source, target;
    int64_t rows, bytes;
    const int64_t *step;
} Move;

typedef struct {
    const NativeCall *calls;
    int64_t first, increment, count;
    int64_t *step;
} Repeat;

void dpt_move(const Move *move) {
    const char *source = move->source.data + *move->step * move->source.step_stride;
    char *target = move->target.data + *move->step * move->target.step_stride;
    for (int64_t row = 0; row < move->rows; row++)
        memcpy(target + row * move->target.row_stride, source + row * move->source.row_stride,
               move->bytes);
}

void dpt_repeat(const Repeat *repeat) {
    for (int64_t turn = 0; turn < repeat->count; turn++) {
        *repeat->step = repeat->first + turn * repeat->increment;
        dpt_run(repeat->calls);
    }
}
