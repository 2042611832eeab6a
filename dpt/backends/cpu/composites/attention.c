/* Attention and its gradient in single precision. Attention is mirrored in calls.py.

   A thread takes one head of one sample at a time, and of that a block of queries against all the
   keys that they see.

   Causal attention skips the keys that a block does not see. Zero times infinity is NaN, so a head
   that turns out to hold a number that is not finite is done again, with nothing skipped. */

#include "../include/threads.h"
#include "query_blocks.h"
#include "../../expressions.h"

typedef struct {
    const float *data;
    int64_t sample_stride, head_stride, row_stride, column_stride;
} Heads;

/* If there is a key, the dropout factors are drawn here. See ops/dropped_attention.py. */
typedef struct {
    const int64_t *starts;
    int64_t sample_stride, head_stride, row_stride;
    const uint64_t *key;
    const float *limit, *scale;
    const int64_t *columns; /* of a ragged batch's keys */
    int64_t column_stride;
} Dropout;

/* In a ragged batch the samples' rows follow each other. */
typedef struct {
    const int64_t *lengths; /* null if the batch is not ragged */
    int64_t stride;
    int64_t *starts; /* worked out at each run, with one more for the end */
} Samples;

typedef struct {
    int64_t samples, heads, queries, keys, width, value_width, is_causal;
    Heads q, k, v, bias, factors;
    Heads out; /* for a gradient, that of the result */
    Heads q_gradient, k_gradient, v_gradient;
    Dropout dropout;
    Samples of_queries, of_keys;
    void *spare; /* dpt_attention_bytes of memory, untouched unless a thread can get none */
} Attention;

typedef struct {
    int64_t sample, head, first, count;
} Rows;

/* One head, and the memory to work on it. */
typedef struct {
    int64_t queries, keys;
    Matrix q, bias, factors, out, q_gradient, k_gradient, v_gradient;
    const int64_t *starts, *key_columns;
    float scale;
    int skips, drops;
    Matrix k, v, q_rows, out_rows; /* dense copies, whose rows are padded to whole blocks */
    Lanes *columns, *weights, *pulls, *kept;
    float *k_sums, *v_sums;
    double *totals; /* for both of those, if there are many queries */
    Lookahead next;
} Head;

/* An item's part of `all` the queries or keys. */
static Rows rows_of(const Attention *job, Samples samples, int64_t all, int64_t item) {
    const int64_t sample = item / job->heads, head = item % job->heads;
    if (!samples.lengths) return (Rows){sample, head, 0, all};
    const int64_t *starts = samples.starts + sample;
    return (Rows){sample, head, starts[0], starts[1] - starts[0]};
}

INLINE Matrix matrix_of(Heads x, Rows rows) {
    const float *data = x.data + rows.sample * x.sample_stride + rows.head * x.head_stride;
    return (Matrix){data + rows.first * x.row_stride, x.row_stride, x.column_stride};
}

INLINE int is_all(Matrix x, float number) {
    return !x.row_stride && !x.column_stride && element(x, 0, 0) == number;
}

/* Gives the head's arrays their places from `memory` on, and returns where they end. */
static uintptr_t lay_out(const Attention *job, Head *h, uintptr_t memory) {
    const int64_t keys = round_up(h->keys, FEWEST_ROWS), has_sums = !!job->q_gradient.data;
    const int64_t has_totals = has_sums && h->queries > LONGEST_PLAIN_SUM;
    const int64_t k_stride = round_up(job->width, BLOCK);
    const int64_t v_stride = round_up(job->value_width, BLOCK);
    memory = round_up(memory, sizeof(Lanes));
#define TAKE(floats) (void *)((memory += (floats) * sizeof(float)) - (floats) * sizeof(float))
    h->k = (Matrix){TAKE(keys * k_stride), k_stride, 1};
    h->v = (Matrix){TAKE(keys * v_stride), v_stride, 1};
    h->q_rows = (Matrix){TAKE(BLOCK * k_stride), k_stride, 1};
    h->out_rows = (Matrix){TAKE(BLOCK * v_stride), v_stride, 1};
    h->columns = TAKE(BLOCK * greatest(k_stride, v_stride));
    h->weights = TAKE(BLOCK * keys), h->pulls = TAKE(BLOCK * keys), h->kept = TAKE(BLOCK * keys);
    h->k_sums = TAKE(has_sums * keys * k_stride), h->v_sums = TAKE(has_sums * keys * v_stride);
    h->totals = TAKE(has_totals * 2 * keys * (k_stride + v_stride));
#undef TAKE
    return memory;
}

static int64_t bytes_for(const Attention *job, int64_t queries, int64_t keys) {
    return lay_out(job, &(Head){queries, keys}, 0) + sizeof(Lanes);
}

int64_t dpt_attention_bytes(const Attention *job) { return bytes_for(job, job->queries, job->keys); }

static void look_ahead(const Attention *job, Lookahead *next, int64_t item) {
    const Rows queries = rows_of(job, job->of_queries, job->queries, item);
    const Rows keys = rows_of(job, job->of_keys, job->keys, item);
    const struct {
        const Heads *x;
        const Rows *rows;
        int64_t width;
    } operands[MOST_OPERANDS] = {
        {&job->v_gradient, &keys, job->value_width}, {&job->k_gradient, &keys, job->width},
        {&job->q_gradient, &queries, job->width},    {&job->out, &queries, job->value_width},
        {&job->q, &queries, job->width},             {&job->v, &keys, job->value_width},
        {&job->k, &keys, job->width}};
    for (int i = 0; i < MOST_OPERANDS; i++) {
        if (!operands[i].x->data) continue;
        const Rows rows = *operands[i].rows;
        Upcoming *operand = &next->operands[next->count++];
        *operand = upcoming(matrix_of(*operands[i].x, rows), rows.count, operands[i].width, 1);
        operand->share = LINES_PER_TILE;
    }
}

static void open_head(const Attention *job, Head *h, int64_t item, void *memory) {
    const Rows queries = rows_of(job, job->of_queries, job->queries, item);
    const Rows keys = rows_of(job, job->of_keys, job->keys, item);
    *h = (Head){queries.count, keys.count, .scale = 1 / __builtin_sqrt(job->width)};
    h->q = matrix_of(job->q, queries), h->out = matrix_of(job->out, queries);
    h->bias = from(matrix_of(job->bias, queries), 0, keys.first);
    h->factors = matrix_of(job->factors, queries);
    h->q_gradient = matrix_of(job->q_gradient, queries);
    h->k_gradient = matrix_of(job->k_gradient, keys);
    h->v_gradient = matrix_of(job->v_gradient, keys);
    const Dropout *d = &job->dropout;
    if (d->key)
        h->starts = d->starts + queries.sample * d->sample_stride + queries.head * d->head_stride +
                    queries.first * d->row_stride;
    if (d->columns) h->key_columns = d->columns + keys.first * d->column_stride;
    h->drops = d->key || (h->factors.data && !is_all(h->factors, 1));
    h->skips = job->is_causal && h->queries && h->keys;
    lay_out(job, h, (uintptr_t)memory);
    const int64_t rows = round_up(h->keys, FEWEST_ROWS);
    copy_padded(h->k, rows, matrix_of(job->k, keys), h->keys, job->width);
    copy_padded(h->v, rows, matrix_of(job->v, keys), h->keys, job->value_width);
    if (item + 1 < job->samples * job->heads) look_ahead(job, &h->next, item + 1);
}

/* The factors of a block. A pair's noise is the top 24 bits of its hash, as a fraction. */
INLINE void draw(const int vectors, const Dropout *d, Head *h, int64_t first, int64_t count,
                 int64_t keys) {
    const float limit = *d->limit * 0x1p24f, factor = *d->scale;
    float *restrict kept = (float *)h->kept;
    uint64_t starts[BLOCK] = {0};
    for (int i = 0; i < count; i++)
        starts[i] = mix_state(*d->key, h->starts[(first + i) * d->row_stride]);
    EACH_KEY {
        const int64_t column = h->key_columns ? h->key_columns[j * d->column_stride] : j;
        _Pragma("omp simd") for (int i = 0; i < vectors * LANES; i++) {
            const uint64_t bits = scramble(mix_state(starts[i], column - 1));
            kept[j * BLOCK + i] = (int32_t)(bits >> 40) >= limit ? factor : 0;
        }
    }
}

INLINE void add_bias(const int vectors, Head *h, int64_t first, int64_t count, int64_t keys) {
    Lanes *w = h->weights, *copy = h->pulls;
    const Matrix bias = from(h->bias, first, 0);
    if (bias.row_stride) {
        to_lanes(copy, bias, count, keys);
        EACH_KEY EACH_VECTOR w[j][v] += copy[j][v];
    } else if (!is_all(bias, 0)) {
        EACH_KEY EACH_VECTOR w[j][v] += element(bias, 0, j);
    }
}

/* The weights of `count` queries from `first` on, which are still to be multiplied by `shares`, and
   their dropout factors. Returns how many keys are not skipped. */
INLINE int64_t weigh(const int vectors, const Attention *job, Head *h, int64_t first,
                     int64_t count, Lanes shares) {
    const int skips = h->skips && first + count < h->queries;
    const int64_t keys = skips ? least(h->keys, first + count) : h->keys, width = job->width;
    Lanes *w = h->weights, *columns = h->columns, top, total;
    const float scale = h->scale;
    to_lanes_by(h->q_rows, columns, from(h->q, first, 0), count, width);
    for (int64_t j = 0; j < width; j++) EACH_VECTOR columns[j][v] *= scale;
    multiply_each_key(vectors, &h->next, w, h->k, columns, keys, width);
    add_bias(vectors, h, first, count, keys);
    const Vector hidden = (Vector){0} - __builtin_inff();
    for (int64_t j = first + 1; job->is_causal && j < keys; j++)
        EACH_VECTOR w[j][v] = where(lane_indices() + v * LANES < (int)(j - first), hidden, w[j][v]);

    EACH_VECTOR top[v] = (Vector){0} - __FLT_MAX__; /* finite, for a query that sees no key */
    EACH_KEY EACH_VECTOR top[v] = larger(w[j][v], top[v]);
    SUM_OVER_KEYS(total, w[j][v] = weight(w[j][v] - top[v]));
    EACH_VECTOR shares[v] = 1 / where(total[v] == 0, (Vector){0} + 1, total[v]);
    if (h->starts) draw(vectors, &job->dropout, h, first, count, keys);
    else if (h->drops) to_lanes(h->kept, from(h->factors, first, 0), count, keys);
    return keys;
}

INLINE void attend_block(const int vectors, const Attention *job, Head *h, int64_t first,
                         int64_t count) {
    Lanes *w = h->weights, *kept = h->kept, *columns = h->columns, shares;
    const int64_t keys = weigh(vectors, job, h, first, count, shares), width = job->value_width;
    if (h->drops) EACH_KEY EACH_VECTOR w[j][v] *= shares[v] * kept[j][v];
    else EACH_KEY EACH_VECTOR w[j][v] *= shares[v];
    sum_keys(vectors, &h->next, columns, h->v, w, keys, width);
    from_lanes_by(h->out_rows, from(h->out, first, 0), columns, count, width);
}

INLINE void pull_block(const int vectors, const Attention *job, Head *h, int64_t first,
                       int64_t count) {
    Lanes *w = h->weights, *kept = h->kept, *pulls = h->pulls, shares, mean;
    const int64_t keys = weigh(vectors, job, h, first, count, shares);
    const float scale = h->scale;
    const int drops = h->drops;
    to_lanes_by(h->out_rows, h->columns, from(h->out, first, 0), count, job->value_width);
    multiply_each_key(vectors, &h->next, pulls, h->v, h->columns, keys, job->value_width);
    if (drops) SUM_OVER_KEYS(mean, (w[j][v] *= shares[v]) * (pulls[j][v] *= kept[j][v]));
    else SUM_OVER_KEYS(mean, (w[j][v] *= shares[v]) * pulls[j][v]);
    EACH_KEY EACH_VECTOR {
        pulls[j][v] = (pulls[j][v] - mean[v]) * w[j][v] * scale;
        if (drops) w[j][v] *= kept[j][v];
    }
    add_to_keys(&h->next, h->v_sums, w, h->out_rows, count, keys);
    add_to_keys(&h->next, h->k_sums, pulls, h->q_rows, count, keys);
    sum_keys(vectors, &h->next, h->columns, h->k, pulls, keys, job->width);
    from_lanes_by(h->q_rows, from(h->q_gradient, first, 0), h->columns, count, job->width);
}

static void attend(const Attention *job, Head *h) {
    for (;; h->skips = 0) {
        for (int64_t first = 0; first < h->queries; first += BLOCK) {
            const int64_t count = least(BLOCK, h->queries - first);
            if (count <= LANES) attend_block(1, job, h, first, count);
            else attend_block(2, job, h, first, count);
        }
        /* The last query has met every value. */
        if (!h->skips || is_finite(from(h->out, h->queries - 1, 0).data, job->value_width)) break;
    }
}

static void pull(const Attention *job, Head *h) {
    for (;; h->skips = 0) {
        Accumulator sums = {h->k_sums, h->totals, (float *)h->totals - h->k_sums};
        memset(sums.sums, 0, sums.size * sizeof(float));
        for (int64_t first = 0; first < h->queries; first += BLOCK) {
            const int64_t count = least(BLOCK, h->queries - first);
            expect_terms(&sums, count);
            if (count <= LANES) pull_block(1, job, h, first, count);
            else pull_block(2, job, h, first, count);
        }
        finish_sums(&sums);
        /* The last query has met every key and value, and the first key every query. */
        const float *last = from(h->q_gradient, h->queries - 1, 0).data;
        if (!h->skips || (is_finite(last, job->width) && is_finite(h->k_sums, job->width))) break;
    }
    const Matrix k = h->k_gradient, v = h->v_gradient;
    copy_block((float *)k.data, k.row_stride, (Matrix){h->k_sums, h->k.row_stride, 1}, h->keys,
               job->width);
    copy_block((float *)v.data, v.row_stride, (Matrix){h->v_sums, h->v.row_stride, 1}, h->keys,
               job->value_width);
}

static void do_head(const Attention *job, int64_t item, void *memory) {
    Head h;
    open_head(job, &h, item, memory);
    (job->q_gradient.data ? pull : attend)(job, &h);
}

typedef struct {
    const Attention *job;
    int64_t bytes;
    _Atomic int lacks_memory;
} Sharing;

static void do_head_in_scratch(const void *argument, int64_t item, int64_t thread) {
    Sharing *sharing = (Sharing *)argument;
    void *memory = thread_scratch(sharing->bytes);
    if (memory) do_head(sharing->job, item, memory);
    else sharing->lacks_memory = 1;
}

/* Returns the longest of a ragged batch's samples, or else `all`. None reaches past the end. */
static int64_t find_starts(const Attention *job, Samples samples, int64_t all) {
    if (!samples.lengths) return all;
    int64_t longest = samples.starts[0] = 0;
    for (int64_t i = 0; i < job->samples; i++) {
        const int64_t given = samples.lengths[i * samples.stride];
        const int64_t length = greatest(0, least(given, all - samples.starts[i]));
        samples.starts[i + 1] = samples.starts[i] + length, longest = greatest(longest, length);
    }
    return longest;
}

/* The result or, if the job has places for them, the gradients. */
void dpt_attention(const Attention *job) {
    const int64_t queries = find_starts(job, job->of_queries, job->queries);
    const int64_t keys = find_starts(job, job->of_keys, job->keys);
    Sharing sharing = {job, bytes_for(job, queries, keys)};
    const int64_t items = job->samples * job->heads;
    const int64_t cost = parts_of(queries, LANES) * keys * job->width;
    for_each_item(do_head_in_scratch, &sharing, items, threads_for(items * cost));
    for (int64_t item = 0; sharing.lacks_memory && item < items; item++)
        do_head(job, item, job->spare);
}
