/* Memory that is soon needed is asked for a few lines at a time, from within the arithmetic. Asked
   for all at once, it would stall the core as long as reading it does. */

#include "../include/vectors.h"

typedef struct {
    const float *start, *stop;
} Span;

INLINE Span span_of(const float *start, int64_t count) { return (Span){start, start + count}; }

INLINE Span part_of(Span span, int64_t index, int64_t count) {
    const int64_t step = parts_of(span.stop - span.start, count);
    const int64_t start = least(index * step, span.stop - span.start);
    return span_of(span.start + start, least(step, span.stop - span.start - start));
}

enum { MOST_SPANS = 12 };

typedef struct {
    int64_t burst; /* lines at each turn */
    Span current;
    int64_t count, next, lines;
    Span spans[MOST_SPANS];
} Wanted;

INLINE void want_nothing(Wanted *wanted) { wanted->count = wanted->lines = 0; }

INLINE void want(Wanted *wanted, Span span) {
    if (span.start >= span.stop || wanted->count == MOST_SPANS) return;
    wanted->spans[wanted->count++] = span;
    wanted->lines += parts_of(span.stop - span.start, LINE);
}

/* Spreads what is wanted over so many calls of `fetch`. */
INLINE void pace(Wanted *wanted, int64_t turns) {
    wanted->burst = parts_of(wanted->lines, greatest(turns, 1));
    wanted->current = wanted->spans[0], wanted->next = 1;
}

INLINE void fetch(Wanted *wanted) {
    if (!wanted->burst) return;
    const float *line = wanted->current.start, *stop = line + wanted->burst * LINE;
    do __builtin_prefetch(line, 0, 2);
    while ((line += LINE) < stop);
    wanted->current.start = line;
    if (line < wanted->current.stop) return;
    if (wanted->next < wanted->count) wanted->current = wanted->spans[wanted->next++];
    else wanted->burst = 0;
}
