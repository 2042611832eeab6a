#include <dpt/extension.h>

template <typename T>
__global__ void keep_if_positive(const T *sign, const T *in, T *out, int64_t n) {
    int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
    if (i < n) out[i] = sign[i] > FLOOR ? in[i] : 0;
}

template <typename T> static void launch(dpt::Call call, const char *in, const char *out) {
    int64_t n = call.input("x").numel();
    keep_if_positive<<<n / 256 + 1, 256, 0, call.stream()>>>(
        call.input("x").data<T>(), call.input(in).data<T>(), call.output(out).data<T>(), n);
    cudaError_t status = cudaGetLastError();
    DPT_CHECK(status == cudaSuccess, "%s", cudaGetErrorString(status));
}

template <typename T> static void forward(dpt::Call call) { launch<T>(call, "x", "y"); }
template <typename T> static void backward(dpt::Call call) { launch<T>(call, "y@GRAD", "x@GRAD"); }

DPT_OP(cuda_relu, "(x) -> y")
    .row_wise()
    .cuda_forward(forward<float>, forward<double>)
    .cuda_backward(backward<float>, backward<double>);
