"""The calls of `calls.py`: against Paddle's values, finite differences, and in every way to run."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt.static import InputSpec
from dpt.testing import check_output
from tests.inference.onnx_runs import exported
from tests.ops.calls import GROUPS, INPUTS, RECORDED, results_of

LINES = [line for group in GROUPS.values() for line in group]
PADDLE = json.loads(RECORDED.read_text())


def run(lines, *inputs):
    return [result for line in lines for result in results_of(line, dpt, inputs)]


def loss_of(results):
    return sum(dpt.sin(x + 1).sum() for x in results if x.is_floating_point())


def with_gradients(lines, x, y, *others):
    x.stop_gradient = y.stop_gradient = False
    results = run(lines, x, y, *others)
    return [*results, *dpt.grad(loss_of(results) + (x * y).sum(), [x, y])]


@pytest.mark.parametrize("line", LINES)
def test_values_are_paddles(line):
    results = run([line], *map(dpt.to_tensor, INPUTS.values()))
    for number, (x, (dtype, shape, values)) in enumerate(zip(results, PADDLE[line], strict=True)):
        assert (x.dtype, x.shape) == (dtype, shape), number
        # Paddle keeps some constants in float32.
        assert_allclose(x.numpy().ravel(), values, 1e-7, 1e-7, err_msg=str(number))


@pytest.mark.parametrize("line", LINES)
def test_gradients_match_finite_differences(line):
    x, y, *others = map(dpt.to_tensor, INPUTS.values())
    dx, dy = np.random.default_rng(0).normal(size=(2, *x.shape)) * 1e-7

    def loss(x, y):
        return float(loss_of(run([line], x, y, *others)) + (x * y).sum())

    *_, of_x, of_y = with_gradients([line], x, y, *others)
    change = (loss(x + dx, y + dy) - loss(x - dx, y - dy)) / 2
    assert_allclose(float((of_x * dx + of_y * dy).sum()), change, 1e-5)


@pytest.mark.parametrize("group", GROUPS)
def test_programs_and_uneven_shards_match_eager(group):
    def body(*inputs):
        return with_gradients(GROUPS[group], *inputs)

    check_output(
        body, list(INPUTS.values()), dtypes=[None], modes=["any_batch", "sharded"], places="cpu"
    )


@pytest.mark.parametrize("group", GROUPS)
def test_exported_with_a_free_batch(group, tmp_path):
    arrays = [x.astype("float32") if x.dtype.kind == "f" else x for x in INPUTS.values()]
    spec = [InputSpec([None, *x.shape[1:]], x.dtype) for x in arrays]
    model = exported(lambda *inputs: run(GROUPS[group], *inputs), spec, tmp_path / "model")
    for rows in ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 4, 3]):
        batch = [x[rows] for x in arrays]
        expected = run(GROUPS[group], *map(dpt.to_tensor, batch))
        for number, (found, truth) in enumerate(zip(model(batch), expected, strict=True)):
            assert_allclose(found, truth.numpy(), 1e-5, 1e-6, err_msg=str(number), strict=True)
