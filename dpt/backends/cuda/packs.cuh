// What all kernels share: types, and the packs of adjacent elements that a thread takes at once.

#define INLINE __device__ __forceinline__

// NVRTC has no <stdint.h>, and no INFINITY.
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
INLINE float infinity() { return __int_as_float(0x7f800000); }

constexpr int THREADS = 256, PACK = 4;  // mirrored in kernels.py

// For a kernel that gives each item a thread of its own.
INLINE int64_t thread_number() { return int64_t(blockIdx.x) * THREADS + threadIdx.x; }

template <class T> struct alignas(sizeof(T) * PACK < 16 ? sizeof(T) * PACK : 16) Pack {
    T item[PACK];
};

#define FOR_EACH_ITEM(i) _Pragma("unroll") for (int i = 0; i < PACK; i++)

template <class T> INLINE Pack<T> filled(T x) {
    Pack<T> pack;
    FOR_EACH_ITEM(i) pack.item[i] = x;
    return pack;
}

template <class To, class From> INLINE Pack<To> converted(const Pack<From> &given) {
    Pack<To> pack;
    FOR_EACH_ITEM(i) pack.item[i] = given.item[i];
    return pack;
}

// Whether one vector instruction can move `count` elements that lie `step` bytes apart.
template <class T> INLINE bool is_vector(const T *at, int count, int64_t step) {
    return count == PACK && step == sizeof(T) && uint64_t(at) % alignof(Pack<T>) == 0;
}

// The items from `count` on repeat the first, so whatever is computed from them is harmless.
template <class T> INLINE Pack<T> load(const T *at, int count, int64_t step = sizeof(T)) {
    if (is_vector(at, count, step)) return *(const Pack<T> *)at;
    Pack<T> pack;
    FOR_EACH_ITEM(i) pack.item[i] = *(const T *)((const char *)at + (i < count ? i * step : 0));
    return pack;
}

template <class T>
INLINE void store(T *at, const Pack<T> &pack, int count, int64_t step = sizeof(T)) {
    if (is_vector(at, count, step)) {
        *(Pack<T> *)at = pack;
        return;
    }
    FOR_EACH_ITEM(i) if (i < count) *(T *)((char *)at + i * step) = pack.item[i];
}
