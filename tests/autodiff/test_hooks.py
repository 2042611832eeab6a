"""Tensor.register_hook and PyLayer. The eager values in the first tests are Paddle 2.6's."""

import copy
import functools
import warnings

import numpy as np
import pytest

import dpt
from dpt import nn, static
from dpt.autograd import PyLayer
from tests.inference.onnx_runs import exported

PLAIN = static.ExecutionStrategy(use_compiled_plan=False)
step = functools.partial(dpt.data_parallel, exec_strategy=PLAIN)
X = np.random.default_rng(0).normal(size=(5, 3))


def leaf(*numbers):
    return dpt.to_tensor(list(numbers), stop_gradient=False)


def test_a_hook_sees_each_pass_s_total_before_it_accumulates():
    x, seen = leaf(1.0, 2.0), []
    x.register_hook(lambda g: seen.append(g.tolist()))
    handle = x.register_hook(lambda g: g * g)
    (x * 2 + x * 3).sum().backward()
    (x * 1).sum().backward()
    assert (seen, x.grad.tolist()) == ([[5, 5], [1, 1]], [26, 26])
    assert handle.remove()
    with pytest.warns(RuntimeWarning, match="removed already"):
        assert not handle.remove()
    assert dpt.grad(x * 3, x)[0].tolist() == [3, 3]


def test_hooks_of_computed_tensors():
    x = leaf(1.0, 2.0)
    y, z = x * 2, x * 1
    y.register_hook(lambda g: g * 3)
    assert [g.tolist() for g in dpt.grad(y * 1, [x, y], retain_graph=True)] == [[6, 6], [3, 3]]
    z.register_hook(lambda g: g.zero_() is None or None)  # y is given the same gradient
    (y + z).backward()
    assert x.grad.tolist() == [6, 6]


def test_bad_hooks():
    x = leaf(1.0, 2.0)
    with pytest.raises(RuntimeError, match="gets no gradient"):
        x.detach().register_hook(print)
    x.register_hook(lambda g: g.sum())
    with pytest.raises(ValueError, match=r"test_hooks.py:\d+ gave a gradient of shape \[\] for"):
        (x * 2).backward()
    assert x.grad is None
    assert dpt.grad((twin := copy.deepcopy(x)) * 2, twin)[0].tolist() == [2, 2]


class Cube(PyLayer):
    @staticmethod
    def forward(ctx, x):
        assert not dpt.is_grad_enabled()
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensor()
        return 3 * x * x * g


class Exp(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensor()[0]


@pytest.mark.parametrize(("layer", "second"), [(Cube, 12), (Exp, np.exp(2))])
def test_a_backward_has_a_gradient(layer, second):
    x = leaf(2.0)
    (first,) = dpt.grad(layer.apply(x), x, create_graph=True)
    assert dpt.grad(first, x)[0].item() == pytest.approx(second)


class Mixed(PyLayer):
    @staticmethod
    def forward(ctx, a, factor, pair, b, fills=True):
        ctx.factor, best, flag = factor, a.argmax(), a * 0
        ctx.mark_non_differentiable(flag)
        ctx.set_materialize_grads(fills)
        return a * factor, "text", pair[0] + b, best, flag

    @staticmethod
    def backward(ctx, first, second, best, flag):
        return first * ctx.factor, [second, None], None if second is None else second + 7


@pytest.mark.parametrize("fills", [True, False])
def test_several_arguments_and_results(fills):
    a, p, q, b = (leaf(1.0, 2.0) for _ in range(4))
    first, text, second, best, flag = Mixed.apply(a, 2.0, (p, q), b=b, fills=fills)
    assert [x.stop_gradient for x in (first, second, best, flag)] == [False, False, True, True]
    first.sum().backward()
    assert (text, a.grad.tolist(), q.grad) == ("text", [2, 2], None)
    assert (p.grad.tolist(), b.grad.tolist()) == ([0, 0], [7, 7]) if fills else b.grad is None


def layer_of(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (PyLayer,), methods).apply


def test_an_argument_that_is_returned():
    x = leaf(1.0, 2.0)
    (layer_of(lambda ctx, x: x, lambda ctx, g: -g)(x) + 3 * x).backward()
    assert x.grad.tolist() == [2, 2]
    h = x * 1
    layer_of(lambda ctx, x: x.scale_(2.0), lambda ctx, g: 5 * g)(h)
    assert (h.tolist(), dpt.grad(h, x)[0].tolist()) == ([2, 4], [5, 5])


def test_bad_layers():
    x = leaf(1.0, 2.0)
    for backward, message in [
        (lambda ctx, g: (g, g), "gave 2 gradients, but forward took 1"),
        (lambda ctx, g: g[:1], r"Custom.backward, at .*test_hooks.py:\d+, gave a gradient of sh"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer_of(lambda ctx, x: x * 2, backward)(x).backward()
    with pytest.raises(TypeError, match="nested in an argument"):
        layer_of(lambda ctx, x: x["a"], None)({"a": x})
    with pytest.raises(TypeError, match="nested in a result"):
        layer_of(lambda ctx, x: {"a": x}, None)(x)


class Normalized(PyLayer):
    """Its gradient depends on all rows. `rows` is an array eagerly, and `factor` a float."""

    @staticmethod
    def forward(ctx, h, rows, factor):
        ctx.factor = factor
        return h + rows

    @staticmethod
    def backward(ctx, g):
        return ctx.factor * g / g.norm(), None


def loss_of(w, x, factor):
    h = x * w
    h.register_hook(lambda g: g - g.mean(0))
    return (Normalized.apply(h, x, factor) ** 2).sum()


def hooked_weight():
    w = dpt.create_parameter([3], "float64", default_initializer=nn.initializer.Constant(1))
    w.register_hook(lambda g: g.clip(max=0.8))
    return w


def expected_gradient():
    g = 0.5 * X / np.linalg.norm(X)
    whole = ((g - g.mean(0)) * X).sum(0) * 2
    assert whole.min() < 0.8 < whole.max()
    return whole.clip(max=0.8)


@pytest.mark.parametrize("way", ["eager", "untraced", "shards", "pool"])
def test_the_whole_batch_s_gradient_is_seen(way, monkeypatch):
    if way != "eager":
        monkeypatch.setenv(*(("CPU_NUM", "3") if way == "pool" else ("DPT_BITWISE_SHARDS", "7")))
    decorate = {"eager": lambda f: f, "untraced": dpt.data_parallel(trace=False), "shards": step}
    w = hooked_weight()
    decorate.get(way, dpt.data_parallel)(lambda x, k: loss_of(w, x, k).backward())(X, 1.0)
    np.testing.assert_allclose(w.grad.numpy(), expected_gradient())


def test_static_programs_and_export(monkeypatch, tmp_path):
    run = exported(Cube.apply, [static.InputSpec([-1, 3], "float64")], tmp_path / "cube")
    np.testing.assert_allclose(run([X])[0], X**3)
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    dpt.enable_static()
    loss = loss_of(hooked_weight(), static.data("x", [-1, 3], "float64"), 1.0)
    ((_, gradient),) = static.append_backward(loss)
    static.Executor().run(static.default_startup_program())
    for program in (None, static.CompiledProgram(static.default_main_program())):
        found = static.Executor().run(program, {"x": X}, [gradient])
        np.testing.assert_allclose(found[0], expected_gradient())


class Recomputed(PyLayer):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, g):
        x = ctx.saved_tensor()[0].detach()
        x.stop_gradient = False
        with dpt.enable_grad():
            ctx.function(x).backward(g)
        return x.grad


def test_a_backward_that_calls_backward():
    def loss_with(w, x):
        return Recomputed.apply(lambda h: h * w, x * w).sum()

    w = leaf(3.0)
    step(lambda x: loss_with(w, x).backward())(np.ones(4))
    assert w.grad.item() == 24
    dpt.enable_static()
    ((_, gradient),) = static.append_backward(loss_with(w, static.data("x", [-1])))
    assert static.Executor().run(None, {"x": np.ones(4)}, [gradient]) == [24]
    assert w.grad.item() == 24
    with pytest.warns(RuntimeWarning, match="before minimize"):
        w.register_hook(abs)


def gradient_step(w):
    return step(lambda x: dpt.grad((x * w).sum(), w)[0].sum())


def test_a_step_follows_hooks_that_come_and_go():
    w, ones = leaf(1.0), np.ones(4, np.float32)
    run = gradient_step(w)
    found = [run(ones).item()]
    double = w.register_hook(lambda g: g * 2)
    found.append(run(ones).item())
    w.register_hook(lambda g: g + 1)
    found.append(run(ones).item())
    double.remove()
    assert [*found, run(ones).item()] == [4, 8, 9, 5]


def test_a_step_follows_what_a_hook_or_a_backward_reads():
    w, factors = leaf(1.0), {"hook": 2, "backward": 1}
    w.register_hook(lambda g: g * factors["hook"])
    scaled = layer_of(lambda ctx, x: x, lambda ctx, g: g * factors["backward"])
    run = step(lambda x: dpt.grad(scaled(x * w).sum(), w)[0])
    found = [run(np.ones(2)).item()]
    for name in factors:
        factors[name] = 3
        found.append(run(np.ones(2)).item())
    assert found == [4, 6, 18]


def test_a_hook_on_an_argument_and_one_within_the_step():
    w, run = leaf(1.0), step(lambda x: (x * 3).sum().backward())
    x = leaf(1.0, 2.0)
    run(leaf(1.0, 2.0))
    x.register_hook(lambda g: -g)
    run(x)
    assert x.grad.tolist() == [-3, -3]

    @step
    def scaled(x, factor):
        handle = w.register_hook(lambda g: g * factor)
        (gradient,) = dpt.grad((x * w).sum(), w)
        handle.remove()
        return gradient

    assert [scaled(np.ones(2), factor).item() for factor in (1.0, 3.0)] == [2, 6]


class Counter:
    calls = 0

    def __call__(self, g):
        self.calls += 1
        return g


LOG = []


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (Counter(), "changes self.calls"),
        (lambda g: LOG.append("seen") or g, "changes LOG"),
        (lambda g: print(g) or g, "prints"),
        ([].append, "has no effect on any tensor"),
    ],
)
def test_effects_in_python_are_warned_of(hook, message):
    w = leaf(1.0)
    w.register_hook(hook)
    with pytest.warns(RuntimeWarning, match=f"{message}, but its Python runs only while"):
        gradient_step(w)(np.ones(2))


def test_effects_on_tensors_and_untraced_steps_are_right():
    w, total, counter = leaf(1.0), dpt.zeros([1]), Counter()
    w.register_hook(lambda g: total.set_value(total + g))

    def kept(x):
        h, seen = x * w, []
        h.register_hook(seen.append)
        (h * x).sum().backward()
        return seen[0]

    with warnings.catch_warnings(action="error"):
        traced = step(kept)
        assert [traced(np.full(2, n)).tolist() for n in (1.0, 2.0, 3.0)] == [[1, 1], [2, 2], [3, 3]]
        w.register_hook(counter)
        untraced = dpt.data_parallel(kept, trace=False)
        untraced(np.ones(2)), untraced(np.ones(2))
    assert (total.item(), counter.calls) == (32, 2)
