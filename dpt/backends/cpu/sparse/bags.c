/* Sums of a table's rows by sample, and the reverse. Bags is mirrored in bags.py.
   Each sum is taken in the order of the tokens, whichever way it is made.
   No id and no length, whatever its value, can lead outside the arrays. */

#include <stdint.h>
#include <string.h>

typedef struct {
    int64_t is_double, is_reverse;
    int64_t samples, tokens, table_rows, row_bytes;
    const int64_t *ids, *lengths;
    char *table, *pooled;
    int64_t *spare; /* scratch for table_rows + tokens numbers, if the bags are worth inverting */
} Bags;

enum { LOOKAHEAD = 40, CACHE_LINE = 64, VECTOR_BYTES = 32, VECTORS = 8 };
enum { STRIP_BYTES = VECTORS * VECTOR_BYTES };

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

typedef float Singles __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef double Doubles __attribute__((vector_size(VECTOR_BYTES), aligned(8)));

INLINE void prefetch(const char *start, int64_t bytes) {
    UNROLLED for (int64_t i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(start + i);
}

INLINE int64_t end_of(const Bags *bags, int64_t sample, int64_t first_token) {
    const int64_t length = bags->lengths[sample], left = bags->tokens - first_token;
    return first_token + (length < 0 ? 0 : length < left ? length : left);
}

/* Runs its block with each `token` whose `row` is in the table, and that token's `sample`. */
#define FOR_EACH_USE(bags)                                                                  \
    for (int64_t sample = 0, token = 0, row; sample < bags.samples; sample++)               \
        for (const int64_t end = end_of(&bags, sample, token); token < end; token++)        \
            if ((uint64_t)(row = bags.ids[token]) < (uint64_t)bags.table_rows)

#define ADD(T)                                                                              \
    _Pragma("omp simd") for (uint64_t i = 0; i < bags.row_bytes / sizeof(T); i++)           \
        ((T *)to)[i] += ((const T *)from)[i];

static void add_in_memory(const Bags bags) {
    if (bags.is_reverse) memset(bags.table, 0, bags.table_rows * bags.row_bytes);
    else memset(bags.pooled, 0, bags.samples * bags.row_bytes);
    FOR_EACH_USE(bags) {
        if (token + LOOKAHEAD < bags.tokens)
            prefetch(bags.table + bags.ids[token + LOOKAHEAD] * bags.row_bytes, bags.row_bytes);
        char *own = bags.table + row * bags.row_bytes, *sum = bags.pooled + sample * bags.row_bytes;
        char *to = bags.is_reverse ? own : sum, *from = bags.is_reverse ? sum : own;
        if (bags.is_double) ADD(double)
        else ADD(float)
    }
}

INLINE void add_strip(const int is_double, const int looks_ahead, const Bags *bags, int64_t token,
                      int64_t end, const char *column, char *target) {
    const int64_t *ids = bags->ids, row_bytes = bags->row_bytes;
    Singles sums[VECTORS] = {0};
    for (; token < end; token++) {
        if (looks_ahead && token + LOOKAHEAD < bags->tokens)
            prefetch(column + ids[token + LOOKAHEAD] * row_bytes, STRIP_BYTES);
        if ((uint64_t)ids[token] >= (uint64_t)bags->table_rows) continue;
        const Singles *row = (const Singles *)(column + ids[token] * row_bytes);
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[v] = is_double ? (Singles)((Doubles)sums[v] + (Doubles)row[v]) : sums[v] + row[v];
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) ((Singles *)target)[v] = sums[v];
}

/* For wide rows, a strip at a time. The last strip may overlap the one before it. */
INLINE void add_in_registers(const int is_double, const int looks_ahead, const Bags bags) {
    const int64_t last = bags.row_bytes - STRIP_BYTES;
    for (int64_t sample = 0, token = 0, end; sample < bags.samples; sample++, token = end) {
        end = end_of(&bags, sample, token);
        for (int64_t next = 0; next < bags.row_bytes; next += STRIP_BYTES) {
            const int64_t start = next < last ? next : last;
            add_strip(is_double, looks_ahead, &bags, token, end, bags.table + start,
                      bags.pooled + sample * bags.row_bytes + start);
        }
    }
}

/* Each row of the table is the bag of the samples that use it. Listing those first lets a row be
   written once, and not once for each of its tokens. */
static Bags inverted(const Bags bags) {
    int64_t *marks = bags.spare, *users = bags.spare + bags.table_rows, total = 0;
    memset(marks, 0, bags.table_rows * sizeof *marks);
    FOR_EACH_USE(bags) marks[row]++;
    for (int64_t row = 0; row < bags.table_rows; row++) {
        const int64_t uses = marks[row];
        marks[row] = total;
        total += uses;
    }
    FOR_EACH_USE(bags) users[marks[row]++] = sample;
    for (int64_t row = bags.table_rows - 1; row > 0; row--) marks[row] -= marks[row - 1];
    return (Bags){.samples = bags.table_rows, .tokens = total, .table_rows = bags.samples,
                  .row_bytes = bags.row_bytes, .ids = users, .lengths = marks,
                  .table = bags.pooled, .pooled = bags.table};
}

void dpt_bags(const Bags *bags) {
    if (bags->row_bytes < STRIP_BYTES || (bags->is_reverse && !bags->spare)) add_in_memory(*bags);
    else if (bags->is_reverse && bags->is_double) add_in_registers(1, 0, inverted(*bags));
    else if (bags->is_reverse) add_in_registers(0, 0, inverted(*bags));
    else if (bags->is_double) add_in_registers(1, 1, *bags);
    else add_in_registers(0, 1, *bags);
}
