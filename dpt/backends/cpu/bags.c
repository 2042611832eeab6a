/* Sums of a table's rows by sample, and the reverse. Mirrored in bags.py.
   No id and no length, whatever its value, can lead outside the arrays. */

#include <stdint.h>
#include <string.h>

typedef struct {
    int64_t is_double, is_reverse;
    int64_t samples, tokens, table_rows, width;
    const int64_t *ids, *lengths;
    void *table, *pooled;
} Bags;

enum { LOOKAHEAD = 8, CACHE_LINE = 64 };

#define DEFINE(name, T)                                                                       \
    static void name(const Bags *bags) {                                                      \
        const int64_t width = bags->width;                                                    \
        T *table = bags->table, *pooled = bags->pooled;                                       \
        if (bags->is_reverse) memset(table, 0, bags->table_rows * width * sizeof(T));         \
        else memset(pooled, 0, bags->samples * width * sizeof(T));                            \
        for (int64_t sample = 0, token = 0; sample < bags->samples; sample++) {               \
            for (int64_t n = bags->lengths[sample]; n > 0 && token < bags->tokens; n--) {     \
                if (token + LOOKAHEAD < bags->tokens) {                                       \
                    const char *upcoming = (char *)(table + bags->ids[token + LOOKAHEAD] * width); \
                    for (uint64_t i = 0; i < width * sizeof(T); i += CACHE_LINE)              \
                        __builtin_prefetch(upcoming + i);                                     \
                }                                                                             \
                const uint64_t id = bags->ids[token++];                                       \
                if (id >= (uint64_t)bags->table_rows) continue;                               \
                T *row = table + id * width, *sum = pooled + sample * width;                  \
                T *restrict to = bags->is_reverse ? row : sum;                                \
                const T *restrict from = bags->is_reverse ? sum : row;                        \
                _Pragma("omp simd") for (int64_t i = 0; i < width; i++) to[i] += from[i];     \
            }                                                                                 \
        }                                                                                     \
    }

DEFINE(single_bags, float)
DEFINE(double_bags, double)

void dpt_bags(const Bags *bags) { (bags->is_double ? double_bags : single_bags)(bags); }
