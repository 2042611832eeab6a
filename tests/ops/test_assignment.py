import numpy as np
import pytest

import dpt


def leaf(values):
    return dpt.to_tensor(values, stop_gradient=False)


@pytest.mark.parametrize(
    "derive",
    [
        *(dpt.assign, dpt.clone, dpt.detach, dpt.to_tensor, dpt.clip, dpt.flatten, dpt.t),
        *(lambda x: x.astype(x.dtype), lambda x: x[:], lambda x: x.reshape([2]), lambda x: x**1),
    ],
)
def test_a_result_is_never_its_input(derive):
    x = leaf([1.0, 2.0])
    y = derive(x)
    y.stop_gradient = True
    y.zero_()
    assert (y.tolist(), x.tolist(), x.stop_gradient) == ([0, 0], [1, 2], False)


def change_in_every_way(x):
    assert x.add_(3).subtract_(1).multiply_(4).divide_(2).scale_(2, bias=1) is x
    dpt.assign(x + 1, x)
    x[0] = 0


def test_in_place_methods_eagerly_and_on_a_tensor_that_a_step_captures():
    x = dpt.to_tensor([1.0, 2.0])
    change_in_every_way(x)
    assert x.tolist() == [0, 18]
    step = dpt.data_parallel(lambda: change_in_every_way(x))
    step()
    before = x.detach()
    step()
    assert (before.tolist(), x.tolist()) == ([0, 82], [0, 338])
    assert x.fill_(7).tolist() == [7, 7]


def test_gradients_use_the_values_from_before_a_change():
    x = leaf([3.0])
    y = x * x
    z = y * y
    y.multiply_(x)
    x.set_value([100.0])
    (z + y).backward()
    assert x.grad.tolist() == [4 * 27 + 3 * 9]


def test_assign_passes_gradients_and_set_value_does_not():
    x, assigned, loaded = leaf([3.0]), dpt.zeros([1]), dpt.zeros([1])
    dpt.assign(x * 2, assigned)
    loaded.set_value(x * 2)
    (assigned + loaded + x.detach()).backward()
    assert x.grad.tolist() == [2]


def test_augmented_assignment_changes_only_state():
    weight, total = leaf([1.0]), dpt.to_tensor([1.0])
    same_weight, first_total = weight, total
    total += 1
    with dpt.no_grad():
        weight -= 0.5
    assert (weight is same_weight, weight.is_leaf, weight.tolist()) == (True, True, [0.5])
    assert (first_total.tolist(), total.tolist()) == ([1], [2])


@pytest.mark.parametrize("change", [lambda x, y: x.add_(y), lambda x, y: x.__setitem__(..., y)])
def test_a_change_that_would_lose_a_gradient_is_refused(change):
    x, y = leaf([0.0]), leaf([2.0])
    with pytest.raises(ValueError, match="no_grad"):
        change(x, y)
    with dpt.no_grad():
        change(x, y)
    assert x.tolist() == [2]


def test_a_tensor_keeps_its_shape_and_type():
    x = dpt.to_tensor([1, 2])
    with pytest.raises(ValueError, match=r"shape \[3\].*shape is \[2\]"):
        x.set_value([1, 2, 3])
    with pytest.raises(TypeError, match="divide_ gives floats"):
        x.divide_(2)
    x.set_value(np.array([3, 4], "int8"))
    assert (x.tolist(), x.dtype) == ([3, 4], "int64")


@pytest.mark.parametrize("decorate", [lambda body: body, dpt.data_parallel], ids=["eager", "step"])
@pytest.mark.parametrize(("stop", "expected"), [(False, [2, 4]), (True, [1, 2])])
def test_gradients_flow_through_a_buffer_made_outside(decorate, stop, expected):
    buffer, weight = dpt.zeros([2]), leaf([1.0, 2.0])

    @decorate
    def body(x):
        buffer[:] = x * weight
        if stop:
            buffer.stop_gradient = True
        (buffer * weight).sum().backward()

    body(np.ones(2))
    assert weight.grad.tolist() == expected
