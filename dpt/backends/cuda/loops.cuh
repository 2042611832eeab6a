// The frames of generated loops. A Body says what happens to the elements; sizes, strides and
// addresses come in a job, whose fields are all 64-bit words that loops.py lays out.

template <int AXES, int OPERANDS> struct Axes {  // innermost first
    int64_t size[AXES];
    int64_t stride[AXES][OPERANDS];
};

template <int OPERANDS> struct Cursor {
    char *at[OPERANDS];
};

// Dense operands merge into one axis, and then this divides nothing.
template <int AXES, int OPERANDS>
INLINE Cursor<OPERANDS> advanced(Cursor<OPERANDS> cursor, const Axes<AXES, OPERANDS> &axes,
                                 int64_t index) {
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
        if (index == 0) break;
        int64_t outer = index < axes.size[axis] ? 0 : index / axes.size[axis];
        int64_t steps = index - outer * axes.size[axis];
#pragma unroll
        for (int k = 0; k < OPERANDS; k++) cursor.at[k] += steps * axes.stride[axis][k];
        index = outer;
    }
    return cursor;
}

// The innermost axis, element by element. The job's Axes step along it a pack at a time.
template <int OPERANDS> struct Line {
    int64_t length, packs, step[OPERANDS];

    // How many elements a pack has, given its index among those of all lines.
    INLINE int count(int64_t index) const {
        const int rest = length % PACK;
        return rest && index % packs == packs - 1 ? rest : PACK;
    }
};

// One pack of each operand.
template <int OPERANDS> struct Packs {
    Cursor<OPERANDS> cursor;
    const Line<OPERANDS> &line;
    int count;
};

template <class T, int OPERANDS> INLINE Pack<T> load(const Packs<OPERANDS> &packs, int k) {
    return load((const T *)packs.cursor.at[k], packs.count, packs.line.step[k]);
}

template <class T, int OPERANDS>
INLINE void store(const Packs<OPERANDS> &packs, int k, const Pack<T> &pack) {
    store((T *)packs.cursor.at[k], pack, packs.count, packs.line.step[k]);
}

// The element of an operand that does not vary within a thread's sweep.
template <class T, class Thread> INLINE T load_once(const Thread &thread, int k) {
    return *(const T *)thread.first.at[k];
}

template <class Body> struct Map {
    const int64_t *unless;  // if not null, a failed check sets it, and then nothing may be written
    int64_t blocks, count;
    Cursor<Body::OPERANDS> start;
    Line<Body::OPERANDS> line;
    Axes<Body::AXES, Body::OPERANDS> axes;
};

template <class Body> struct MapThread {
    const Map<Body> &job;
    const int64_t block;
    const Cursor<Body::OPERANDS> &first;

    template <class Work> INLINE void sweep(Work work) const {
        for (int64_t i = block * THREADS + threadIdx.x; i < job.count; i += job.blocks * THREADS)
            work(Packs<Body::OPERANDS>{advanced(first, job.axes, i), job.line, job.line.count(i)});
    }
};

template <class Body> INLINE void run(const Map<Body> &job, int64_t block) {
    if (!(job.unless && *job.unless)) Body::run(MapThread<Body>{job, block, job.start});
}

// A loop with reductions. Each result is shared by `lanes` threads in each of `parts` blocks. Along
// rows, a pack's elements belong to one result; otherwise each belongs to another. There are no
// atomics, so the order of operations depends on the sizes alone and replicas round alike.
template <class Body> struct Fold {
    Map<Body> results;
    int64_t length, lanes, is_along_rows;
    Axes<1, Body::OPERANDS> parts;
    Axes<Body::AXES, Body::OPERANDS> folded;
};

// What the thread has whose number differs from this one's in that bit. The whole block must ask.
template <class T> INLINE T exchanged(T own, int bit) {
    if (bit < warpSize) return __shfl_xor_sync(0xffffffffu, own, bit);
    __shared__ T offered[THREADS];
    offered[threadIdx.x] = own;
    __syncthreads();
    const T other = offered[threadIdx.x ^ bit];
    __syncthreads();
    return other;
}

template <class Body> struct FoldThread {
    const Fold<Body> &job;
    int lane, apart;  // `apart` threads lie between two lanes of one result
    int64_t part, result;
    bool has_result;
    Cursor<Body::OPERANDS> first;

    INLINE FoldThread(const Fold<Body> &job, int64_t block) : job(job) {
        const int thread = threadIdx.x, lanes = job.lanes, width = THREADS / lanes;
        lane = job.is_along_rows ? thread % lanes : thread / width;
        apart = job.is_along_rows ? 1 : width;
        part = block % job.parts.size[0];
        result = block / job.parts.size[0] * width;
        result += job.is_along_rows ? thread / lanes : thread % width;
        has_result = result < job.results.count;
        first = advanced(job.results.start, job.results.axes, has_result ? result : 0);
    }

    template <class Work> INLINE void sweep(Work work) const {
        if (!has_result) return;
        const auto &line = job.results.line;
        const int64_t all_lanes = job.parts.size[0] * job.lanes;
        for (int64_t i = part * job.lanes + lane; i < job.length; i += all_lanes)
            work(Packs<Body::OPERANDS>{advanced(first, job.folded, i), line,
                                       line.count(job.is_along_rows ? i : result)});
    }

    // Gives every lane the same totals. Along rows, only the pack's first item then counts.
    template <class T, class Pair> INLINE void reduce(Pack<T> &totals, Pair pair) const {
#pragma unroll
        for (int i = 1; i < PACK; i++)
            if (job.is_along_rows) totals.item[0] = pair(totals.item[0], totals.item[i]);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            if (i && job.is_along_rows) break;
            T &own = totals.item[i];
            for (int bit = apart; bit < apart * job.lanes; bit *= 2) {
                const T other = exchanged(own, bit);
                own = threadIdx.x & bit ? pair(other, own) : pair(own, other);
            }
        }
    }

    template <class T> INLINE void store_result(int k, const Pack<T> &pack) const {
        if (!has_result || lane) return;
        const auto &line = job.results.line;
        const int count = job.is_along_rows ? 1 : line.count(result);
        store(Packs<Body::OPERANDS>{advanced(first, job.parts, part), line, count}, k, pack);
    }
};

template <class Body> INLINE void run(const Fold<Body> &job, int64_t block) {
    if (!(job.results.unless && *job.results.unless)) Body::run(FoldThread<Body>(job, block));
}

// One of several jobs that share a launch. The job itself follows these words.
struct Entry {
    int64_t body, first_block;
};

template <class Job> INLINE void run_entry(const Entry *entry) {
    run(*(const Job *)(entry + 1), blockIdx.x - entry->first_block);
}
