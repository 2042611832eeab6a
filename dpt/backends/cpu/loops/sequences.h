/* Which neighbours in a sequence of large loops can run band by band, so that what one leaves is
   still in the cache for the next. A band is the same share of each loop's outermost axis. */

#include "../include/threads.h"
#include "loop.h"

enum { BAND_ELEMENTS = 32 * 1024, LEAST_BANDED = 8 * BAND_ELEMENTS, MOST_BANDED_LOOPS = 16 };

typedef struct {
    int64_t count;
    const Loop *const *loops;
} Sequence;

/* A loop along a single axis has one of size 1 in front. */
INLINE int64_t outer_axis(const Loop *loop) { return loop->shape[0] == 1; }

INLINE int64_t outer_size(const Loop *loop) { return loop->shape[outer_axis(loop)]; }

static int64_t element_count(const Loop *loop) {
    int64_t count = 1;
    for (int64_t axis = 0; axis < loop->axes; axis++) count *= loop->shape[axis];
    return count;
}

/* The bytes from an operand's first element to the end of its last, over the axes from `first`. */
static int64_t reach_of(const Loop *loop, const Operand *operand, int64_t first) {
    int64_t bytes = operand->itemsize;
    for (int64_t axis = first; axis < loop->axes; axis++)
        bytes += (loop->shape[axis] - 1) * operand->strides[axis];
    return bytes;
}

/* Whether its bands are independent, and each has a stretch of each operand, or else all of it. */
static int has_bands(const Loop *loop) {
    const int64_t outer = outer_axis(loop);
    if (loop->ids || is_reduced(loop, outer)) return 0;
    if (outer && loop->first_reduction < loop->count) return 0;
    for (const Operand *x = loop->operands; x < loop->operands + loop->count; x++) {
        if (x->addends > 1) return 0;
        for (int64_t axis = 0; axis < loop->axes; axis++)
            if (x->strides[axis] < 0) return 0;
        if (x->strides[outer] && x->strides[outer] < reach_of(loop, x, outer + 1)) return 0;
    }
    return 1;
}

typedef enum { APART, IN_STEP, ENTANGLED } Relation;

/* ENTANGLED if a band of one loop may write what another band of the other loop touches. */
static Relation relation_of(const Loop *first, const Loop *second) {
    Relation relation = APART;
    for (int64_t i = 0; i < first->count; i++)
        for (int64_t j = 0; j < second->count; j++) {
            const Operand *x = first->operands + i, *y = second->operands + j;
            if (x->data + reach_of(first, x, 0) <= y->data) continue;
            if (y->data + reach_of(second, y, 0) <= x->data) continue;
            const int64_t span = x->strides[outer_axis(first)] * outer_size(first);
            const int64_t other_span = y->strides[outer_axis(second)] * outer_size(second);
            if (x->data == y->data && span && span == other_span) relation = IN_STEP;
            else if (i >= first->inputs || j >= second->inputs) return ENTANGLED;
        }
    return relation;
}

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

/* Each loop's outer axis has so many equal `units`, and a band is a range of them. */
typedef struct {
    Sequence sequence;
    int64_t units, bands, threads;
    unsigned float_mode;
} Banding;

/* For as many of the first loops as can go together, which may be just one. */
static Banding banding_of(Sequence all) {
    Banding plan = {{1, all.loops}, outer_size(all.loops[0])};
    int64_t elements = element_count(all.loops[0]);
    if (elements < LEAST_BANDED || !has_bands(all.loops[0])) return plan;
    for (int64_t next = 1; next < least(all.count, MOST_BANDED_LOOPS); next++) {
        const Loop *loop = all.loops[next];
        if (!has_bands(loop)) break;
        Relation closest = APART;
        for (int64_t k = 0; k < next; k++)
            closest = greatest(closest, relation_of(all.loops[k], loop));
        elements = greatest(elements, element_count(loop));
        const int64_t units = common_divisor(plan.units, outer_size(loop));
        const int64_t threads = threads_for(elements), fewest = 4 * threads;
        if (closest != IN_STEP || units < fewest || elements / units > 2 * BAND_ELEMENTS) break;
        const int64_t bands = least(units, greatest(elements / BAND_ELEMENTS, fewest));
        plan = (Banding){{next + 1, all.loops}, units, bands, threads, float_mode()};
    }
    return plan;
}
