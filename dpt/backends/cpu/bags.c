/* Sums of a table's rows by sample, the reverse, and the ranking of ids. Mirrored in bags.py.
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
                    char *upcoming = (char *)(table + bags->ids[token + LOOKAHEAD] * width);  \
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

typedef struct {
    int64_t count, distinct_count, bits;
    const int64_t *ids, *distinct;
    int64_t *ranks;
    int32_t *slots; /* 2^bits of them, which is more than distinct_count */
} Ranks;

/* The slot that holds the id's rank, or the empty one in which it belongs. */
static inline int32_t *slot_of(const Ranks *job, int64_t id) {
    uint64_t slot = id * 0x9E3779B97F4A7C15u >> (64 - job->bits);
    while (job->slots[slot] >= 0 && job->distinct[job->slots[slot]] != id)
        slot = (slot + 1) & ((1ull << job->bits) - 1);
    return job->slots + slot;
}

/* Each id's place among the distinct ones. Hashing keeps the cost apart from the table's size. */
void dpt_ranks(const Ranks *job) {
    memset(job->slots, -1, sizeof(int32_t) << job->bits);
    for (int64_t i = 0; i < job->distinct_count; i++) *slot_of(job, job->distinct[i]) = i;
    for (int64_t i = 0; i < job->count; i++) job->ranks[i] = *slot_of(job, job->ids[i]);
}
