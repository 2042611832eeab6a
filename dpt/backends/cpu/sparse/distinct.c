/* The distinct ids of a batch, and each id's rank among them. Ranks is mirrored in distinct.py.

   A bit for each possible id does both without sorting or searching. It is used only while that
   costs less, so the time follows the number of ids and not the size of their table. */

#include <stdint.h>
#include <stdlib.h>

enum { MOST_WORDS_AN_ID = 16 };

typedef struct {
    int64_t count, distinct_count;
    const int64_t *ids, *distinct;
    int64_t *ranks;
} Ranks;

/* The set of the ids, in `words` words and as many spare ones. Null if it would be too long. */
static uint64_t *bits_of(const int64_t *ids, int64_t count, int64_t uses, uint64_t *words) {
    uint64_t largest = 0; /* a negative id counts as huge */
    for (int64_t i = 0; i < count; i++) largest = (uint64_t)ids[i] > largest ? ids[i] : largest;
    *words = largest / 64 + 1;
    uint64_t *bits = *words / MOST_WORDS_AN_ID < (uint64_t)uses ? calloc(*words, 16) : NULL;
    for (int64_t i = 0; bits && i < count; i++) bits[ids[i] >> 6] |= 1ull << (ids[i] & 63);
    return bits;
}

/* Lists them in rising order and returns their number, or returns -1 if they must be sorted. */
int64_t dpt_distinct(const int64_t *ids, int64_t count, int64_t *distinct) {
    uint64_t words, *bits = bits_of(ids, count, count, &words);
    if (!bits) return -1;
    int64_t found = 0;
    for (uint64_t word = 0; word < words; word++)
        for (uint64_t rest = bits[word]; rest; rest &= rest - 1)
            distinct[found++] = word * 64 + __builtin_ctzll(rest);
    free(bits);
    return found;
}

static int64_t searched(const Ranks *job, int64_t id) {
    int64_t first = 0, length = job->distinct_count;
    for (; length > 1; length -= length / 2)
        first += job->distinct[first + length / 2 - 1] < id ? length / 2 : 0;
    return first + (length && job->distinct[first] < id);
}

void dpt_ranks(const Ranks *given) {
    const Ranks job = *given;
    uint64_t words, *bits = bits_of(job.distinct, job.distinct_count, job.count, &words);
    if (!bits) words = 0;
    uint64_t *before = bits + words;
    for (uint64_t word = 1; word < words; word++)
        before[word] = before[word - 1] + __builtin_popcountll(bits[word - 1]);
    for (int64_t i = 0; i < job.count; i++) {
        const uint64_t word = (uint64_t)job.ids[i] >> 6, lower = (1ull << (job.ids[i] & 63)) - 1;
        job.ranks[i] = word < words ? before[word] + __builtin_popcountll(bits[word] & lower)
                                    : searched(&job, job.ids[i]);
    }
    free(bits);
}
