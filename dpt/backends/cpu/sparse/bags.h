/* Sums of a table's rows by sample. Bags is mirrored in bags.py.
   A short sum is taken in the order of the tokens, whichever way it is made; a long one pairwise.
   No id and no length, whatever its value, can lead outside the arrays. */

#include <stdint.h>
#include <string.h>

#include "../include/summation.h"

typedef struct {
    int64_t is_double, is_reverse, is_worth_inverting;
    int64_t samples, tokens, table_rows, row_bytes;
    const int64_t *ids, *lengths;
    char *table, *pooled;
    int64_t *spare; /* table_rows + tokens numbers, if the bags may have to be inverted */
} Bags;

enum { LOOKAHEAD = 40, CACHE_LINE = 64, VECTOR_BYTES = 32, VECTORS = 8 };
enum { STRIP_BYTES = VECTORS * VECTOR_BYTES };

#define INLINE static inline __attribute__((always_inline))
#define OUTLINED static __attribute__((noinline))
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
    _Pragma("omp simd") for (uint64_t i = 0; i < bytes / sizeof(T); i++)                    \
        ((T *)to)[i] += ((const T *)from)[i];

INLINE void add(int64_t is_double, char *to, const char *from, int64_t bytes) {
    if (is_double) ADD(double)
    else ADD(float)
}

static void add_in_memory(const Bags bags, int into_table) {
    if (into_table) memset(bags.table, 0, bags.table_rows * bags.row_bytes);
    else memset(bags.pooled, 0, bags.samples * bags.row_bytes);
    FOR_EACH_USE(bags) {
        if (token + LOOKAHEAD < bags.tokens)
            prefetch(bags.table + bags.ids[token + LOOKAHEAD] * bags.row_bytes, bags.row_bytes);
        char *own = bags.table + row * bags.row_bytes, *sum = bags.pooled + sample * bags.row_bytes;
        add(bags.is_double, into_table ? own : sum, into_table ? sum : own, bags.row_bytes);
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

/* The short samples of wide rows, a strip at a time. The last strip may overlap the one before.
   Returns how many samples come up to the last long one. */
INLINE int64_t add_in_registers(const int is_double, const int looks_ahead, const Bags bags) {
    const int64_t last = bags.row_bytes - STRIP_BYTES;
    int64_t unfinished = 0;
    for (int64_t sample = 0, token = 0, end; sample < bags.samples; sample++, token = end) {
        if ((end = end_of(&bags, sample, token)) - token > LONGEST_PLAIN_SUM) {
            unfinished = sample + 1;
            continue;
        }
        for (int64_t next = 0; next < bags.row_bytes; next += STRIP_BYTES) {
            const int64_t start = next < last ? next : last;
            add_strip(is_double, looks_ahead, &bags, token, end, bags.table + start,
                      bags.pooled + sample * bags.row_bytes + start);
        }
    }
    return unfinished;
}

OUTLINED int64_t add_short_samples(const Bags *bags) {
    if (bags->is_reverse && bags->is_double) return add_in_registers(1, 0, *bags);
    if (bags->is_reverse) return add_in_registers(0, 0, *bags);
    return bags->is_double ? add_in_registers(1, 1, *bags) : add_in_registers(0, 1, *bags);
}

/* A strip of one sample's sum, or all of it if the rows are narrower. */
static void add_pairwise(const Bags *bags, int64_t token, int64_t end, const char *column,
                         char *target) {
    const int64_t bytes = bags->row_bytes < STRIP_BYTES ? bags->row_bytes : STRIP_BYTES;
    if (end - token > LONGEST_PLAIN_SUM / 2) {
        _Alignas(VECTOR_BYTES) char later[STRIP_BYTES];
        const int64_t middle = (token + end) / 2;
        add_pairwise(bags, token, middle, column, target);
        add_pairwise(bags, middle, end, column, later);
        add(bags->is_double, target, later, bytes);
    } else if (bytes < STRIP_BYTES) {
        for (memset(target, 0, bytes); token < end; token++)
            if ((uint64_t)bags->ids[token] < (uint64_t)bags->table_rows)
                add(bags->is_double, target, column + bags->ids[token] * bytes, bytes);
    } else if (bags->is_double) add_strip(1, 1, bags, token, end, column, target);
    else if (bags->is_reverse) add_strip(0, 0, bags, token, end, column, target);
    else add_strip(0, 1, bags, token, end, column, target);
}

OUTLINED void add_long_samples(const Bags bags) {
    const int64_t last = bags.row_bytes < STRIP_BYTES ? 0 : bags.row_bytes - STRIP_BYTES;
    for (int64_t sample = 0, token = 0, end; sample < bags.samples; sample++, token = end) {
        if ((end = end_of(&bags, sample, token)) - token <= LONGEST_PLAIN_SUM) continue;
        for (int64_t next = 0; next < bags.row_bytes; next += STRIP_BYTES) {
            const int64_t start = next < last ? next : last;
            add_pairwise(&bags, token, end, bags.table + start,
                         bags.pooled + sample * bags.row_bytes + start);
        }
    }
}

static void add_samples(Bags bags) {
    if (bags.row_bytes >= STRIP_BYTES) bags.samples = add_short_samples(&bags);
    else add_in_memory(bags, 0);
    add_long_samples(bags);
}
