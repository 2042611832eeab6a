#include <dpt/extension.h>

template <typename T> static void forward(dpt::Call call) {
    const T *x = call.input("x").data<T>();
    T *y = call.output("y").data<T>();
    for (int64_t i = 0, n = call.input("x").numel(); i < n; i++) y[i] = x[i] < 0 ? 0 : x[i];
}

template <typename T> static void backward(dpt::Call call) {
    const T *y = call.input("y").data<T>(), *dy = call.input("y@GRAD").data<T>();
    T *dx = call.output("x@GRAD").data<T>();
    for (int64_t i = 0, n = call.input("y").numel(); i < n; i++) dx[i] = dy[i] * (y[i] > 0);
}

DPT_OP(relu2, "(x) -> y")
    .row_wise()
    .forward(forward<float>, forward<double>)
    .backward(backward<float>, backward<double>);
