// What NVRTC gives every source. __global__ and __launch_bounds__ are left for _raw.py to find.
#include "place.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDA_ARCH__ 900
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))

typedef decltype(sizeof 0) size_t;

extern "C" { StandinPlace standin_place; }
static const dim3 &gridDim = standin_place.grid, &blockDim = standin_place.block,
                  &blockIdx = standin_place.block_index, &threadIdx = standin_place.thread_index;
constexpr int warpSize = 32;

inline void __syncthreads() { standin_place.wait(STANDIN_AT_BLOCK); }
inline void __syncwarp(unsigned = ~0u) { standin_place.wait(STANDIN_AT_WARP); }
inline void __threadfence() {}

inline int standin_thread() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
template <class T> T __shfl_sync(unsigned, T value, int lane) {
  static T lanes[32];
  lanes[standin_thread() % 32] = value;
  __syncwarp();
  if (lane < 32) value = lanes[lane];
  __syncwarp();
  return value;
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, standin_thread() % 32 + distance);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, standin_thread() % 32 ^ bits);
}

#define STANDIN_ATOMIC(name, T, result) \
  inline T name(T* at, T x) { T old = *at; *at = result; return old; }
STANDIN_ATOMIC(atomicAdd, float, old + x)
STANDIN_ATOMIC(atomicAdd, double, old + x)
#define STANDIN_INTEGER(T)                           \
  inline T min(T x, T y) { return x < y ? x : y; }   \
  inline T max(T x, T y) { return x < y ? y : x; }   \
  STANDIN_ATOMIC(atomicMax, T, max(old, x))          \
  STANDIN_ATOMIC(atomicMin, T, min(old, x))          \
  STANDIN_ATOMIC(atomicOr, T, old | x)
STANDIN_INTEGER(int) STANDIN_INTEGER(unsigned)
STANDIN_INTEGER(long long) STANDIN_INTEGER(unsigned long long)
STANDIN_ATOMIC(atomicAdd, int, old + x)
STANDIN_ATOMIC(atomicAdd, unsigned, old + x)
STANDIN_ATOMIC(atomicAdd, unsigned long long, old + x)

#define STANDIN_MATH(name, parameters, ...)                                         \
  extern "C" double name parameters(double) noexcept;                               \
  extern "C" float name##f parameters(float) noexcept;                              \
  inline float name parameters(float) { return name##f(__VA_ARGS__); }
#define STANDIN_X(T) (T x)
#define STANDIN_XY(T) (T x, T y)
#define STANDIN_XYZ(T) (T x, T y, T z)
#define STANDIN_1(name) STANDIN_MATH(name, STANDIN_X, x)
#define STANDIN_2(name) STANDIN_MATH(name, STANDIN_XY, x, y)
STANDIN_1(exp) STANDIN_1(exp2) STANDIN_1(expm1) STANDIN_1(log) STANDIN_1(log2) STANDIN_1(log10)
STANDIN_1(log1p) STANDIN_1(sqrt) STANDIN_1(cbrt) STANDIN_1(erf) STANDIN_1(erfc) STANDIN_1(fabs)
STANDIN_1(sin) STANDIN_1(cos) STANDIN_1(tan) STANDIN_1(asin) STANDIN_1(acos) STANDIN_1(atan)
STANDIN_1(sinh) STANDIN_1(cosh) STANDIN_1(tanh) STANDIN_1(asinh) STANDIN_1(acosh) STANDIN_1(atanh)
STANDIN_1(floor) STANDIN_1(ceil) STANDIN_1(trunc) STANDIN_1(round) STANDIN_1(rint)
STANDIN_1(nearbyint) STANDIN_1(lgamma) STANDIN_1(tgamma)
STANDIN_2(pow) STANDIN_2(fmod) STANDIN_2(fmax) STANDIN_2(fmin) STANDIN_2(atan2) STANDIN_2(hypot)
STANDIN_2(copysign) STANDIN_2(nextafter)
STANDIN_MATH(fma, STANDIN_XYZ, x, y, z)

#define STANDIN_REAL(T)                                       \
  inline T min(T x, T y) { return fmin(x, y); }               \
  inline T max(T x, T y) { return fmax(x, y); }               \
  inline T abs(T x) { return fabs(x); }                       \
  inline T rsqrt(T x) { return 1 / sqrt(x); }                 \
  inline T pow(T x, int y) { return pow(x, T(y)); }           \
  inline bool isnan(T x) { return __builtin_isnan(x); }       \
  inline bool isinf(T x) { return __builtin_isinf(x); }       \
  inline bool isfinite(T x) { return __builtin_isfinite(x); } \
  inline bool signbit(T x) { return __builtin_signbit(x); }
STANDIN_REAL(float) STANDIN_REAL(double)
inline float rsqrtf(float x) { return rsqrt(x); }

#define STANDIN_BITS(name, From, To) \
  inline To name(From x) { return __builtin_bit_cast(To, x); }
STANDIN_BITS(__int_as_float, int, float) STANDIN_BITS(__float_as_int, float, int)
STANDIN_BITS(__uint_as_float, unsigned, float) STANDIN_BITS(__float_as_uint, float, unsigned)
STANDIN_BITS(__longlong_as_double, long long, double)
STANDIN_BITS(__double_as_longlong, double, long long)
template <class T> T __ldg(const T* at) { return *at; }

// A kernel's parameter sizes, ending in 0, and a call with arguments as cuLaunchKernel takes them.
template <auto kernel> struct StandinEntry;
template <class... P, void (*kernel)(P...)> struct StandinEntry<kernel> {
  static constexpr int sizes[] = {sizeof(P)..., 0};
  template <int... i> struct Call {
    static void with(void** arguments) { kernel(*(P*)arguments[i]...); }
  };
  static constexpr auto call = Call<__integer_pack(int(sizeof...(P)))...>::with;
};
struct StandinKernel { void (*call)(void**); const int* sizes; int most_threads; };
constexpr int standin_bound(int threads = 1024, int = 0) { return threads; }
