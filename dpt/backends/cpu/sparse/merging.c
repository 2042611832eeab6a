/* A sparse update straight from a batch's tokens. Its structures are mirrored in merging.py.

   The tokens are sorted by id, and their gradients are added up for a few ids at a time, which a
   generated loop then applies. Each worker of a host takes the ids that hash to it. A row's sum has
   the same terms in the same order whoever takes it, so that changes no bit. */

#include "../include/threads.h"
#include "bags.h"

enum { MOST_ROWS = 128, DIGIT_BITS = 11, SAMPLE_BITS = 32 };

/* One thread's loop over some rows, and the memory in which that finds their ids and gradients. */
typedef struct {
    void (*loop)(const void *);
    const void *argument;
    int64_t *rows, *ids;
    char *gradients;
} Lane;

typedef struct {
    int64_t rank, size, is_double, row_bytes, table_rows;
    int64_t samples, tokens;
    const int64_t *ids, *lengths; /* without lengths, each token is a sample */
    char *gradients;              /* a row for each sample */
    uint64_t *spare;              /* two numbers for each token, and one more */
    int64_t most_rows, lane_count;
    const Lane *lanes;
} Merge;

/* Narrow rows go in groups, so that workers seldom write to one line of the cache. */
INLINE int is_own(const Merge *merge, uint64_t id) {
    const uint64_t hash = (id * merge->row_bytes / (2 * CACHE_LINE) + 1) * 0x9E3779B97F4A7C15;
    return ((hash >> 32) * merge->size >> 32 == merge->rank) & (id < merge->table_rows);
}

/* A key is a token's id and then its sample. Whose a token is cannot be predicted, so no branch
   depends on that. Returns the number of keys. */
static int64_t list_own(const Merge merge, uint64_t *keys) {
    const Bags bags = {.tokens = merge.tokens, .lengths = merge.lengths};
    int64_t count = 0;
    for (int64_t sample = 0, token = 0; sample < merge.samples; sample++)
        for (const int64_t end = merge.lengths ? end_of(&bags, sample, token) : token + 1;
             token < end; token++) {
            keys[count] = (uint64_t)merge.ids[token] << SAMPLE_BITS | sample;
            count += is_own(&merge, merge.ids[token]);
        }
    return count;
}

typedef struct {
    const Merge *merge;
    uint64_t *keys, *spare;
    int64_t count, parts;
} Sorted;

/* A radix sort by id, which keeps each id's tokens in order. */
static void sort(Sorted *job) {
    const int bits = 64 - __builtin_clzll(job->merge->table_rows);
    const int passes = (bits + DIGIT_BITS - 1) / DIGIT_BITS, width = (bits + passes - 1) / passes;
    const int64_t count = job->count, mask = (1 << width) - 1;
    for (int shift = SAMPLE_BITS; shift < SAMPLE_BITS + bits; shift += width) {
        uint64_t *from = job->keys, *to = job->spare;
        uint32_t starts[1 << DIGIT_BITS];
        memset(starts, 0, sizeof *starts << width);
        for (int64_t i = 0; i < count; i++) starts[from[i] >> shift & mask]++;
        for (int64_t digit = 0, total = 0; digit <= mask; digit++) {
            const int64_t uses = starts[digit];
            starts[digit] = total, total += uses;
        }
        for (int64_t i = 0; i < count; i++) to[starts[from[i] >> shift & mask]++] = from[i];
        job->keys = to, job->spare = from;
    }
}

/* No id's tokens are in two parts. */
static int64_t start_of(const Sorted *job, int64_t part) {
    int64_t i = job->count * part / job->parts;
    while (i && i < job->count && job->keys[i] >> SAMPLE_BITS == job->keys[i - 1] >> SAMPLE_BITS) i++;
    return i;
}

static void update_part(const void *sorted, int64_t part, int64_t thread) {
    const Sorted *job = sorted;
    const Merge *merge = job->merge;
    const Lane lane = merge->lanes[thread];
    const uint64_t *keys = job->keys;
    int64_t *users = (int64_t *)job->spare, uses[MOST_ROWS];
    for (int64_t i = start_of(job, part), stop = start_of(job, part + 1); i < stop;) {
        const int64_t first = i;
        int64_t rows = 0;
        for (; rows < merge->most_rows && i < stop; rows++) {
            const int64_t start = i, id = lane.ids[rows] = keys[i] >> SAMPLE_BITS;
            for (; i < stop && keys[i] >> SAMPLE_BITS == id; i++) users[i] = (uint32_t)keys[i];
            uses[rows] = i - start;
        }
        add_samples((Bags){.is_double = merge->is_double, .is_reverse = 1, .samples = rows,
                           .tokens = i - first, .table_rows = merge->samples,
                           .row_bytes = merge->row_bytes, .ids = users + first, .lengths = uses,
                           .table = merge->gradients, .pooled = lane.gradients});
        *lane.rows = rows;
        lane.loop(lane.argument);
    }
}

void dpt_merge_and_update(const Merge *merge) {
    Sorted job = {merge, merge->spare, merge->spare + merge->tokens + 1};
    job.count = list_own(*merge, job.keys);
    sort(&job);
    const int64_t wanted = threads_for(job.count * merge->row_bytes / 16);
    const int64_t threads = wanted < merge->lane_count ? wanted : merge->lane_count;
    job.parts = threads > 1 ? 16 * threads : 1; /* rare ids take far longer for each token */
    for_each_item(update_part, &job, job.parts, threads);
}
