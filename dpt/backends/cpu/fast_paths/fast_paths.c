/* Calls that do the usual case and return 0, or else return a status for their slow path in Python.
   None blocks, and none reports an error. The structures are mirrored in chain.py and shm.py. */

#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

typedef struct {
    void *function;
    const void *argument;
    int64_t can_stop, status;
} Link;

/* Returns the position after the link that stopped, or 0 at the end of the chain. */
int dpt_run_chain(Link *links, int position) {
    for (Link *link; (link = &links[position++])->function;) {
        if (!link->can_stop) ((void (*)(const void *))link->function)(link->argument);
        else if ((link->status = ((int (*)(const void *))link->function)(link->argument)))
            return position;
    }
    return 0;
}

typedef struct {
    const char *start;
    int64_t bytes;
} Span;

int dpt_stop_unless_zero(const Span *span) {
    for (int64_t i = 0; i < span->bytes; i++)
        if (span->start[i]) return 1;
    return 0;
}

/* One rank's side of collectives.shm's barrier, whose other ranks may pass it in Python. */
typedef struct {
    int64_t rank, size, rounds, spin_nanoseconds;
    int64_t rank_stride, record_bytes, stage_bytes;
    char *records, *stages; /* rank 0's pair of each */
    int64_t *arrivals, *passes;
    sem_t **ahead, **own; /* for each round */
} Barrier;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static char *record_of(const Barrier *barrier, int64_t rank, int64_t turn) {
    return barrier->records + rank * barrier->rank_stride + (turn & 1) * barrier->record_bytes;
}

static char *stage_of(const Barrier *barrier, int64_t rank, int64_t turn) {
    return barrier->stages + rank * barrier->rank_stride + (turn & 1) * barrier->stage_bytes;
}

/* Returns 0 if all ranks came soon, with records that agree in their first `compared` bytes.
   Otherwise it returns how many rounds it has signalled, plus 1 if it heard the last one too. */
int dpt_exchange(const Barrier *barrier, const char *record, int compared) {
    const int64_t turn = *barrier->arrivals;
    memcpy(record_of(barrier, barrier->rank, turn), record, barrier->record_bytes);
    *barrier->arrivals = turn + 1;
    int64_t deadline = 0;
    for (int round = 0; round < barrier->rounds; round++) {
        sem_post(barrier->ahead[round]);
        while (sem_trywait(barrier->own[round])) {
            if (!deadline) deadline = nanoseconds() + barrier->spin_nanoseconds;
            else if (nanoseconds() > deadline) return round + 1;
            sched_yield(); /* the awaited rank may need this very core */
        }
    }
    *barrier->passes = turn + 1;
    for (int64_t rank = 0; rank < barrier->size; rank++)
        if (memcmp(record_of(barrier, rank, turn), record, compared)) return barrier->rounds + 1;
    return 0;
}

typedef struct {
    const Barrier *barrier;
    const char *record;
    int64_t header_bytes;
} Handshake;

int dpt_handshake(const Handshake *handshake) {
    return dpt_exchange(handshake->barrier, handshake->record, handshake->header_bytes);
}

/* What passes through the stages at one handshake of an all-gather. */
typedef struct {
    const Barrier *barrier;
    const Span *parts; /* where each rank's bytes belong in the whole; this one's are there */
} Gather;

void dpt_stage(const Gather *gather) {
    const Barrier *barrier = gather->barrier;
    const Span own = gather->parts[barrier->rank];
    memcpy(stage_of(barrier, barrier->rank, *barrier->arrivals), own.start, own.bytes);
}

void dpt_collect(const Gather *gather) {
    const Barrier *barrier = gather->barrier;
    for (int64_t rank = 0; rank < barrier->size; rank++) {
        const Span part = gather->parts[rank];
        if (rank != barrier->rank)
            memcpy((char *)part.start, stage_of(barrier, rank, *barrier->arrivals - 1), part.bytes);
    }
}
