// Sums, products and maxima of rows of type T, taken in order as Total. CuPy's use atomics or
// running totals, whose rounding would let replicas drift apart. A thread takes one column.

enum Merge : int64_t { ADD, MAXIMUM, MULTIPLY };

INLINE Total merged(Total x, Total y, Merge merge) {
    return merge == ADD ? x + y : merge == MULTIPLY ? x * y : (x > y) | (x != x) ? x : y;
}

// A stable merge sort of ids. Unlike CuPy's it never waits, so a graph can record it.

struct Key {
    int64_t id, position;

    INLINE bool operator<(const Key &other) const {
        return id < other.id || (id == other.id && position < other.position);
    }
};

struct Sorting {
    const void *source;
    Key *target;
    int64_t count, run;
};

// Sorts each run of ids, by counting the smaller ones.
extern "C" __global__ void sort_runs(const Sorting job) {
    const int64_t *ids = (const int64_t *)job.source, i = thread_number();
    if (i >= job.count) return;
    const Key own{ids[i], i};
    const int64_t start = i - i % job.run, stop = min(start + job.run, job.count);
    int64_t place = start;
    for (int64_t j = start; j < stop; j++) place += Key{ids[j], j} < own;
    job.target[place] = own;
}

// Merges pairs of sorted runs. Each key searches the other run for how many there come before it.
extern "C" __global__ void merge_runs(const Sorting job) {
    const Key *keys = (const Key *)job.source;
    const int64_t i = thread_number();
    if (i >= job.count) return;
    const Key own = keys[i];
    const int64_t run = i / job.run, other = min((run ^ 1) * job.run, job.count);
    int64_t low = other, high = min(other + job.run, job.count);
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (keys[middle] < own) low = middle + 1;
        else high = middle;
    }
    job.target[run / 2 * 2 * job.run + i % job.run + (low - other)] = own;
}

struct Scatter {
    T *table;
    const Key *keys;  // sorted
    const T *rows;
    int64_t count, width;
    Merge merge;
};

// The first key of each id merges all the rows that have it into the table.
extern "C" __global__ void merge_at(const Scatter job) {
    const int64_t first = thread_number() / job.width, column = thread_number() % job.width;
    if (first >= job.count) return;
    const int64_t id = job.keys[first].id;
    if (first && job.keys[first - 1].id == id) return;
    Total total = job.table[id * job.width + column];
    const auto take = [&](int64_t i) {
        total = merged(total, job.rows[job.keys[i].position * job.width + column], job.merge);
    };
    constexpr int AT_ONCE = 16;  // so that the loads for a frequent id, such as padding, overlap
    int64_t i = first;
    for (; i + AT_ONCE <= job.count && job.keys[i + AT_ONCE - 1].id == id; i += AT_ONCE)
#pragma unroll
        for (int ahead = 0; ahead < AT_ONCE; ahead++) take(i + ahead);
    for (; i < job.count && job.keys[i].id == id; i++) take(i);
    job.table[id * job.width + column] = total;
}

struct Segments {
    T *totals;
    const int64_t *starts;  // the last segment ends at `count`
    const T *rows;
    int64_t segments, count, width;
    Merge merge;
};

extern "C" __global__ void reduce_at(const Segments job) {
    const int64_t segment = thread_number() / job.width, column = thread_number() % job.width;
    if (segment >= job.segments) return;
    const int64_t start = job.starts[segment];
    const int64_t stop = segment + 1 < job.segments ? job.starts[segment + 1] : job.count;
    Total total = job.rows[start * job.width + column];
    for (int64_t i = start + 1; i < stop; i++)
        total = merged(total, job.rows[i * job.width + column], job.merge);
    job.totals[segment * job.width + column] = total;
}
