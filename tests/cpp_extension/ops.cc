// Ops that between them use all of the header. declared.py has their twins in Python.
#include <dpt/extension.h>

// y = scale * x * w + the offsets' sum, `total` is y's sum over rows, and `top` each row's argmax.
template <typename T> void weigh(dpt::Call call) {
    dpt::Input x = call.input("x");
    const T *w = call.input("w").data<T>();
    T *y = call.output("y").data<T>(), *total = call.output("total").data<T>();
    int64_t *top = call.output("top").data<int64_t>(), width = x.dim(-1);
    T scale = call.attr<T>("scale"), offset = 0;
    for (int i = 0; i < call.count("offsets"); i++) offset += call.attr<T>("offsets", i);
    DPT_CHECK(x.dim(0), "called with no rows");
    for (int64_t row = 0; row < x.dim(0); row++, y += width)
        for (int64_t i = 0; i < width; i++) {
            total[i] += y[i] = scale * x.data<T>()[row * width + i] * w[i] + offset;
            if (y[i] > y[top[row]]) top[row] = i;
        }
}

template <typename T> void weigh_grad(dpt::Call call) {
    dpt::Input x = call.input("x");
    const T *w = call.input("w").data<T>();
    const T *dy = call.input("y@GRAD").data<T>(), *dtotal = call.input("total@GRAD").data<T>();
    T *dx = call.output("x@GRAD").data<T>(), *dw = call.output("w@GRAD").data<T>();
    for (int64_t i = 0; i < x.numel(); i++) {
        int64_t column = i % x.dim(1);
        T g = call.attr<T>("scale") * (dy[i] + dtotal[column]);
        dx[i] = g * w[column];
        dw[column] += g * x.data<T>()[i];
    }
}

DPT_OP(weigh, "(x, w, scale: float = 1.0, offsets: list[float] = []) -> (y, total, top)")
    .row_wise()
    .whole("w")
    .summed("total")
    .infer([](dpt::Shapes shapes) {
        dpt::Shape x = shapes.input("x");
        DPT_CHECK(x.ndim() == 2 && shapes.input("w") == dpt::Shape{x[1]}, "w must fit a row");
        shapes.output("total", {x[1]});
        shapes.output("top", {x[0]}, dpt::int64);
    })
    .forward(weigh<float>, weigh<double>)
    .backward(weigh_grad<float>, weigh_grad<double>);

// The difference between each row and the next, `copies` times over.
template <typename T, bool is_backward> void steps(dpt::Call call) {
    int64_t width = call.input("x").dim(1), count = call.input("x").numel() - width;
    for (int64_t i = 0; i < count * call.attr<int>("copies"); i++) {
        if (is_backward) {
            T *dx = call.output("x@GRAD").data<T>() + i % count;
            T g = call.input("y@GRAD").data<T>()[i];
            dx[width] += g, dx[0] -= g;
        } else {
            const T *x = call.input("x").data<T>() + i % count;
            call.output("y").data<T>()[i] = x[width] - x[0];
        }
    }
}

DPT_OP(steps, "(x, copies: int = 1) -> y")
    .infer([](dpt::Shapes shapes) {
        dpt::Shape x = shapes.input("x");
        x[0] = (x[0] - 1) * shapes.attr<int>("copies");
        shapes.output("y", x);
    })
    .forward(steps<float, false>, steps<double, false>)
    .backward(steps<float, true>, steps<double, true>);

// Passes x on. It refuses 13 and 14 on the way forward, and 15 on the way back.
void picky(dpt::Call call) {
    for (int64_t i = 0; i < call.input("x").numel(); i++) {
        double x = call.output("y").data<double>()[i] = call.input("x").data<double>()[i];
        DPT_CHECK(x != 13 && x != 14, "{%g} is unlucky, señor", x);
    }
}

void picky_grad(dpt::Call call) {
    for (int64_t i = 0; i < call.input("x").numel(); i++) {
        DPT_CHECK(call.input("x").data<double>()[i] != 15, "no way back");
        call.output("x@GRAD").data<double>()[i] = call.input("y@GRAD").data<double>()[i];
    }
}

DPT_OP(picky, "(x) -> y").row_wise().forward(picky).backward(picky_grad);

DPT_OP(misbehave, "(x, how: str, y=None, loudly: bool = False) -> out").forward([](dpt::Call call) {
    auto is = [&](const char *how) { return !strcmp(call.text("how"), how); };
    if (call.attr<bool>("loudly")) throw "LOUDLY";
    if (is("standard")) throw std::bad_exception();
    if (is("number")) throw 7;
    DPT_CHECK(!is("long"), "%1023s and no more", "the end");
    if (is("name")) call.input("z");
    if (is("absent")) call.input("y");
    if (is("role")) call.output("x");
    if (is("dtype")) call.input("x").data<int32_t>();
    if (is("axis")) call.input("x").dim(2);
});

DPT_OP(halve_rows, "(x) -> y").row_wise().forward(picky).infer([](dpt::Shapes shapes) {
    shapes.output("y", {shapes.input("x")[0] / 2});
});

// Stands where a launch would, and reports what it was given.
DPT_OP(report, "(x) -> y").cuda_forward([](dpt::Call call) {
    dpt::fail("stream %lld, data %lld", (long long)call.stream(),
              (long long)call.input("x").data<float>());
});
