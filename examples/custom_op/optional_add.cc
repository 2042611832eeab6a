// x plus all of `y`, which is a tensor for one op and a list for the other. With no y, x + x.
#include <dpt/extension.h>

template <typename T> static void add_to(dpt::Output total, dpt::Input term) {
    T *out = total.data<T>();
    const T *in = term.data<T>();
    for (int64_t i = 0, n = total.numel(); i < n; i++) out[i] += in[i];
}

template <typename T> static void add(dpt::Call call) {
    add_to<T>(call.output("out"), call.input("x"));
    if (!call.has("y")) add_to<T>(call.output("out"), call.input("x"));
    for (int i = 0; i < call.count("y"); i++) add_to<T>(call.output("out"), call.input("y", i));
}

template <typename T> static void add_grad(dpt::Call call) {
    dpt::Input g = call.input("out@GRAD");
    add_to<T>(call.output("x@GRAD"), g);
    if (!call.has("y")) add_to<T>(call.output("x@GRAD"), g);
    for (int i = 0; i < call.count("y"); i++) add_to<T>(call.output("y@GRAD", i), g);
}

static void same_shapes(dpt::Shapes shapes) {
    for (int i = 0; i < shapes.count("y"); i++)
        DPT_CHECK(shapes.input("y", i) == shapes.input("x"), "y must have the shape of x");
}

DPT_OP(custom_add, "(x, y: Tensor | None = None) -> out")
    .row_wise()
    .infer(same_shapes)
    .forward(add<float>, add<double>)
    .backward(add_grad<float>, add_grad<double>);

DPT_OP(custom_add_vec, "(x, y: list[Tensor] | None = None) -> out")
    .row_wise()
    .infer(same_shapes)
    .forward(add<float>, add<double>)
    .backward(add_grad<float>, add_grad<double>);
