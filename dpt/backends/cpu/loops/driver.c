/* The driver, which runs lists of prepared calls. It halves the long reductions of a loop, and
   shares loops among threads in ways that change no result. */

#include "../include/threads.h"
#include "loop.h"
#include "sequences.h"

typedef struct {
    void (*function)(const void *);
    const void *argument;
} NativeCall;

/* The product of the sizes of the axes that are reduced, or of the others. */
static int64_t size_of(const Loop *loop, int of_reduced) {
    int64_t product = 1;
    for (int64_t axis = 0; axis < loop->axes; axis++)
        if (is_reduced(loop, axis) == of_reduced) product *= loop->shape[axis];
    return product;
}

/* The most terms that a running result takes in turn. A tile's part of a row counts once. */
static int64_t additions(const Loop *loop) {
    const int64_t last = loop->axes - 1, tile_rows = folds_in_body(loop) ? rows_of_tile(loop) : 1;
    const int64_t rows = is_reduced(loop, last - 1) ? loop->shape[last - 1] : 1;
    int64_t product = greatest(parts_of(rows, tile_rows), least(rows, tile_rows));
    if (is_reduced(loop, last)) product *= parts_of(loop->shape[last], TILE);
    for (int64_t axis = 0; axis < last - 1; axis++)
        if (is_reduced(loop, axis)) product *= loop->shape[axis];
    return product;
}

static int is_long(const Loop *loop) {
    return size_of(loop, 1) > LONGEST_PLAIN_SUM && additions(loop) > RUN;
}

static void narrow(Loop *loop, char **starts, int64_t axis, int64_t start, int64_t stop) {
    for (int64_t k = 0; k < loop->count; k++) {
        const Operand *operand = &loop->operands[k];
        if (axis || !operand->table_rows) starts[k] += start * operand->strides[axis];
    }
    if (loop->ids && !axis) loop->ids += start;
    loop->shape[axis] = stop - start;
}

/* Keeps one half of the outermost axis that is reduced. */
static void halve(Loop *loop, char **starts, int is_second) {
    int64_t axis = 0;
    while (!is_reduced(loop, axis) || loop->shape[axis] == 1) axis++;
    const int64_t size = loop->shape[axis], middle = size - size / 2;
    narrow(loop, starts, axis, is_second ? middle : 0, is_second ? size : middle);
}

/* Partial results are kept in a block that has 8 bytes for each result of each reduction. */

static int64_t block_bytes(const Loop *loop) {
    return (loop->count - loop->first_reduction) * size_of(loop, 0) * 8;
}

static void use_block(const Loop *loop, char **starts, char *block) {
    FOR_REDUCTIONS(k, loop) starts[k] = block + (k - loop->first_reduction) * size_of(loop, 0) * 8;
}

static void clear_results(const Loop *loop, char **starts) {
    FOR_REDUCTIONS(k, loop) fill_identity(starts[k], &loop->operands[k], size_of(loop, 0));
}

static void join_results(const Loop *loop, char **first, char **second) {
    FOR_REDUCTIONS(k, loop) {
        const Operand *reduction = &loop->operands[k];
        reduction->fold(1, size_of(loop, 0), second[k], first[k], 0, reduction->itemsize);
    }
}

/* Halves a reduction until it is a short run. A second half goes to `spare`. */
static void reduce_pairwise(const Loop *loop, char **starts, char *spare) {
    if (additions(loop) <= RUN) return run_planes(loop, starts);
    Loop first = *loop, second = *loop;
    char *later[loop->count];
    memcpy(later, starts, sizeof later);
    halve(&first, starts, 0), halve(&second, later, 1);
    reduce_pairwise(&first, starts, spare);
    use_block(loop, later, spare), clear_results(loop, later);
    reduce_pairwise(&second, later, spare + block_bytes(loop));
    join_results(loop, starts, later);
}

/* Threads take ranges of an axis that is kept, or else the parts that the first halvings give. */
typedef struct {
    const Loop *loop;
    char **starts;
    unsigned float_mode; /* each thread has its own */
    int is_long;
    int64_t items, axis;
    char *blocks; /* one for each part */
} Job;

static void run_part(const Job *job, const Loop *part, char **starts) {
    const unsigned mode = float_mode();
    if (mode != job->float_mode) set_float_mode(job->float_mode);
    char *spare = job->is_long ? allocate_partials(additions(part), block_bytes(part)) : 0;
    if (spare) reduce_pairwise(part, starts, spare), free(spare);
    else run_planes(part, starts);
    if (mode != job->float_mode) set_float_mode(mode);
}

/* Rows are cut only into parts that are long rows too, so that their tiles stay as they were. */
static int64_t unit_of(const Loop *loop, int64_t axis) {
    return axis == loop->axes - 1 ? LONG_ROW + 4 * LINE : 1;
}

static void run_range(const void *argument, int64_t item, int64_t thread) {
    const Job *job = argument;
    Loop part = *job->loop;
    char *starts[part.count];
    memcpy(starts, job->starts, sizeof starts);
    const int64_t size = part.shape[job->axis], unit = unit_of(&part, job->axis);
    const int64_t start = size / unit * item / job->items * unit;
    const int64_t stop =
        item + 1 < job->items ? size / unit * (item + 1) / job->items * unit : size;
    narrow(&part, starts, job->axis, start, stop);
    run_part(job, &part, starts);
}

static void point_at_results(const Job *job, char **starts, int64_t item) {
    memcpy(starts, job->starts, job->loop->count * sizeof *starts);
    if (item) use_block(job->loop, starts, job->blocks + item * block_bytes(job->loop));
}

static void run_halved(const void *argument, int64_t item, int64_t thread) {
    const Job *job = argument;
    Loop part = *job->loop;
    char *starts[part.count];
    point_at_results(job, starts, item);
    clear_results(&part, starts);
    for (int64_t bit = job->items / 2; bit; bit /= 2) halve(&part, starts, (item & bit) != 0);
    run_part(job, &part, starts);
}

static void share_halves(Job *job, int64_t most_items, int64_t threads) {
    const Loop *loop = job->loop;
    Loop smallest = *loop;
    char *first[loop->count], *second[loop->count];
    point_at_results(job, first, 0);
    for (job->items = 1; job->items < most_items && additions(&smallest) > RUN; job->items *= 2)
        halve(&smallest, first, 1);
    if (!(job->blocks = malloc(job->items * block_bytes(loop)))) job->items = 1;
    for_each_item(run_halved, job, job->items, threads);
    for (int64_t step = 1; step < job->items; step *= 2)
        for (int64_t item = 0; item < job->items; item += 2 * step) {
            point_at_results(job, first, item), point_at_results(job, second, item + step);
            join_results(loop, first, second);
        }
    free(job->blocks);
}

/* The outermost axis that gives enough ranges, or else the most. The results of a long reduction
   must lie together in each range, so it is cut only along its first axis. */
static void choose_axis(Job *job, int64_t most_items) {
    const Loop *loop = job->loop;
    for (int64_t axis = 0; axis < loop->axes && job->items < most_items; axis++) {
        const int64_t items = least(loop->shape[axis] / unit_of(loop, axis), most_items);
        if (!is_reduced(loop, axis) && items > job->items) job->axis = axis, job->items = items;
        if (job->is_long && loop->shape[axis] > 1) break;
    }
}

INLINE unsigned float_mode_of(const Loop *loop, unsigned callers) {
    return callers | (loop->flushes_denormals ? FLUSH_DENORMALS : 0);
}

void dpt_loop(const Loop *loop) {
    enum { ITEMS_PER_THREAD = 8 }; /* so that a slow core holds up little */
    char *starts[loop->count];
    for (int64_t k = 0; k < loop->count; k++) starts[k] = loop->operands[k].data;
    clear_results(loop, starts);
    Job job = {loop, starts, float_mode_of(loop, float_mode()), is_long(loop), .items = 1};
    const int64_t elements = size_of(loop, 0) * size_of(loop, 1), threads = threads_for(elements);
    if (threads == 1) return run_part(&job, loop, starts);
    const int64_t most_items = least(ITEMS_PER_THREAD, elements / LEAST_SHARE / threads) * threads;
    choose_axis(&job, most_items);
    if (job.is_long && job.items < least(2 * threads, most_items))
        share_halves(&job, most_items, threads);
    else for_each_item(run_range, &job, job.items, threads);
}

static void run_band(const void *argument, int64_t band, int64_t thread) {
    const Banding *plan = argument;
    const int64_t start = plan->units * band / plan->bands;
    const int64_t stop = plan->units * (band + 1) / plan->bands;
    for (int64_t i = 0; i < plan->sequence.count; i++) {
        Loop part = *plan->sequence.loops[i];
        char *starts[part.count];
        for (int64_t k = 0; k < part.count; k++) starts[k] = part.operands[k].data;
        const Job job = {&part, starts, float_mode_of(&part, plan->float_mode), is_long(&part)};
        const int64_t unit = outer_size(&part) / plan->units;
        narrow(&part, starts, outer_axis(&part), start * unit, stop * unit);
        clear_results(&part, starts);
        run_part(&job, &part, starts);
    }
}

/* The result is that of running the loops in turn. */
void dpt_loops(const Sequence *all) {
    for (Sequence rest = *all; rest.count;) {
        const Banding plan = banding_of(rest);
        if (plan.sequence.count == 1) dpt_loop(rest.loops[0]);
        else for_each_item(run_band, &plan, plan.bands, plan.threads);
        rest.loops += plan.sequence.count, rest.count -= plan.sequence.count;
    }
}

void dpt_run(const NativeCall *calls) {
    for (; calls->function; calls++) calls->function(calls->argument);
}

/* Scans. These structures are mirrored in ../scans.py. */

typedef struct {
    char *data;
    int64_t row_stride, step_stride;
} Rows;

typedef struct {
    Rows source, target;
    int64_t rows, bytes;
    const int64_t *step;
} Move;

typedef struct {
    const NativeCall *calls;
    int64_t first, increment, count;
    int64_t *step;
} Repeat;

void dpt_move(const Move *move) {
    const char *source = move->source.data + *move->step * move->source.step_stride;
    char *target = move->target.data + *move->step * move->target.step_stride;
    for (int64_t row = 0; row < move->rows; row++)
        memcpy(target + row * move->target.row_stride, source + row * move->source.row_stride,
               move->bytes);
}

void dpt_repeat(const Repeat *repeat) {
    for (int64_t turn = 0; turn < repeat->count; turn++) {
        *repeat->step = repeat->first + turn * repeat->increment;
        dpt_run(repeat->calls);
    }
}
