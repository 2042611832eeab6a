/* The ops that work along one axis, each as a Kernel of lines.h. It is built for one type T at a
   time, with that type's ITEMSIZE and IS_FLOAT. */

#include "../include/summation.h"
#include "lines.h"
#include "ordering.h"

/* Whether a sum of so many terms is kept in double precision. */
INLINE int is_widened(int64_t terms) { return IS_FLOAT && terms > LONGEST_PLAIN_SUM; }

/* The option is 1 to start from the end. */
void dpt_running_sum(const Job *job, const T *x, const void *none, T *y, void *work) {
    const int64_t length = job->operands[FIRST].length, step = job->option ? -1 : 1;
    int64_t i = job->option ? length - 1 : 0;
    T total = y[i] = x[i];
    double wide = total;
    if (is_widened(length))
        for (int64_t left = length - 1; left; left--) i += step, y[i] = wide += x[i];
    else
        for (int64_t left = length - 1; left; left--) i += step, y[i] = total += x[i];
}

void dpt_running_product(const Job *job, const T *x, const void *none, T *y, void *work) {
    const int64_t length = job->operands[FIRST].length;
    T product = 1;
    for (int64_t i = 0; i < length; i++) y[i] = product *= x[i];
}

/* A negative index counts from the end. One outside the axis fails a check, but that may be heard
   later. */
INLINE int64_t within(int64_t index, int64_t length) {
    if (__builtin_expect((uint64_t)index < (uint64_t)length, 1)) return index;
    return index < 0 && index >= -length ? index + length : 0;
}

void dpt_take(const Job *job, const T *x, const int64_t *index, T *y, void *work) {
    const int64_t length = job->operands[FIRST].length, count = job->operands[SECOND].length;
    enum { LINE = 64 / ITEMSIZE };
    if (count * LINE >= length) /* jumps within a line would defeat the processor's own fetching */
        for (int64_t i = 0; i < length; i += LINE) __builtin_prefetch(x + i);
    for (int64_t i = 0; i < count; i++) y[i] = x[within(index[i], length)];
}

void dpt_put(const Job *job, const T *x, const int64_t *index, T *y, void *work) {
    const int64_t length = job->operands[RESULT].length, count = job->operands[SECOND].length;
    for (int64_t i = 0; i < count; i++) y[within(index[i], length)] = x[i];
}

#define SCATTER(table, start, statement)                           \
    for (int64_t i = 0; i < length; i++) table[i] = start;         \
    for (int64_t i = 0; i < count; i++) {                          \
        const int64_t place = within(index[i], length);            \
        statement;                                                 \
    }

void dpt_add(const Job *job, const T *x, const int64_t *index, T *y, double *totals) {
    const int64_t length = job->operands[RESULT].length, count = job->operands[SECOND].length;
    if (is_widened(count)) {
        SCATTER(totals, 0, totals[place] += x[i])
        _Pragma("omp simd") for (int64_t i = 0; i < length; i++) y[i] = totals[i];
    } else {
        SCATTER(y, 0, y[place] += x[i])
    }
}

void dpt_multiply(const Job *job, const T *x, const int64_t *index, T *y, void *work) {
    const int64_t length = job->operands[RESULT].length, count = job->operands[SECOND].length;
    SCATTER(y, 1, y[place] *= x[i])
}

INLINE T larger(T x, T most) {
    const T plain = x > most ? x : most;
    return x != x ? x : plain;
}

/* A place that is not named holds 0. */
void dpt_maximum(const Job *job, const T *x, const int64_t *index, T *y, uint8_t *is_named) {
    const int64_t length = job->operands[RESULT].length, count = job->operands[SECOND].length;
    const T lowest = IS_FLOAT ? (T)-__builtin_inf() : (T)(ITEMSIZE == 4 ? INT32_MIN : INT64_MIN);
    memset(is_named, 0, length);
    SCATTER(y, lowest, (y[place] = larger(x[i], y[place]), is_named[place] = 1))
    _Pragma("omp simd") for (int64_t i = 0; i < length; i++) y[i] = is_named[i] ? y[i] : 0;
}
