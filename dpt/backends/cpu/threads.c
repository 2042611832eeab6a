/* The pool of threads behind include/threads.h. It uses as many as NumPy's BLAS may, so the same
   variables and limits govern both.

   A job offers seats, which idle threads take. Each thread begins with its own range of the items,
   and then helps with the others'. So the caller never waits for a thread that has yet to wake. */

#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "include/threads.h"

enum { MOST_THREADS = 256, STACK_BYTES = 8 << 20, CLOSING = -1 };
enum { SPINS = 20000, YIELDS = 1000 }; /* about half a millisecond, which spans Python's gaps */

int (*dpt_blas_threads)(void); /* set by kernels.py, if NumPy has OpenBLAS */

static struct {
    Work *work;
    const void *job;
    int64_t threads;
    struct {
        _Alignas(64) atomic_llong next;
        int64_t end;
    } ranges[MOST_THREADS];
    _Alignas(64) atomic_int seats, sleepers;
    _Alignas(64) atomic_int finished;
} shared;

static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;
static pthread_t helpers[MOST_THREADS];
static int64_t started;
static _Thread_local int is_in_job;

static void take_items(int64_t thread) {
    is_in_job = 1;
    for (int64_t turn = 0; turn < shared.threads; turn++) {
        const int64_t range = (thread + turn) % shared.threads;
        for (int64_t item; (item = shared.ranges[range].next++) < shared.ranges[range].end;)
            shared.work(shared.job, item, thread);
    }
    is_in_job = 0;
}

static void offer(int seats, int wanted) {
    shared.seats = seats;
    if (shared.sleepers) syscall(SYS_futex, &shared.seats, FUTEX_WAKE_PRIVATE, wanted, 0, 0, 0);
}

static int take_seat(void) {
    for (int64_t turn = 0;; turn++) {
        int seats = shared.seats;
        if (seats == CLOSING) return CLOSING;
        if (seats && atomic_compare_exchange_weak(&shared.seats, &seats, seats - 1)) return seats;
        if (turn < SPINS) continue;
        if (turn < SPINS + YIELDS) {
            sched_yield();
            continue;
        }
        shared.sleepers++;
        syscall(SYS_futex, &shared.seats, FUTEX_WAIT_PRIVATE, 0, 0, 0, 0);
        shared.sleepers--;
        turn = 0;
    }
}

static void *help(void *unused) {
    for (int seat; (seat = take_seat()) != CLOSING; shared.finished++) take_items(seat);
    return 0;
}

/* They block all signals, which are the main thread's to handle. Fewer may start than are asked. */
static void start_helpers(int64_t count) {
    sigset_t all, before;
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (started < count && !pthread_create(&helpers[started], &attributes, help, 0)) started++;
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&attributes);
}

static void share(Work *work, const void *job, int64_t items, int64_t threads) {
    if (pthread_mutex_trylock(&in_use)) {
        for (int64_t item = 0; item < items; item++) work(job, item, 0);
        return;
    }
    threads = threads < items ? threads : items;
    threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    if (started < threads - 1) start_helpers(threads - 1);
    shared.work = work, shared.job = job, shared.threads = threads, shared.finished = 0;
    for (int64_t i = 0; i < threads; i++) {
        shared.ranges[i].next = items * i / threads;
        shared.ranges[i].end = items * (i + 1) / threads;
    }
    offer(threads - 1, threads - 1);
    take_items(0);
    const int taken = threads - 1 - atomic_exchange(&shared.seats, 0);
    for (int64_t turn = 0; shared.finished < taken; turn++)
        if (turn >= SPINS) sched_yield();
    pthread_mutex_unlock(&in_use);
}

static int64_t count(void) { return dpt_blas_threads && !is_in_job ? dpt_blas_threads() : 1; }

/* A child has none of its parent's threads, so they end before a fork, and start when needed. */
static void before_fork(void) {
    pthread_mutex_lock(&in_use);
    offer(CLOSING, MOST_THREADS);
    while (started) pthread_join(helpers[--started], 0);
    shared.seats = 0;
}

static void after_fork(void) { pthread_mutex_unlock(&in_use); }

static pthread_key_t scratch_key; /* which frees a thread's memory when it ends */

static void *scratch(int64_t bytes) {
    static _Thread_local int64_t capacity;
    if (capacity < bytes) {
        free(pthread_getspecific(scratch_key));
        void *memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
        pthread_setspecific(scratch_key, memory);
        capacity = memory ? bytes : 0;
    }
    return pthread_getspecific(scratch_key);
}

__attribute__((constructor)) static void set_up(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
    pthread_key_create(&scratch_key, free);
}

const ThreadPool dpt_threads = {count, share, scratch};
