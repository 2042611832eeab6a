// Sums, products and maxima over rows, taken in order. CuPy's use atomics or running totals, whose
// rounding would let replicas drift apart. Threads run along a row.

enum Merge { SUM, LARGEST, PRODUCT };

template <class T>
INLINE T merged(T x, T y, Merge merge) {
    return merge == SUM ? x + y : merge == PRODUCT ? x * y : (x > y) | (x != x) ? x : y;
}

// Each block owns the table rows that equal its number, modulo the power of two that is their count.
template <class T>
INLINE void merge_at(T *table, const int64_t *ids, const T *rows, int64_t count, int64_t width,
                     Merge merge) {
    for (int64_t column = threadIdx.x; column < width; column += blockDim.x)
        for (int64_t i = 0; i < count; i++)
            if ((ids[i] & (gridDim.x - 1)) == blockIdx.x)
                table[ids[i] * width + column] =
                    merged(table[ids[i] * width + column], rows[i * width + column], merge);
}

// A block for each run of rows. The last run ends at `count`.
template <class T>
INLINE void reduce_at(T *totals, const int64_t *starts, const T *rows, int64_t count, int64_t width,
                      Merge merge) {
    const int64_t run = blockIdx.x, stop = run + 1 < gridDim.x ? starts[run + 1] : count;
    for (int64_t column = threadIdx.x; column < width; column += blockDim.x) {
        T x = rows[starts[run] * width + column];
        for (int64_t i = starts[run] + 1; i < stop; i++)
            x = merged(x, rows[i * width + column], merge);
        totals[run * width + column] = x;
    }
}

#define ROW_KERNEL(name, T, call)                                                               \
    extern "C" __global__ void name##_##T(T *out, const int64_t *at, const T *rows,             \
                                          int64_t count, int64_t width) {                       \
        call;                                                                                   \
    }
#define ROW_KERNELS(T)                                                                          \
    ROW_KERNEL(add_at, T, merge_at(out, at, rows, count, width, SUM))                           \
    ROW_KERNEL(maximum_at, T, merge_at(out, at, rows, count, width, LARGEST))                   \
    ROW_KERNEL(multiply_at, T, merge_at(out, at, rows, count, width, PRODUCT))                  \
    ROW_KERNEL(add_reduceat, T, reduce_at(out, at, rows, count, width, SUM))                    \
    ROW_KERNEL(maximum_reduceat, T, reduce_at(out, at, rows, count, width, LARGEST))

ROW_KERNELS(float)
ROW_KERNELS(double)
ROW_KERNELS(int64_t)
ROW_KERNELS(int32_t)
ROW_KERNELS(int16_t)
ROW_KERNELS(int8_t)
ROW_KERNELS(uint8_t)
