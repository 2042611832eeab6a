import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt import nn
from dpt.nn import functional as F
from tests.nn import norms

PADDLE = json.loads(Path(__file__).with_name("paddle_norms.json").read_text())


@pytest.fixture(autouse=True)
def three_workers(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")


def static(case):
    dpt.enable_static()
    model, forward, optimizer = norms.build(dpt, case)
    y, loss = forward(dpt.static.data("x", [-1, *norms.CASES[case][1]]))
    optimizer.minimize(loss)
    executor, main = dpt.static.Executor(), dpt.static.default_main_program()
    executor.run(dpt.static.default_startup_program())
    *training, test = norms.batches(case)
    program = dpt.static.CompiledProgram(main)
    for x in training:
        executor.run(program, {"x": x})
    program = dpt.static.CompiledProgram(main.clone(for_test=True))
    (output,) = executor.run(program, {"x": test}, [y])
    return {**norms.state(model), "output": output}


WAYS = {
    "eager": lambda case: norms.eager(dpt, case),
    "decorated": lambda case: norms.eager(dpt, case, dpt.data_parallel),
    "static": static,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", norms.CASES)
def test_training_and_inference_match_paddle(case, way):
    dpt.set_default_dtype("float64")
    results = WAYS[way](case)
    assert list(results) == list(PADDLE[case])
    for key, expected in PADDLE[case].items():  # Paddle rounds momentum and epsilon to float32
        assert_allclose(results[key], expected, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_batch_norm_sees_the_whole_batch(decorate):
    layer, x = nn.BatchNorm1D(1, momentum=0, epsilon=0), np.array([[0.0], [2], [4], [10]])
    y = decorate(lambda x: layer(x))(x)
    assert (layer._mean.item(), layer._variance.item()) == (4, 14)
    assert_allclose(y.numpy(), (x - 4) / 14**0.5, rtol=1e-6)


def test_batch_norm_gathers_no_rows():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1D(3))

    @dpt.data_parallel
    def step(x):
        (model(x) ** 3).mean().backward()

    step(np.ones((7, 2)))
    assert "for a batch's statistics" in step.explain()
    assert "optimizer," not in step.explain()
    assert "gather" not in step.explain()


def test_a_row_of_zeros_has_a_finite_gradient():
    x = dpt.to_tensor([[0.0, 0]], stop_gradient=False)
    F.normalize(x, epsilon=0.5).sum().backward()
    assert x.grad.tolist() == [[2, 2]]


def test_half_precision_does_not_overflow():
    y = F.layer_norm(dpt.to_tensor([[-1000, 1000]], "float16"), 2)
    assert (y.dtype, y.tolist()) == (np.float16, [[-1, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.BatchNorm1D(1)(np.ones((2, 3))), r"\[2, 3\].*the 1 channels"),
        (lambda: nn.BatchNorm1D(3)(np.ones(3)), "2 or 3 axes"),
        (lambda: nn.BatchNorm1D(3, data_format="NCHW"), "data_format"),
        (lambda: nn.LayerNorm(2)(np.ones((2, 3))), r"must end with \[2\]"),
        (lambda: F.rms_norm(np.ones((2, 3)), 3, np.ones(2)), r"rms_norm.*\[2, 3\].*weight.*\[2\]"),
        (
            lambda: F.batch_norm(np.ones((2, 3)), dpt.zeros([3]), dpt.ones([1]), training=True),
            r"batch_norm.*\[2, 3\].*running_var.*\[1\]",
        ),
        (lambda: F.normalize(np.ones((2, 3)), 0), "p must be positive"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unfreezing_all_parameters_leaves_the_running_statistics_untrained():
    norm = nn.BatchNorm1D(1).eval()
    for parameter in norm.parameters():
        parameter.trainable = True
    dpt.optimizer.AdamW(0.1, parameters=norm.parameters()).minimize(norm(np.ones((2, 1))).sum())
    assert (norm._mean.item(), norm._variance.item()) == (0, 1)
    assert norm.bias.item() < 0
