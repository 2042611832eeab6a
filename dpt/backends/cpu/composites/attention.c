/* Attention and its gradient in single precision. Attention is mirrored in calls.py.

   One head of one sample is done at a time, and of that a block of queries against all the keys
   that they see. Each query has a lane of its own, so a softmax runs down a column of vectors, and
   the scores never leave the cache.

   Causal attention skips the keys that a block does not see. Zero times infinity is NaN, so a head
   that turns out to hold a number that is not finite is done again, with nothing skipped. */

#include "../include/elements.h"
#include "../../expressions.h"
#include "../include/summation.h"
#include "../include/tiles.h"

enum { BLOCK = TILE_COLUMNS, MOST_OPERANDS = 7, LINES_PER_TILE = 6 };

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
} Dropout;

typedef struct {
    int64_t samples, heads, queries, keys, width, value_width, is_causal;
    Heads q, k, v, bias, factors;
    Heads out; /* for a gradient, that of the result */
    Heads q_gradient, k_gradient, v_gradient;
    float *work;
    double *totals; /* for the sums of the keys and values, if there are many queries */
    Dropout dropout;
} Attention;

typedef float Lanes[BLOCK];

/* One head, and the memory to work on it. The dense copies have rows padded to whole tiles. */
typedef struct {
    Matrix q, bias, factors;
    int64_t k_stride, v_stride;
    float scale, *k, *v, *k_sums, *v_sums, *rows;
    Lanes *columns, *weights, *pulls, *drawn;
    const int64_t *starts;
    Upcoming next[MOST_OPERANDS]; /* the next head's, fetched one after another */
    int operands, skips;
} Head;

#define EACH_LANE _Pragma("omp simd") for (int i = 0; i < BLOCK; i++)

INLINE Matrix matrix_of(Heads x, int64_t sample, int64_t head) {
    const float *data = x.data + sample * x.sample_stride + head * x.head_stride;
    return (Matrix){data, x.row_stride, x.column_stride};
}

static Head open_head(const Attention *job, int64_t sample, int64_t head) {
    Head h = {matrix_of(job->q, sample, head), matrix_of(job->bias, sample, head),
              matrix_of(job->factors, sample, head), round_up(job->width, BLOCK),
              round_up(job->value_width, BLOCK), 1 / sqrt((double)job->width)};
    const int64_t both = h.k_stride + h.v_stride;
    h.k = (float *)round_up((int64_t)job->work, sizeof(Lanes));
    h.v = h.k + job->keys * h.k_stride;
    h.k_sums = h.k + job->keys * both;
    h.v_sums = h.v + job->keys * both;
    h.rows = h.k_sums + job->keys * both;
    h.columns = (Lanes *)h.rows + both;
    h.weights = h.columns + both;
    h.pulls = h.weights + job->keys;
    const Dropout *d = &job->dropout;
    if (d->key) {
        h.drawn = h.pulls + job->keys;
        h.starts = d->starts + sample * d->sample_stride + head * d->head_stride;
    }
    copy_block(h.k, h.k_stride, matrix_of(job->k, sample, head), job->keys, job->width);
    copy_block(h.v, h.v_stride, matrix_of(job->v, sample, head), job->keys, job->value_width);

    if (++head == job->heads) head = 0, sample++;
    const struct {
        Heads x;
        int64_t rows, width;
    } operands[MOST_OPERANDS] = {
        {job->v_gradient, job->keys, job->value_width}, {job->k_gradient, job->keys, job->width},
        {job->q_gradient, job->queries, job->width},    {job->out, job->queries, job->value_width},
        {job->q, job->queries, job->width},             {job->v, job->keys, job->value_width},
        {job->k, job->keys, job->width}};
    for (int i = 0; i < MOST_OPERANDS; i++) {
        if (!operands[i].x.data) continue;
        h.next[h.operands] = upcoming(matrix_of(operands[i].x, sample, head), operands[i].rows,
                                      operands[i].width, 1);
        h.next[h.operands++].share = LINES_PER_TILE;
    }
    return h;
}

/* So many rows of a, times a panel. */
static void multiply(Head *h, int64_t count, Matrix a, const float *b, int64_t b_stride, float *c,
                     int64_t c_stride, int64_t depth, int adds) {
    for (int64_t row = 0, rows; row < count; row += rows) {
        rows = tile_rows(count - row);
        if (h->operands) {
            fetch_share(&h->next[h->operands - 1]);
            h->operands -= !h->next[h->operands - 1].runs;
        }
        FOR_TILE_ROWS(rows, multiply_tile, from(a, row, 0), b, b_stride, c + row * c_stride,
                      c_stride, depth, adds);
    }
}

/* The same over all the keys. If they are many, their runs are added in double precision. */
static void multiply_by_keys(Head *h, int64_t count, Matrix a, Lanes *b, Lanes *c, int64_t keys) {
    if (keys <= LONGEST_PLAIN_SUM) return multiply(h, count, a, *b, BLOCK, *c, BLOCK, keys, 0);
    for (int64_t row = 0, rows; row < count; row += rows) {
        double totals[4 * BLOCK * BLOCK];
        rows = least(4 * BLOCK, count - row);
        Accumulator sums = {c[row], totals, rows * BLOCK};
        for (int64_t key = 0; key < keys; key += LONGEST_PLAIN_SUM) {
            const int64_t length = least(LONGEST_PLAIN_SUM, keys - key);
            expect_terms(&sums, length);
            multiply(h, rows, from(a, row, key), b[key], BLOCK, c[row], BLOCK, length, 0);
        }
        finish_sums(&sums);
    }
}

/* Each lane's sum over many keys of x, or of x times y. */
INLINE void sum_in_double(Lanes total, Lanes *x, Lanes *y, int64_t keys) {
    double wide[BLOCK] = {0};
    for (int64_t j = 0; j < keys; j++) EACH_LANE wide[i] += y ? x[j][i] * y[j][i] : x[j][i];
    EACH_LANE total[i] = wide[i];
}

/* Each of `count` rows of x becomes a lane. */
static void to_lanes(Lanes *to, Matrix x, int64_t count, int64_t length) {
    if (count < BLOCK) memset(to, 0, length * sizeof(Lanes));
    copy_block(*to, BLOCK, transposed(x), length, count);
}

static void from_lanes(Matrix to, Lanes *x, int64_t count, int64_t length) {
    copy_block((float *)to.data, to.row_stride, (Matrix){x, 1, BLOCK}, count, length);
}

INLINE int is_all(Matrix x, float number) {
    return !x.row_stride && !x.column_stride && element(x, 0, 0) == number;
}

INLINE void scale(Lanes *x, int64_t length, float factor) {
    for (int64_t j = 0; j < length; j++) EACH_LANE x[j][i] *= factor;
}

/* exp(x) for x <= 0, but 0 in place of a denormal, which is slow on many processors. */
INLINE float weight(float x) {
    int32_t k;
    const float fraction = 1 + expm1_reduced(x < -87 ? 0 : x, &k);
    return fraction * (x < -87 ? 0 : power_of_two(k));
}

/* The factors of a block. A pair's noise is the top 24 bits of its hash, as a fraction. */
OUTLINED void draw(const Dropout *d, Head *h, int64_t first, int64_t count, int64_t keys) {
    const uint64_t key = *d->key;
    const float limit = *d->limit * 0x1p24f, factor = *d->scale;
    Lanes *restrict drawn = h->drawn;
    uint64_t starts[BLOCK] = {0};
    for (int i = 0; i < count; i++) starts[i] = mix_state(key, h->starts[(first + i) * d->row_stride]);
    for (int64_t j = 0; j < keys; j++)
        EACH_LANE {
            const uint64_t bits = scramble(mix_state(starts[i], j - 1));
            drawn[j][i] = (int32_t)(bits >> 40) >= limit ? factor : 0;
        }
}

/* The weights of `count` queries from `first` on. Returns how many keys are not skipped. */
static int64_t weigh(const Attention *job, Head *h, int64_t first, int64_t count) {
    const int skips = h->skips && first + count < job->queries;
    const int64_t keys = skips ? least(job->keys, first + count) : job->keys;
    Lanes *restrict w = h->weights, top, total;
    if (h->drawn) draw(&job->dropout, h, first, count, keys);
    const int is_biased = !is_all(h->bias, 0);
    if (is_biased) to_lanes(h->pulls, from(h->bias, first, 0), count, keys);
    to_lanes(h->columns, from(h->q, first, 0), count, job->width);
    scale(h->columns, job->width, h->scale);
    multiply(h, keys, (Matrix){h->k, h->k_stride, 1}, *h->columns, BLOCK, *w, BLOCK, job->width, 0);
    for (int64_t j = 0; is_biased && j < keys; j++) EACH_LANE w[j][i] += h->pulls[j][i];
    for (int j = 1; job->is_causal && j < keys - first; j++)
        EACH_LANE w[first + j][i] = i < j ? -__builtin_inff() : w[first + j][i];

    EACH_LANE top[i] = -__FLT_MAX__, total[i] = 0; /* finite, for a query that sees no key */
    for (int64_t j = 0; j < keys; j++) EACH_LANE top[i] = w[j][i] > top[i] ? w[j][i] : top[i];
    for (int64_t j = 0; j < keys; j++) EACH_LANE total[i] += w[j][i] = weight(w[j][i] - top[i]);
    if (keys > LONGEST_PLAIN_SUM) sum_in_double(total, w, 0, keys);
    EACH_LANE total[i] = 1 / (total[i] == 0 ? 1 : total[i]);
    for (int64_t j = 0; j < keys; j++) EACH_LANE w[j][i] *= total[i];
    return keys;
}

/* Multiplies x by the block's dropout factors. */
static void drop(Lanes *x, Head *h, int64_t first, int64_t count, int64_t keys) {
    for (int64_t j = 0; h->drawn && j < keys; j++) EACH_LANE x[j][i] *= h->drawn[j][i];
    if (h->drawn || is_all(h->factors, 1)) return;
    for (int64_t key = 0; key < keys; key += BLOCK) {
        Lanes factors[BLOCK];
        const int64_t length = least(BLOCK, keys - key);
        to_lanes(factors, from(h->factors, first, key), count, length);
        for (int64_t j = 0; j < length; j++) EACH_LANE x[key + j][i] *= factors[j][i];
    }
}

void dpt_attention(const Attention *job) {
    for (int64_t n = 0; n < job->samples * job->heads; n++) {
        const int64_t sample = n / job->heads, head = n % job->heads;
        Head h = open_head(job, sample, head);
        const Matrix out = matrix_of(job->out, sample, head), v = {h.v, 1, h.v_stride};
        for (h.skips = job->is_causal;; h.skips = 0) {
            for (int64_t first = 0; first < job->queries; first += BLOCK) {
                const int64_t count = least(BLOCK, job->queries - first);
                const int64_t keys = weigh(job, &h, first, count);
                drop(h.weights, &h, first, count, keys);
                multiply_by_keys(&h, job->value_width, v, h.weights, h.columns, keys);
                from_lanes(from(out, first, 0), h.columns, count, job->value_width);
            }
            /* The last query has met every value. */
            if (!h.skips || is_finite(from(out, job->queries - 1, 0).data, job->value_width)) break;
        }
    }
}

/* Adds, to each key's sum, the block's rows of x by that key's weights. */
static void add_to_keys(float *sums, Head *h, Lanes *weights, Matrix x, int64_t count,
                        int64_t keys, int64_t width) {
    const int64_t stride = round_up(width, BLOCK);
    copy_block(h->rows, stride, x, count, width);
    for (int64_t column = 0; column < width; column += BLOCK)
        multiply(h, keys, (Matrix){weights, BLOCK, 1}, h->rows + column, stride, sums + column,
                 stride, count, 1);
}

static void pull_block(const Attention *job, Head *h, Matrix g, Matrix q_gradient,
                       int64_t first) {
    const int64_t count = least(BLOCK, job->queries - first), keys = weigh(job, h, first, count);
    Lanes *w = h->weights, *pulls = h->pulls, mean = {0};
    to_lanes(h->columns, from(g, first, 0), count, job->value_width);
    multiply(h, keys, (Matrix){h->v, h->v_stride, 1}, *h->columns, BLOCK, *pulls, BLOCK,
             job->value_width, 0);
    drop(pulls, h, first, count, keys);
    if (keys > LONGEST_PLAIN_SUM) sum_in_double(mean, w, pulls, keys);
    else for (int64_t j = 0; j < keys; j++) EACH_LANE mean[i] += w[j][i] * pulls[j][i];
    const float factor = h->scale;
    for (int64_t j = 0; j < keys; j++)
        EACH_LANE pulls[j][i] = (pulls[j][i] - mean[i]) * w[j][i] * factor;
    drop(w, h, first, count, keys);

    multiply_by_keys(h, job->width, (Matrix){h->k, 1, h->k_stride}, pulls, h->columns, keys);
    from_lanes(from(q_gradient, first, 0), h->columns, count, job->width);
    add_to_keys(h->k_sums, h, pulls, from(h->q, first, 0), count, keys, job->width);
    add_to_keys(h->v_sums, h, w, from(g, first, 0), count, keys, job->value_width);
}

void dpt_attention_gradient(const Attention *job) {
    for (int64_t n = 0; n < job->samples * job->heads; n++) {
        const int64_t sample = n / job->heads, head = n % job->heads;
        Head h = open_head(job, sample, head);
        const Matrix q = matrix_of(job->q_gradient, sample, head);
        for (h.skips = job->is_causal;; h.skips = 0) {
            Accumulator sums = {h.k_sums, job->totals, job->keys * (h.k_stride + h.v_stride)};
            memset(sums.sums, 0, sums.size * sizeof(float));
            for (int64_t first = 0; first < job->queries; first += BLOCK) {
                expect_terms(&sums, BLOCK);
                pull_block(job, &h, matrix_of(job->out, sample, head), q, first);
            }
            finish_sums(&sums);
            /* The last query has met every key and value, and the first key every query. */
            const float *last = from(q, job->queries - 1, 0).data;
            if (!h.skips || (is_finite(last, job->width) && is_finite(h.k_sums, job->width))) break;
        }
        const Matrix k = matrix_of(job->k_gradient, sample, head);
        const Matrix v = matrix_of(job->v_gradient, sample, head);
        copy_block((float *)k.data, k.row_stride, (Matrix){h.k_sums, h.k_stride, 1}, job->keys,
                   job->width);
        copy_block((float *)v.data, v.row_stride, (Matrix){h.v_sums, h.v_stride, 1}, job->keys,
                   job->value_width);
    }
}
