/* Runs an op that works along one axis on each line of its operands. The op sees only dense lines:
   others are copied, a bundle of neighbours at a time. The structures are mirrored in calls.py. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../include/threads.h"

#define INLINE static inline __attribute__((always_inline))

enum { MOST_AXES = 8, FIRST = 0, SECOND, BASE, RESULT, OPERANDS };

typedef struct {
    char *data; /* null for an input that the op does not have */
    int64_t itemsize, length, step;
    int64_t strides[MOST_AXES];
    int64_t offset; /* of its copy in the scratch memory, or -1 if its lines are dense */
} Operand;

/* `work` is scratch memory of the size that calls.py gives the op. If there is a BASE, the result
   starts as a copy of it. */
typedef struct Job Job;
typedef void Kernel(const Job *job, const void *first, const void *second, void *result,
                    void *work);

struct Job {
    Kernel *kernel;
    int64_t option;
    int64_t axes, shape[MOST_AXES]; /* the others: at least one, and none empty */
    int64_t bundle;                 /* of lines along the last of those */
    Operand operands[OPERANDS];
    int64_t scratch_bytes; /* for one thread */
    char *scratch, *other_scratch;
};

#define COPY_LINES(U)                                                                         \
    for (int64_t i = 0; i < operand->length; i++, data += operand->step)                      \
        for (int64_t line = 0; line < lines; line++) {                                        \
            U *own = (U *)(data + line * stride), *dense = (U *)(copy + line * pitch) + i;    \
            if (is_result) *own = *dense;                                                     \
            else *dense = *own;                                                               \
        }

/* For lines that each repeat one element. */
#define FILL_LINES(U)                                                              \
    for (int64_t line = 0, length = operand->length; line < lines; line++) {       \
        U *dense = (U *)(copy + line * pitch), own = *(U *)(data + line * stride); \
        _Pragma("omp simd") for (int64_t i = 0; i < length; i++) dense[i] = own;   \
    }

/* Odd in lines of the cache, or a bundle's elements would all compete for one set. */
INLINE int64_t pitch_of(const Operand *operand) {
    return (operand->length * operand->itemsize + 63) / 64 * 64 | 64;
}

INLINE void copy_lines(const Operand *operand, char *data, int64_t stride, char *copy,
                       int64_t lines, int is_result) {
    const int64_t pitch = pitch_of(operand);
    if (!is_result && !operand->step && operand->itemsize == 4) FILL_LINES(uint32_t)
    else if (!is_result && !operand->step) FILL_LINES(uint64_t)
    else if (operand->itemsize == 4) COPY_LINES(uint32_t)
    else COPY_LINES(uint64_t)
}

static void run_bundle(const void *argument, int64_t item, int64_t thread) {
    const Job *job = argument;
    const int64_t last = job->axes - 1, bundles = (job->shape[last] - 1) / job->bundle + 1;
    const int64_t first = item % bundles * job->bundle, rest = job->shape[last] - first;
    const int64_t lines = rest < job->bundle ? rest : job->bundle;
    char *scratch = thread ? job->other_scratch + (thread - 1) * job->scratch_bytes : job->scratch;
    char *starts[OPERANDS], *dense[OPERANDS];
    int64_t pitches[OPERANDS];
    for (int k = 0; k < OPERANDS; k++) {
        const Operand operand = job->operands[k];
        starts[k] = operand.data + first * operand.strides[last];
        for (int64_t axis = last - 1, at = item / bundles; axis >= 0; at /= job->shape[axis--])
            starts[k] += at % job->shape[axis] * operand.strides[axis];
        dense[k] = operand.offset < 0 ? starts[k] : scratch + operand.offset;
        pitches[k] = operand.offset < 0 ? operand.strides[last] : pitch_of(&operand);
        if (operand.offset >= 0 && k != RESULT)
            copy_lines(&operand, starts[k], operand.strides[last], dense[k], lines, 0);
    }
    const Operand result = job->operands[RESULT];
    for (int64_t line = 0; line < lines; line++) {
        char *y = dense[RESULT] + line * pitches[RESULT];
        if (job->operands[BASE].data)
            memcpy(y, dense[BASE] + line * pitches[BASE], result.length * result.itemsize);
        job->kernel(job, dense[FIRST] + line * pitches[FIRST],
                    dense[SECOND] + line * pitches[SECOND], y, scratch);
    }
    if (result.offset >= 0)
        copy_lines(&result, starts[RESULT], result.strides[last], dense[RESULT], lines, 1);
}

void dpt_lines(const Job *given) {
    Job job = *given;
    const int64_t last = job.axes - 1;
    int64_t planes = 1;
    for (int64_t axis = 0; axis < last; axis++) planes *= job.shape[axis];
    const int64_t items = planes * ((job.shape[last] - 1) / job.bundle + 1);
    int64_t threads = threads_for(planes * job.shape[last] * job.operands[FIRST].length);
    threads = threads < items ? threads : items;
    job.other_scratch = threads > 1 ? malloc((threads - 1) * job.scratch_bytes) : 0;
    for_each_item(run_bundle, &job, items, job.other_scratch ? threads : 1);
    free(job.other_scratch);
}
