/* How a kernel uses a worker's threads. All libraries share the one pool in ../threads.c. */

#include <stdint.h>

/* One item of a job. No two items that run at once have the same `thread`, which is below the
   number of threads asked for. Any thread may take any item, so a result must not depend on it. */
typedef void Work(const void *job, int64_t item, int64_t thread);

typedef struct {
    int64_t (*count)(void);
    void (*share)(Work *work, const void *job, int64_t items, int64_t threads);
    void *(*scratch)(int64_t bytes);
} ThreadPool;

const ThreadPool *dpt_thread_pool; /* set by kernels.py when it loads a library */

/* About the number of elements that a thread streams in the time that it takes to wake another. */
enum { LEAST_SHARE = 16 * 1024 };

/* How many threads are worth using for work that takes as long as streaming so many elements. It is
   1 within an item of another job. */
static inline int64_t threads_for(int64_t elements) {
    if (elements < 2 * LEAST_SHARE) return 1;
    const int64_t count = dpt_thread_pool->count();
    return count < elements / LEAST_SHARE ? count : elements / LEAST_SHARE;
}

/* Returns when all the items are done. The caller takes part, as thread 0. */
static inline void for_each_item(Work *work, const void *job, int64_t items, int64_t threads) {
    if (threads > 1 && items > 1) return dpt_thread_pool->share(work, job, items, threads);
    for (int64_t item = 0; item < items; item++) work(job, item, 0);
}

/* Memory of this thread's own, which is good until it asks again. Null if there is none. */
static inline void *thread_scratch(int64_t bytes) { return dpt_thread_pool->scratch(bytes); }
