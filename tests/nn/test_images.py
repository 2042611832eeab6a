import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.ir.op import Type
from dpt.nn import functional as F
from dpt.ops.convolution import CONVOLUTION, CONVOLUTIONS
from dpt.ops.pooling import POOLINGS
from dpt.static import InputSpec
from dpt.testing import check_grad
from tests.inference.test_onnx import runner
from tests.nn import images
from tests.ops.checkers import draw

PADDLE = json.loads(Path(__file__).with_name("paddle_images.json").read_text())
X = np.zeros((2, 4, 5, 5), "float32")


@pytest.mark.parametrize("case", images.CASES)
def test_results_and_gradients_are_paddles(case, monkeypatch):
    """Four shards of three rows, so one is empty."""
    dpt.set_default_dtype("float64")
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "4")
    reference = dpt.static.ExecutionStrategy(use_compiled_plan=False)
    tolerance = 2e-5 if case in images.RESIZED else 1e-7  # Paddle keeps epsilon in float32
    for decorate in (lambda step: step, dpt.data_parallel(exec_strategy=reference)):
        for found, truth in zip(images.outcome(dpt, case, decorate), PADDLE[case], strict=True):
            assert_allclose(found, truth, tolerance, tolerance)


class Everything(nn.Layer):
    def __init__(self, shape):
        super().__init__()
        self.cases = [case for case in images.CASES if images.CASES[case][0] == shape]
        self.parts = [images.CASES[case][1](nn) for case in self.cases]
        self.layers = nn.LayerList([part for part in self.parts if isinstance(part, nn.Layer)])

    def forward(self, x):
        results = (part(x) for part in self.parts)
        return [y for some in results for y in (some if isinstance(some, tuple) else [some])]


@pytest.mark.parametrize("shape", [images.IMAGES, images.VOLUMES])
def test_exported_models_take_any_batch_size(shape, tmp_path):
    model, prefix = Everything(shape), str(tmp_path / "model")
    model.eval()
    spec = [InputSpec([None, *shape[1:]])]
    dpt.jit.save(model, prefix, spec)
    dpt.onnx.export(model, prefix, spec)
    x = images.waves((2, *shape[1:])).astype("float32")
    for run in (dpt.inference.create_predictor(dpt.inference.Config(prefix)).run, runner(prefix)):
        for found, truth in zip(run([x]), model(x), strict=True):
            assert_allclose(found, truth.numpy(), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("shape", [images.IMAGES, images.VOLUMES])
def test_the_batch_stays_sharded(shape, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "2")
    model = Everything(shape)

    @dpt.data_parallel(exec_strategy=dpt.static.ExecutionStrategy(use_compiled_plan=False))
    def step(x):
        loss = sum((y**2).mean() for y in model(x * scale) if y.dtype == x.dtype)
        return dpt.grad(loss, scale)

    scale = dpt.to_tensor(1.0, stop_gradient=False)
    step(images.waves(shape).astype("float32"))
    assert "rows dealt 2 + 1" in (report := step.explain())
    assert "all_gather" not in report


def test_a_static_program_takes_lines_of_any_length():
    def forward(x):
        y = F.conv1d(F.pad(x, [2, 1], "reflect", data_format="NCL"), weight, padding="SAME")
        return F.adaptive_avg_pool1d(F.avg_pool1d(F.max_pool1d(y, 2, ceil_mode=True), 3, 1, 1), 1)

    weight, lines = images.waves((3, 2, 4)), [images.waves((n, 2, 3 + n)) for n in (1, 4)]
    expected = [forward(x).numpy() for x in lines]
    dpt.enable_static()
    y = forward(dpt.static.data("x", [-1, 2, -1], "float64"))
    for x, truth in zip(lines, expected, strict=True):
        assert_allclose(dpt.static.Executor().run(feed={"x": x}, fetch_list=[y])[0], truth)


def test_same_padding_allows_for_dilation():
    y = F.conv1d([[[1.0, 2, 3, 4, 5]]], [[[1.0, 10, 100]]], padding="SAME", dilation=2)
    assert_array_equal(y, [[[310, 420, 531, 42, 53]]])


def test_ceil_mode_adds_no_window_of_padding_alone():
    y = F.avg_pool1d([[[1.0, 2, 3, 4, 5]]], 2, padding=1, ceil_mode=True)
    assert_array_equal(y, [[[1, 2.5, 4.5]]])


def test_filters_start_with_paddles_spread():
    layer = nn.Conv2D(32, 64, 3, groups=2)
    assert layer.weight.numpy().std() == pytest.approx((2 / (32 * 9)) ** 0.5, rel=0.05)
    assert not layer.bias.numpy().any()


def test_second_derivatives():
    def slopes(x, w):
        x.stop_gradient = w.stop_gradient = False
        loss = (F.max_pool2d(F.conv2d(x, w, padding=1), 2, 1) ** 3).sum()
        return dpt.grad(loss, [x, w], create_graph=True)

    arrays = [images.waves((1, 2, 3, 3)), images.waves((2, 2, 2, 2), 1)]
    check_grad(slopes, arrays, dtypes=["float64"], modes=["eager"])


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_auto_cast_treats_it_as_a_linear_layer(decorate):
    """Small whole numbers, so that sums are exact in float32 but not in 16 bits."""
    rng = np.random.default_rng(0)
    x, w, b = (rng.integers(1, 40, s).astype("float32") + 2**-12 for s in [(9, 6), (6, 4), (4,)])

    def through(function):
        @decorate
        def step(*inputs):
            for tensor in inputs:
                tensor.stop_gradient = False
            with dpt.amp.auto_cast(dtype="bfloat16"):
                y = function(*inputs)
            return y, *dpt.grad(y.astype("float32").sum() * 7, inputs)

        return step(*map(dpt.to_tensor, (x, w, b)))

    found = through(lambda x, w, b: F.conv1d(x.unsqueeze(2), w.T.unsqueeze(2), b).squeeze(2))
    for result, truth in zip(found, through(F.linear), strict=True):
        assert_array_equal(result.numpy(), truth.numpy(), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv2D(3, 2, 3)(X), r"\[2, 4, 5, 5\] and a weight of shape \[2, 3, 3, 3\]"),
        (lambda: nn.Conv2D(4, 2, 3, dilation=3)(X), r"\[2, 4, 3, 3\] do not fit: a window of \[7"),
        (lambda: nn.Conv1D(4, 2, 3)(X), r"has 3 axes, but the input's shape is \[2, 4, 5, 5\]"),
        (lambda: nn.Conv2D(4, 3, 3, groups=2), "groups=2 must divide"),
        (lambda: F.conv2d(X, X, np.zeros(3)), r"needs a bias of shape \[2\], not \[3\]"),
        (lambda: F.conv2d(X, X, stride=0), "stride must be from 1"),
        (lambda: F.conv2d(X, X, padding=[1, 2, 3]), "does not fit 2D images"),
        (lambda: F.conv2d(X, X, padding="full"), "'SAME' or 'VALID'"),
        (lambda: F.conv2d(X, X, padding=[[0, 0], [1, 0], [0, 0], [0, 0]]), "or the channels"),
        (lambda: F.conv2d(X, X, data_format="NCL"), "data_format must be one of"),
        (lambda: F.max_pool2d(X, 6), r"\[2, 4, 5, 5\], a window of \[6, 6\] is larger"),
        (lambda: F.avg_pool2d(X, 2, padding=2), "must be less than kernel_size"),
        (lambda: F.adaptive_avg_pool2d(X, 0), "output_size must be from 1"),
        (lambda: F.pad(X, [5, 0, 0, 0], "reflect"), "too short"),
        (lambda: F.pad(X, [1, 1]), r"does not fit shape \[2, 4, 5, 5\]"),
        (lambda: nn.GroupNorm(2, 6)(X), r"\[2, 4, 5, 5\] .* shape \[6\]"),
        (lambda: nn.BatchNorm2D(4)(X[0]), "takes 4 axes"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("op", [*CONVOLUTIONS, *POOLINGS], ids=repr)
def test_primitives_refuse_what_a_model_file_might_hold(op):
    sample = op.samples[-1]
    inputs = [Type(x.shape, x.dtype) for x in draw(sample, "float32")]
    for key, item in sample.attrs.items():
        if isinstance(item, tuple):
            wrongs = [(*item, 1), (-1, *item[1:]), (1.0, *item[1:]), (2**40, *item[1:])]
        else:
            wrongs = [0, -2, 3, 2.0]
        for wrong in wrongs:
            with pytest.raises(ValueError):
                op.result_types(inputs, {**sample.attrs, key: wrong})
    for i, x in enumerate(inputs):
        wrongs = [x._replace(shape=x.shape[1:]), x._replace(dtype=np.dtype("int64"))]
        if len(inputs) > 1:
            wrongs.append(x._replace(shape=(*x.shape[:3], 0)))
            if op is not CONVOLUTION and x.shape[0] == 5:
                wrongs.append(x._replace(shape=(5, 9, *x.shape[2:])))
        for wrong in wrongs:
            with pytest.raises(ValueError):
                op.result_types([*inputs[:i], wrong, *inputs[i + 1 :]], sample.attrs)
