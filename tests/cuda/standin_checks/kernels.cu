#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct Words { long long w[3]; };

#define TOTAL(name, WAIT)                                                          \
  extern "C" __global__ void __launch_bounds__(64) name(const __grid_constant__ Words a) { \
    __shared__ float warps[2];                                                     \
    float x = threadIdx.x < a.w[2] ? ((float*)a.w[0])[threadIdx.x] : 0;            \
    for (int d = 16; d; d /= 2) x += __shfl_down_sync(~0u, x, d);                  \
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;                        \
    WAIT;                                                                          \
    if (threadIdx.x == 0) *(float*)a.w[1] = warps[0] + warps[1];                   \
  }
TOTAL(total, __syncthreads())
TOTAL(racy_total, )

extern "C" __global__ void narrow(const float* x, __half* h, __nv_bfloat16* b, float scale) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  h[i] = __float2half_rn(x[i] * scale);
  b[i] = __float2bfloat16_rn(x[i] * scale);
}

struct Wide { long long w[513]; };
extern "C" __global__ void too_wide(Wide a) {}
__global__ void mangled() {}
