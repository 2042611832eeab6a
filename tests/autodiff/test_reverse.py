import numpy as np
import pytest

import dpt
from dpt.nn import functional as F
from tests.ops.checkers import check_derivatives


def leaf(values, dtype="float64"):
    return dpt.to_tensor(values, dtype, stop_gradient=False)


def test_gradients_accumulate_until_cleared():
    x = leaf([1.0, 2.0])
    assert x.grad is None
    (x * x).backward()
    first = x.grad
    (x * 3).backward([1, 10])
    assert (first.tolist(), x.grad.tolist(), x.grad.stop_gradient) == ([2, 4], [5, 34], True)
    x.clear_grad()
    assert x.grad.tolist() == [0, 0]
    x.clear_grad(set_to_zero=False)
    assert x.grad is None


def test_an_assigned_gradient_is_added_to():
    x = leaf([1.0])
    x.grad = np.array([5])
    x.sum().backward()
    assert x.grad.tolist() == [6]
    with pytest.raises(ValueError, match="shape"):
        x.grad = np.zeros(2)


def test_leaves_do_not_share_a_gradient():
    x, y = leaf([1.0]), leaf([1.0])
    (x + y).backward()
    x.grad.scale_(2)
    assert (x.grad.tolist(), y.grad.tolist()) == ([2], [1])


def test_a_gradient_has_its_leafs_type():
    half, single = leaf([2.0], "float16"), leaf([3.0], "float32")
    (half * single * leaf([1.0])).backward()
    assert [(x.grad.dtype, x.grad.item()) for x in (half, single)] == [("f2", 3), ("f4", 2)]


def test_a_graph_is_freed_unless_retained():
    x = leaf(3.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        (y + x).backward()
    assert x.grad.item() == 12


def test_stop_gradient_cuts_one_path():
    x = leaf(3.0)
    y = x * x
    y.stop_gradient = True
    (x * y).backward()
    assert x.grad.item() == 9


def test_no_grad_nests_and_ends_on_an_error():
    x, block = leaf(1.0), dpt.no_grad()

    @dpt.no_grad()
    def doubled(times):
        return x if times == 0 else doubled(times - 1) * 2

    with pytest.raises(RuntimeError, match="no_grad"), block:
        with block:
            pass
        (x * 2).backward()
    assert doubled(2).stop_gradient
    assert not (x * 2).stop_gradient


def test_grad_takes_intermediates_and_several_outputs():
    x = leaf(3.0)
    y = x * x
    gradients = dpt.grad([y * 2, y], [x, y], [None, 10.0])
    assert [g.item() for g in gradients] == [72, 12]
    assert x.grad is None and all(g.stop_gradient for g in gradients)


def test_grad_names_bad_arguments():
    x, unused = leaf(3.0), leaf(1.0)
    assert dpt.grad(x * 2, [x, unused], allow_unused=True)[1] is None
    with pytest.raises(ValueError, match="input 1"):
        dpt.grad(x * 2, [x, unused])
    with pytest.raises(ValueError, match="2 grad_outputs for 1 outputs"):
        dpt.grad(x * 2, x, [1.0, 1.0])
    with pytest.raises(TypeError, match="to_tensor"):
        dpt.grad(x * 2, np.ones(1))


def test_higher_derivatives():
    x = leaf(2.0)
    y, derivatives = x**5, []
    for _ in range(4):
        (y,) = dpt.grad(y, x, create_graph=True)
        derivatives.append(y.item())
    assert derivatives == [80, 160, 240, 240]


def input_gradient(x, weight):
    x.stop_gradient = False
    scores = dpt.concat([F.gelu(x @ weight).cumsum(1), x[:, [0]].tanh()], 1)
    return dpt.grad(F.cross_entropy(scores, [0, 2, 1, 0, 2]), x, create_graph=True)[0]


def network_inputs():
    random = np.random.default_rng(0)
    return [random.normal(size=shape) for shape in [(5, 3), (3, 2)]]


def test_second_derivatives_match_finite_differences():
    check_derivatives(input_gradient, network_inputs(), [0, 1])


def test_a_gradient_penalty_on_three_workers(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    x, initial = network_inputs()
    weight = leaf(initial)

    def penalise(x):
        (input_gradient(dpt.to_tensor(x), weight) ** 2).sum().backward()

    penalise(x)
    once = weight.grad.numpy()
    dpt.data_parallel(penalise)(x)
    np.testing.assert_allclose(weight.grad.numpy(), 2 * once, 1e-13)


def test_a_deep_graph_needs_no_recursion_to_walk_or_free():
    y = x = leaf(0.0)
    for _ in range(20_000):
        y = y + x
    y.backward(retain_graph=True)
    del y
    assert x.grad.item() == 20_001


def test_shared_subgraphs_are_walked_once():
    y = x = leaf(1.0)
    for _ in range(100):
        y = y + y
    y.backward()
    assert x.grad.item() == 2.0**100
