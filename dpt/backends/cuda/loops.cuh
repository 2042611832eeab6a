// The templates that generated loops fill in. A Body says what happens to one element; sizes,
// strides and addresses come in a job, whose fields are all 64-bit words that loops.py lays out.

#define INLINE __device__ __forceinline__

// NVRTC has no <stdint.h>.
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

constexpr int THREADS = 256;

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

template <class Body> struct Map {
    const int64_t *unless;  // if not null, a failed check sets it, and then nothing may be written
    int64_t blocks, count;
    Cursor<Body::OPERANDS> start;
    Axes<Body::AXES, Body::OPERANDS> axes;
};

template <class Body> INLINE void run(const Map<Body> &job, int64_t block) {
    if (job.unless && *job.unless) return;
    for (int64_t i = block * THREADS + threadIdx.x; i < job.count; i += job.blocks * THREADS)
        Body::element(advanced(job.start, job.axes, i).at);
}

// A reduction. Each result is shared by `lanes` threads in each of `parts` blocks. There are no
// atomics, so the order of operations depends on the sizes alone and replicas round alike.
template <class Body> struct Fold {
    Map<Body> results;
    union {
        int64_t identity_word;
        typename Body::Result identity;
    };
    int64_t length, lanes, lanes_are_adjacent, parts, part_stride;
    Axes<Body::AXES, Body::OPERANDS> folded;
};

template <class Body> INLINE void run(const Fold<Body> &job, int64_t block) {
    typedef typename Body::Result T;
    __shared__ T totals[THREADS];
    if (job.results.unless && *job.results.unless) return;

    const int thread = threadIdx.x, lanes = job.lanes, width = THREADS / lanes;
    const int lane = job.lanes_are_adjacent ? thread % lanes : thread / width;
    const int column = job.lanes_are_adjacent ? thread / lanes : thread % width;
    const int64_t part = block % job.parts, result = block / job.parts * width + column;
    const bool has_result = result < job.results.count;
    const auto first = advanced(job.results.start, job.results.axes, has_result ? result : 0);

    T total = job.identity;
    if (has_result)
        for (int64_t i = part * lanes + lane; i < job.length; i += job.parts * lanes)
            total = Body::pair(total, Body::element(advanced(first, job.folded, i).at));
    totals[thread] = total;

    const int apart = job.lanes_are_adjacent ? 1 : width;
    for (int half = lanes / 2; half; half /= 2) {
        __syncthreads();
        if (lane < half) totals[thread] = Body::pair(totals[thread], totals[thread + half * apart]);
    }
    if (has_result && lane == 0)
        *(T *)(first.at[Body::OPERANDS - 1] + part * job.part_stride) = totals[thread];
}

// One of several jobs that share a launch. The job itself follows these words.
struct Entry {
    int64_t body, first_block;
};

template <class Job> INLINE void run_entry(const Entry *entry) {
    run(*(const Job *)(entry + 1), blockIdx.x - entry->first_block);
}
