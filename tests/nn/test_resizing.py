"""Interpolation and transposed convolution, beyond the values that test_images.py compares."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.ir.op import Type
from dpt.nn import functional as F
from dpt.ops.resampling import RESAMPLE, RESAMPLINGS
from dpt.static import InputSpec
from dpt.tensor.dispatch import apply
from tests.inference.onnx_runs import exported
from tests.nn.images import waves
from tests.ops.checkers import draw
from tests.plans import plan_of

X = np.zeros((2, 4, 5, 5), "float32")


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2D(2, 4, 3, 2, 1), nn.Conv2DTranspose(4, 4, 3, 2, 1, 1)

    def forward(self, x):
        low, size = F.relu(self.down(x)), dpt.shape(x)[2:]
        modes = ("nearest", "bilinear", "bicubic", "area")
        same = [F.interpolate(low, size, mode=mode) for mode in modes]
        return [
            dpt.concat([self.up(low, output_size=size), *same], 1),
            self.up(low),
            F.interpolate(low, None, [1.1, 2.5], "bilinear", align_mode=1),
            F.interpolate(low, [3, 1], mode="bicubic", align_corners=True),
            F.interpolate(x, [2, 3], mode="area"),
        ]


def test_a_model_exports_with_a_free_height_and_width(tmp_path):
    model, prefix, spec = Decoder(), str(tmp_path / "model"), [InputSpec([None, 2, None, None])]
    dpt.jit.save(model, prefix, spec)
    for run in (exported(model.forward, spec, prefix), lambda x: dpt.jit.load(prefix)(*x)):
        for shape in [(1, 2, 7, 10), (3, 2, 22, 1)]:
            x = waves(shape).astype("float32")
            for found, truth in zip(run([x]), model(x), strict=True):
                assert_allclose(np.asarray(found), truth.numpy(), 1e-5, 1e-5, strict=True)


def test_a_static_program_with_free_sizes_has_the_gradients_of_eager_code():
    def slope(x):
        x.stop_gradient = False
        y = F.conv2d_transpose(F.interpolate(x, None, 1.5, "bicubic"), weight, stride=2)
        return (F.interpolate(y, dpt.shape(x)[2:], mode="area") * x).sum()

    weight, images = waves((2, 2, 3, 3)), dpt.to_tensor(waves((3, 2, 4, 5)))
    (expected,), feed = dpt.grad(slope(images), images), {"x": images.numpy()}
    expected = expected.numpy()
    dpt.enable_static()
    x = dpt.static.data("x", [-1, 2, -1, -1], "float64")
    (found,) = dpt.static.Executor().run(feed=feed, fetch_list=dpt.static.gradients(slope(x), x))
    assert_allclose(found, expected)


def test_images_stay_channels_last_through_a_decoder():
    first, up = nn.Conv2D(2, 4, 3, padding=1), nn.Conv2DTranspose(4, 2, 2, 2)

    @dpt.data_parallel(exec_strategy=dpt.static.ExecutionStrategy(use_compiled_plan=False))
    def step(x):
        return dpt.grad(up(F.interpolate(first(x), None, 2, "bilinear")).max(), first.weight)

    step(waves((3, 2, 5, 6)).astype("float32"))
    resamplings = plan_of(step).program.of(*RESAMPLINGS)
    assert [x.attrs["axis"] for x in resamplings] == [2, 1, 1, 2]


@pytest.mark.parametrize(("results", "width"), [(7, 1), (7, 19), (600, 1), (600, 3)])
def test_the_kernels_match_a_dense_product(results, width):
    rng = np.random.default_rng(0)
    index = rng.integers(-1, 6, (3, results, 4))
    shapes = (3, 5, width), index.shape, (3, results, width)
    x, weights, g = (rng.normal(size=shape).astype("float32") for shape in shapes)

    @dpt.data_parallel
    def step(x, index, weights, g):
        x.stop_gradient = weights.stop_gradient = False
        y = apply(RESAMPLE, x, index, weights, axis=1)
        return y, *dpt.grad(y, [x, weights], g)

    picks = (index[..., None] == np.arange(5)).astype("float64")
    expected = [
        np.einsum("nrks,nrk,nsc->nrc", picks, weights, x),
        np.einsum("nrks,nrk,nrc->nsc", picks, weights, g),
        np.einsum("nrks,nrc,nsc->nrk", picks, g, x),
    ]
    for found, truth in zip(step(x, index, weights, g), expected, strict=True):
        assert_allclose(found, truth, 1e-5, 1e-5)


def test_labels_keep_their_type():
    labels = np.array([[[[2**60 + 1, 7]]]])
    assert_array_equal(F.interpolate(labels, [1, 4]).numpy(), labels.repeat(2, 3), strict=True)


def test_an_infinity_stays_in_its_own_window():
    y = F.interpolate([[[1.0, 2, 3, 4, np.inf]]], [2], mode="area")
    assert_array_equal(y, [[[2, np.inf]]])


def test_a_scale_is_taken_as_it_was_written():
    assert F.interpolate(np.zeros((1, 1, 90, 9)), None, [1.3, 1 / 3]).shape == [1, 1, 117, 3]


def test_output_padding_may_pass_the_stride_if_the_dilation_is_larger():
    y = F.conv1d_transpose([[[1.0, 2]]], [[[1.0, 10]]], padding=1, output_padding=2, dilation=3)
    assert_array_equal(y, [[[2, 0, 10, 20, 0]]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.interpolate(X), "either a size or a scale_factor"),
        (lambda: F.interpolate(X, [2, 2], 2), "either a size or a scale_factor"),
        (lambda: F.interpolate(X, [2, 4, 9, 9]), r"\[2, 4, 5, 5\] has 2 axes to resize"),
        (lambda: F.interpolate(X, None, 0.1), r"cannot be resized to \[0, 0\]"),
        (lambda: F.interpolate(X, [-1, -1]), r"dpt.shape\(x\)"),
        (lambda: F.interpolate(X, None, -2), "must be positive"),
        (lambda: F.interpolate(X, 2, mode="linear"), "'linear' takes 3 axes"),
        (lambda: F.interpolate(X, 2, mode="cubic"), "mode must be one of"),
        (lambda: F.interpolate(X, 2, align_corners=True), "cannot align corners"),
        (lambda: nn.Conv2DTranspose(3, 2, 2)(X), r"\[2, 4, 5, 5\] and a weight of shape \[3, 2"),
        (lambda: nn.Conv2DTranspose(4, 2, 2, 2, 0, 2)(X), "output_padding 2 must be less"),
        (lambda: nn.Conv2DTranspose(4, 2, 2, 2)(X, [12, 10]), r"from \[10, 10\] to \[11, 11\]"),
        (lambda: nn.Conv2DTranspose(4, 2, 2, padding=3)(X), "leave no result"),
        (lambda: nn.Conv3D(1, 2, 5)(X[:, None]), "depth 5 is deeper than a volume of 4"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("op", RESAMPLINGS, ids=repr)
def test_primitives_refuse_what_a_model_file_might_hold(op):
    sample = op.samples[-1]
    inputs = [Type(x.shape, x.dtype) for x in draw(sample, "float32")]
    for axis in (0, -1, 3, 1.0):
        with pytest.raises(ValueError):
            op.result_types(inputs, {**sample.attrs, "axis": axis})
    for i, x in enumerate(inputs):
        for wrong in (x._replace(shape=(4, *x.shape[1:])), x._replace(dtype=np.dtype("int32"))):
            with pytest.raises(ValueError):
                op.result_types([*inputs[:i], wrong, *inputs[i + 1 :]], sample.attrs)
