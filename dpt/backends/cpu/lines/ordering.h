/* Ranking and searching. NaN counts as the largest, and ties keep their order. */

#include <string.h>

/* A key is an unsigned number in the elements' order. An entry is a key above a position, so no
   two are equal. */
#if ITEMSIZE == 4
typedef uint32_t Key;
typedef uint64_t Entry;
#else
typedef uint64_t Key;
typedef unsigned __int128 Entry;
#endif

enum { KEY_BITS = 8 * ITEMSIZE, BLOCK = 32 };
#define SIGN ((Key)1 << (KEY_BITS - 1))
#define LAST_KEY (~(Key)0)

INLINE Key key_of(T x) {
    const Key bits = (union { T x; Key bits; }){x}.bits;
    if (!IS_FLOAT) return bits ^ SIGN;
    return x != x ? LAST_KEY : bits & SIGN ? -bits : bits | SIGN; /* both zeros give SIGN */
}

INLINE Entry entry_of(Key key, int64_t position) { return (Entry)key << KEY_BITS | position; }

/* NumPy's argmin takes a NaN as the smallest. */
INLINE Key extreme_key(T x, Key flip) { return x != x ? LAST_KEY : key_of(x) ^ flip; }

/* The option is 1 for the largest element, and 0 for the smallest. */
void dpt_extreme(const Job *job, const T *x, const void *none, int64_t *found, void *work) {
    enum { RUN = 8 * BLOCK };
    const int64_t length = job->operands[FIRST].length;
    const Key flip = job->option ? 0 : LAST_KEY;
    Key best = 0;
    int64_t position = 0;
    if (length < BLOCK) {
        Entry entry = 0;
        for (int64_t i = 0; i < length; i++) {
            const Entry own = entry_of(extreme_key(x[i], flip), BLOCK - i);
            entry = own > entry ? own : entry;
        }
        *found = BLOCK - (Key)entry;
        return;
    }
    for (int64_t start = 0; start < length; start += RUN) {
        const int64_t stop = length - start < RUN ? length : start + RUN;
        Key most = 0;
        _Pragma("omp simd reduction(max: most)") for (int64_t i = start; i < stop; i++) {
            const Key key = extreme_key(x[i], flip);
            most = key > most ? key : most;
        }
        if (most > best) best = most, position = start;
    }
    while (extreme_key(x[position], flip) != best) position++;
    *found = position;
}

/* Moves the `count` least entries to the front, with the greatest of them last. */
static void select_least(Entry *entries, int64_t length, int64_t count) {
    uint64_t random = length; /* so that no usual order of the input makes this slow */
    while (length > 1) {
        random = random * 6364136223846793005u + 1442695040888963407u;
        const int64_t chosen = (random >> 32) * length >> 32;
        const Entry pivot = entries[chosen];
        entries[chosen] = entries[length - 1];
        int64_t less = 0;
        for (int64_t i = 0; i < length - 1; i++) { /* with no branch to mispredict */
            const Entry entry = entries[i];
            entries[i] = entries[less], entries[less] = entry;
            less += entry < pivot;
        }
        entries[length - 1] = entries[less], entries[less] = pivot;
        if (less + 1 == count) return;
        if (less >= count) length = less;
        else entries += less + 1, length -= less + 1, count -= less + 1;
    }
}

/* Returns them in order, in one of the two arrays. Those with equal keys must be in order. */
static Entry *sort_entries(Entry *entries, Entry *spare, int64_t count) {
    if (count <= BLOCK) {
        for (int64_t i = 0; i < count; i++) {
            int64_t rank = 0;
            for (int64_t j = 0; j < count; j++) rank += entries[j] < entries[i];
            spare[rank] = entries[i];
        }
        return spare;
    }
    uint32_t counts[ITEMSIZE][256] = {{0}}; /* a radix sort, by bytes */
    for (int64_t i = 0; i < count; i++)
        _Pragma("GCC unroll 8") for (int byte = 0; byte < ITEMSIZE; byte++)
            counts[byte][(uint8_t)(entries[i] >> (KEY_BITS + 8 * byte))]++;
    for (int byte = 0; byte < ITEMSIZE; byte++) {
        uint32_t *places = counts[byte];
        if (places[(uint8_t)((Key)(entries[0] >> KEY_BITS) >> 8 * byte)] == count) continue;
        for (uint32_t digit = 0, total = 0; digit < 256; digit++)
            total += places[digit], places[digit] = total - places[digit];
        for (int64_t i = 0; i < count; i++)
            spare[places[(uint8_t)((Key)(entries[i] >> KEY_BITS) >> 8 * byte)]++] = entries[i];
        Entry *sorted = spare;
        spare = entries, entries = sorted;
    }
    return entries;
}

/* Keeps the `count` least of so many entries, in their order. Returns the greatest key kept. */
static Key keep_least(Entry *entries, Entry *spare, int64_t length, int64_t count) {
    select_least(memcpy(spare, entries, length * sizeof(Entry)), length, count);
    const Entry greatest = spare[count - 1];
    for (int64_t i = 0, kept = 0; i < length; i++) {
        const Entry entry = entries[kept] = entries[i];
        kept += entry <= greatest;
    }
    return greatest >> KEY_BITS;
}

/* The option is 1 for the largest elements. Candidates pile up until there are twice as many as
   are wanted. The worst that is then kept sets a bar, which most later blocks fail as a whole. */
void dpt_top(const Job *job, const T *x, const void *none, int64_t *found, Entry *entries) {
    const int64_t length = job->operands[FIRST].length, wanted = job->operands[RESULT].length;
    const int64_t enough = 2 * wanted + BLOCK / 2, room = length < enough ? length : enough + BLOCK;
    const Key flip = job->option ? LAST_KEY : 0;
    Entry *spare = entries + room;
    int64_t count = 0;
    for (; count < length && count < enough; count++)
        entries[count] = entry_of(key_of(x[count]) ^ flip, count);
    Key bar = 0;
    for (int64_t start = count; start < length; start += BLOCK) {
        if (count >= enough) bar = keep_least(entries, spare, count, wanted), count = wanted;
        if (length - start >= BLOCK) {
            Key passes = 0;
            _Pragma("omp simd reduction(|: passes)") for (int i = 0; i < BLOCK; i++)
                passes |= (key_of(x[start + i]) ^ flip) < bar;
            if (!passes) continue;
        }
        for (int64_t i = start; i < length && i < start + BLOCK; i++) {
            const Key key = key_of(x[i]) ^ flip;
            entries[count] = entry_of(key, i);
            count += key < bar;
        }
    }
    if (count > wanted && count > BLOCK / 2)
        keep_least(entries, spare, count, wanted), count = wanted;
    const Entry *sorted = sort_entries(entries, spare, count);
    for (int64_t i = 0; i < wanted; i++) found[i] = (Key)sorted[i];
}

/* The option is 1 to go to the right of equal elements. Searches overlap, a block at a time. */
void dpt_search(const Job *job, const T *line, const T *values, int64_t *found, void *work) {
    const int64_t length = job->operands[FIRST].length, count = job->operands[SECOND].length;
    const int is_right = job->option;
    for (int64_t start = 0; start < count; start += BLOCK) {
        const int64_t stop = count - start < BLOCK ? count : start + BLOCK;
        memset(found + start, 0, (stop - start) * sizeof *found);
        for (int64_t bit = (int64_t)1 << (63 - __builtin_clzll(length)); bit; bit /= 2)
            _Pragma("omp simd") for (int64_t i = start; i < stop; i++) {
                const int64_t trial = found[i] + bit;
                const Key met = key_of(line[(trial < length ? trial : length) - 1]);
                const Key own = key_of(values[i]);
                const int64_t is_before = (met < own) | (is_right & (met == own));
                found[i] += bit & -((trial <= length) & is_before);
            }
    }
}
