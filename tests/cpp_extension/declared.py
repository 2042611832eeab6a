"""The same ops in C++, in Python, and composed of built-in ones."""

import functools
from pathlib import Path
from types import SimpleNamespace

import dpt
from tests.jobs import ROOT

HERE = Path(__file__).resolve().parent
EXAMPLES = ROOT / "examples" / "custom_op"


@functools.cache
def in_cpp():
    sources = [HERE / "ops.cc", EXAMPLES / "relu2.cc", EXAMPLES / "optional_add.cc"]
    strict = ["-O1", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    return dpt.cpp_extension.load("ops", sources, extra_cxx_cflags=strict)


@functools.cache
def in_python():
    python_op = dpt.cpp_extension.python_op

    @python_op("(x) -> y", backward=lambda xp, x, y, dy: dy * (y > 0), row_wise=True)
    def relu2(xp, x):
        return xp.maximum(x, 0)

    def add_grad(xp, x, y, out, g):
        return (2 * g, None) if y is None else (g, [g] * len(y) if isinstance(y, list) else g)

    @python_op("(x, y=None) -> out", backward=add_grad, row_wise=True)
    def custom_add(xp, x, y):
        return x + (x if y is None else y)

    @python_op("(x, y: list[Tensor] | None = None) -> out", backward=add_grad, row_wise=True)
    def custom_add_vec(xp, x, y):
        return sum(y or [x], x)

    def weigh_grad(xp, x, w, scale, offsets, y, total, top, dy, dtotal, dtop):
        g = scale * (dy + dtotal)
        return g * w, (g * x).sum(0)

    @python_op(
        "(x, w, scale: float = 1.0, offsets: list[float] = []) -> (y, total, top)",
        backward=weigh_grad,
        infer=lambda x, w, scale, offsets: (x, w, (x.shape[:1], "int64")),
        row_wise=True,
        whole="w",
        summed=["total"],
    )
    def weigh(xp, x, w, scale, offsets):
        assert len(x), "called with no rows"
        y = scale * x * w + sum(offsets)
        return y, y.sum(0), y.argmax(1)

    def steps_grad(xp, x, copies, y, dy):
        g = dy.reshape(copies, -1, x.shape[1]).sum(0)
        return -xp.diff(g, axis=0, prepend=0, append=0)

    @python_op(
        "(x, copies: int = 1) -> y",
        backward=steps_grad,
        infer=lambda x, copies: (((x.shape[0] - 1) * copies, x.shape[1]), x.dtype),
    )
    def steps(xp, x, copies):
        return xp.tile(xp.diff(x, axis=0), (copies, 1))

    def picky_grad(xp, x, y, dy):
        if (x == 15).any():
            raise KeyError("no way back")
        return dy

    @python_op("(x) -> y", backward=picky_grad, row_wise=True)
    def picky(xp, x):
        for number in x[(x == 13) | (x == 14)]:
            raise ArithmeticError(f"{{{number:g}}} is unlucky, señor")
        return x

    ops = relu2, custom_add, custom_add_vec, weigh, steps, picky
    return SimpleNamespace(**{op.__name__: op for op in ops})


def _weigh(x, w, scale=1.0, offsets=()):
    y = scale * x * w + sum(offsets)
    return y, y.sum(0), y.argmax(1)


BUILT_IN = SimpleNamespace(
    relu2=dpt.nn.functional.relu,
    custom_add=lambda x, y=None: x + (x if y is None else y),
    custom_add_vec=lambda x, y=None: sum(y or [x], x),
    weigh=_weigh,
    steps=lambda x, copies=1: dpt.concat([x[1:] - x[:-1]] * copies),
)
LANGUAGES = [in_cpp, in_python]
