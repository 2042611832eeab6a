/* Products with many zeros. About half of what a ReLU gives is zero, and so is half of the gradient
   that it passes back. Listing the other elements and skipping the rest saves that much arithmetic.
   Each listed element multiplies one row of a slab of the dense operand, held in the cache. */

#include "../include/threads.h"
#include "product.h"

enum { SLAB_VECTORS = 8, SLAB_WIDTH = SLAB_VECTORS * LANES, SLAB_DEPTH = LANES == 16 ? 64 : 112 };
enum { LISTED_ROWS = 512, SAMPLES = 512, SMALLEST_SIDE = 128 };
/* With 16 lanes a dense product loads less for each multiplication, and is harder to beat. */
enum { MOST_NONZERO_SAMPLES = SAMPLES * (LANES == 16 ? 4 : 6) / 10 };

typedef Vector SlabRow[SLAB_VECTORS];
typedef enum { NEITHER, LEFT, RIGHT } Side;

typedef struct {
    float *values;
    uint8_t *depths; /* of each value, within its slab */
    uint8_t *counts; /* of the values for each slab and row */
} Listing;

static int nonzero_samples(Matrix x, int64_t rows, int64_t columns) {
    int count = 0;
    for (uint32_t i = 0; i < SAMPLES; i++) /* the golden ratio spreads them over the columns */
        count += element(x, i * rows / SAMPLES, (i * 2654435769u * (uint64_t)columns) >> 32) != 0;
    return count;
}

/* The operand whose zeros are worth skipping. */
static Side sparse_side(const Product *p) {
    if (p->is_bfloat16 || least(p->k, least(p->m, p->n)) < SMALLEST_SIDE) return NEITHER;
    const int in_a = nonzero_samples(p->a, p->m, p->k), in_b = nonzero_samples(p->b, p->k, p->n);
    return least(in_a, in_b) > MOST_NONZERO_SAMPLES ? NEITHER : in_a <= in_b ? LEFT : RIGHT;
}

static void list_nonzeros(Matrix x, int64_t rows, int64_t depth, Listing listing) {
    enum { GROUP = 32 };
    _Alignas(64) float group[GROUP][SLAB_DEPTH];
    for (int64_t top = 0; top < depth; top += SLAB_DEPTH) {
        const int64_t length = least(SLAB_DEPTH, depth - top);
        if (length < SLAB_DEPTH) memset(group, 0, sizeof group);
        for (int64_t row = 0; row < rows; row++) {
            const int64_t members = least(GROUP, rows - row);
            if (row % GROUP == 0) copy_block(*group, SLAB_DEPTH, from(x, row, top), members, length);
            int64_t count = 0;
            for (int64_t k = 0; k < length; k += LANES) {
                const Vector values = *(Vector *)&group[row % GROUP][k];
                const unsigned set = nonzero_lanes(values);
                *(Vector *)(listing.values + count) = permuted(values, lane_numbers(set));
                store_lane_numbers(listing.depths + count, set, k);
                count += __builtin_popcount(set);
            }
            *listing.counts++ = count;
            listing.values += count;
            listing.depths += count;
        }
    }
}

/* Returns whether all of it is finite. Zero times infinity is NaN, so otherwise nothing may be
   skipped. */
static int fill_slab(SlabRow *slab, Matrix x, int64_t depth, int64_t width) {
    if (width < SLAB_WIDTH) memset(slab, 0, depth * sizeof(SlabRow));
    copy_block((float *)slab, SLAB_WIDTH, x, depth, width);
    SlabRow probes = {0};
    for (int64_t k = 0; k < depth; k++)
        UNROLLED for (int v = 0; v < SLAB_VECTORS; v++) probes[v] += slab[k][v] * 0;
    for (int v = 1; v < SLAB_VECTORS; v++) probes[0] += probes[v];
    return !nonzero_lanes(probes[0]);
}

static Listing add_slab(SlabRow *strip, int64_t rows, SlabRow *slab, Listing listing) {
    for (int64_t row = 0; row < rows; row++) {
        SlabRow sums;
        UNROLLED for (int v = 0; v < SLAB_VECTORS; v++) sums[v] = strip[row][v];
        const int64_t count = *listing.counts++;
        for (int64_t i = 0; i < count; i++) {
            const Vector *right = slab[listing.depths[i]];
            __asm__("" : "+r"(right)); /* one register as the address keeps each load fused */
            UNROLLED for (int v = 0; v < SLAB_VECTORS; v++) sums[v] += listing.values[i] * right[v];
        }
        listing.values += count;
        listing.depths += count;
        UNROLLED for (int v = 0; v < SLAB_VECTORS; v++) strip[row][v] = sums[v];
    }
    return listing;
}

static void store_strip(Matrix c, SlabRow *strip, int64_t rows, int64_t width, Side side) {
    const Matrix source = {strip, SLAB_WIDTH, 1};
    if (side == LEFT) copy_block((float *)c.data, c.row_stride, source, rows, width);
    else copy_block((float *)c.data, c.column_stride, transposed(source), width, rows);
}

/* Returns whether it could. If not, it may have written to c, so that must not be the addend. */
OUTLINED int multiply_skipping(const Product *p, Side side) {
    OFF_STACK SlabRow strip[LISTED_ROWS], slab[SLAB_DEPTH];
    const int is_left = side == LEFT;
    const Matrix sparse = is_left ? p->a : transposed(p->b), c = is_left ? p->c : transposed(p->c);
    const Matrix dense = is_left ? p->b : transposed(p->a);
    const int64_t m = is_left ? p->m : p->n, n = is_left ? p->n : p->m, depth = p->k;
    const int64_t capacity = LISTED_ROWS * depth + LANES; /* it is written a vector at a time */
    uint8_t *memory = thread_scratch(6 * capacity);
    if (!memory) return 0;
    const Listing listing = {(float *)memory, memory + 4 * capacity, memory + 5 * capacity};
    for (int64_t row = 0; row < m; row += LISTED_ROWS) {
        const int64_t rows = least(LISTED_ROWS, m - row);
        list_nonzeros(from(sparse, row, 0), rows, depth, listing);
        for (int64_t column = 0; column < n; column += SLAB_WIDTH) {
            const int64_t width = least(SLAB_WIDTH, n - column);
            Listing rest = listing;
            memset(strip, 0, rows * sizeof(SlabRow));
            for (int64_t k = 0; k < depth; k += SLAB_DEPTH) {
                const int64_t length = least(SLAB_DEPTH, depth - k);
                if (!fill_slab(slab, from(dense, k, column), length, width)) return 0;
                rest = add_slab(strip, rows, slab, rest);
            }
            store_strip(from(c, row, column), strip, rows, width, side);
        }
    }
    if (p->addend.data) add_block(p->c, p->addend, p->m, p->n);
    return 1;
}
