"""Layers for images and volumes, beyond the values that test_images.py compares."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.ir.op import REGISTRY
from dpt.nn import functional as F
from dpt.static import ExecutionStrategy, InputSpec
from tests.inference.onnx_runs import exported
from tests.nn.images import waves
from tests.plans import plan_of

X = np.zeros((2, 4, 5, 5), "float32")
interpreted = dpt.data_parallel(exec_strategy=ExecutionStrategy(use_compiled_plan=False))


def on_images():
    norm, slopes = nn.InstanceNorm2D(4), nn.PReLU(4)

    def forward(x):
        shape, theta = dpt.shape(x), x[:, :2, 0, :3]
        grid = F.affine_grid(theta * 2, shape, align_corners=False)
        return [
            F.grid_sample(x, grid),
            F.grid_sample(x, F.affine_grid(theta * 3, shape), padding_mode="reflection"),
            F.fold(F.unfold(x, 3, 2, 1), shape[2:], 3, 2, 1),
            F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(slopes(norm(x)), 2), 2), 2),
            F.local_response_norm(nn.Pad2D(1, "reflect")(x), 3, 1.0),
            F.adaptive_avg_pool2d(x, [None, 3]),
            F.alpha_dropout(F.dropout2d(x, training=False), training=False),
        ]

    return forward, [(1, 4, 3, 8), (3, 4, 6, 5)]


def on_volumes():
    down, up = nn.Conv3D(4, 2, 3, 2, 1, groups=2), nn.Conv3DTranspose(2, 2, 3, 2, 1)

    def forward(x):
        return [
            up(down(x), output_size=dpt.shape(x)[2:]),
            *F.max_pool3d(x, 2, return_mask=True),
            F.avg_pool3d(x, 3, 2, 1),
            F.adaptive_avg_pool3d(x, 2),
            F.interpolate(x, None, 1.5, "trilinear"),
        ]

    return forward, [(1, 4, 3, 4, 5), (2, 4, 6, 2, 3)]


@pytest.mark.parametrize("model", [on_images, on_volumes])
def test_layers_export_with_free_sizes(model, tmp_path):
    forward, shapes = model()
    spec = [InputSpec([None, 4, *[None] * (len(shapes[0]) - 2)])]
    run = exported(forward, spec, tmp_path / "model")
    for shape in shapes:
        x = waves(shape).astype("float32")
        for found, truth in zip(run([x]), forward(dpt.to_tensor(x)), strict=True):
            assert_allclose(found, truth.numpy(), 1e-5, 1e-5, strict=True)


def test_an_image_broadcasts_against_a_volume_in_a_step():
    def step(x):
        return F.max_pool3d(x, 1) * F.max_pool2d(x[0], 1)

    x = waves((3,) * 5)
    assert_array_equal(interpreted(step)(x), x * x[0])


def test_volumes_stay_channels_last_from_layer_to_layer():
    model = nn.Sequential(nn.Conv3D(2, 3, 2), nn.BatchNorm3D(3), nn.ReLU(), nn.MaxPool3D(2))
    x = waves((2, 2, 5, 6, 7)).astype("float32")

    def step(x):
        return dpt.grad((model(x) ** 2).sum(), model[0].weight)[0]

    assert_allclose((compiled := interpreted(step))(x), step(x), 1e-4, 1e-4)
    (relu,) = plan_of(compiled).program.of(REGISTRY["relu"])
    assert relu.output.shape == (2, 4, 5, 6, 3)


@pytest.mark.parametrize(
    ("layer", "shape", "pixels"),
    [
        (nn.Dropout2D(0.25), (50, 40, 2, 3), (2, 3)),
        (nn.Dropout3D(0.25, "NDHWC"), (50, 2, 1, 3, 40), (1, 2, 3)),
    ],
)
def test_channels_are_dropped_whole_and_alike_in_shards(layer, shape, pixels, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    x = np.full(shape, 3, "float32")
    y = layer(x).numpy()
    assert_array_equal(y.min(pixels), y.max(pixels))
    assert set(y.flat) == {0, 4}
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)
    dpt.seed(0)
    assert_array_equal(interpreted(lambda x: layer(x))(x), y)


def test_alpha_dropout_follows_its_formula():
    x, p, least = waves((40, 50)), 0.25, F.selu(np.array(-np.inf)).item()
    is_kept = F.dropout(np.ones(x.shape), p).numpy() > 0
    factor = ((1 - p) * (1 + p * least**2)) ** -0.5
    for call in (F.alpha_dropout, interpreted(lambda x, p: F.alpha_dropout(x, p))):
        dpt.seed(0)
        assert_allclose(call(x, p), factor * (np.where(is_kept, x, least) - least * p))
    assert_array_equal(F.alpha_dropout(x, 0), x)
    assert not F.alpha_dropout(x, 1).numpy().any()


def test_a_test_program_leaves_out_alpha_dropout_and_the_batchs_statistics():
    dpt.enable_static()
    x, values = dpt.static.data("x", [-1, 2]), waves((5, 2)).astype("float32")
    dropped, normalized = nn.AlphaDropout()(x), nn.BatchNorm(2, is_test=True, epsilon=0)(x)
    executor, main = dpt.static.Executor(), dpt.static.default_main_program()
    executor.run(dpt.static.default_startup_program())
    assert_array_equal(executor.run(main.clone(for_test=True), {"x": values}, [dropped])[0], values)
    assert_array_equal(executor.run(main, {"x": values}, [normalized])[0], values)


def test_converted_batch_norms_keep_their_state_and_results():
    model = nn.Sequential(nn.BatchNorm2D(4, 0.5), nn.Flatten(2), nn.BatchNorm1D(4))
    model(x := waves(X.shape).astype("float32"))
    expected, state = model.eval()(x).numpy(), model.state_dict()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is type(model[2]) is nn.SyncBatchNorm
    assert all(state[key] is tensor for key, tensor in model.state_dict().items())
    assert_array_equal(model(x), expected)


def test_parameters_have_paddles_keys():
    assert list(nn.InstanceNorm2D(2).state_dict()) == ["scale", "bias"]
    assert list(nn.PReLU().state_dict()) == ["_weight"]
    assert list(nn.BatchNorm(2).state_dict()) == ["weight", "bias", "_mean", "_variance"]


def test_points_that_are_far_or_not_numbers_read_nothing():
    x, grid = np.full((1, 1, 2, 2), np.inf), [[[[1e30, 0], [0, -3.5], [np.nan, 0]]]]
    assert_array_equal(F.grid_sample(x, grid), [[[[0, 0, np.nan]]]])


def test_a_point_on_the_border_has_no_gradient():
    grid = dpt.to_tensor([[[[-1.0, 0], [0, 0], [1, 0]]]], stop_gradient=False)
    F.grid_sample([[[[1.0, 5]]]], grid, padding_mode="border").sum().backward()
    assert_array_equal(grid.grad, [[[[0, 0], [2, 0], [0, 0]]]])


def test_fold_takes_the_uneven_padding_that_unfold_does():
    x, options = waves((2, 3, 3, 4)), (2, 2, [1, 0, 0, 2])
    assert_array_equal(F.fold(F.unfold(x, *options), [3, 4], *options), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.max_pool3d(X, 2), r"has 5 axes, but the input's shape is \[2, 4, 5, 5\]"),
        (lambda: F.avg_pool3d(X[:, None], 5), r"\[2, 1, 4, 5, 5\], a window of depth 5 is deeper"),
        (lambda: F.max_pool3d(X[:, None], 2, padding=[2, 0, 0]), "less than kernel_size"),
        (lambda: F.adaptive_avg_pool3d(X[:, None], [2, 2]), "does not fit 3D"),
        (lambda: F.pixel_shuffle(X, 3), r"channels of an input of shape \[2, 4, 5, 5\].* of 9"),
        (lambda: F.pixel_unshuffle(X, 2), "height .* a multiple of 2"),
        (lambda: F.channel_shuffle(X, 0), "groups must be positive"),
        (lambda: nn.InstanceNorm2D(3)(X), r"needs a weight of 4 elements"),
        (lambda: nn.InstanceNorm1D(4)(X), "takes 3 axes"),
        (lambda: F.local_response_norm(X[0, 0], 3), "samples, channels and pixels"),
        (lambda: nn.Dropout3D()(X), "has 5 axes"),
        (lambda: nn.PReLU(3)(X), r"not a weight of shape \[3\]"),
        (lambda: nn.Pad1D(1)(X), r"an input of 3 axes.*\[2, 4, 5, 5\]"),
        (lambda: nn.Pad2D([1, 1])(X), "1 or 4 numbers"),
        (lambda: F.grid_sample(X, X), r"a grid of shape \[2, 4, 5, 5\] do not fit"),
        (lambda: F.grid_sample(X, X[:1, ..., :2]), r"a grid of shape \[1, 4, 5, 2\] do not fit"),
        (lambda: F.affine_grid(X[:, :2, :2, 0], X.shape), r"theta of shape \[2, 2, 2\]"),
        (lambda: F.unfold(X, 6), r"\[2, 4, 5, 5\], a window of \[6, 6\] is larger"),
        (lambda: F.fold(X[:, :, 0], [4, 4], 2, 2), r"must be \[N, C \* 4, 4\], not \[2, 4, 5\]"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: F.pixel_unshuffle(x, 2),
        lambda x: F.conv2d_transpose(x, X[:1, :1], stride=2, output_size=[9, 9]),
    ],
)
def test_a_feed_that_does_not_fit_names_the_line(forward):
    dpt.enable_static()
    y = forward(dpt.static.data("x", [-1, 1, -1, -1]))
    with pytest.raises(ValueError, match=f"test_image_layers.py:{forward.__code__.co_firstlineno}"):
        dpt.static.Executor().run(feed={"x": X[:, :1]}, fetch_list=[y])


def test_unfold_and_fold_agree_with_plain_slices():
    """With and without pixels that no window reaches."""
    random = np.random.default_rng(0)
    for _ in range(100):
        window, stride, gap = random.integers(1, 4, (3, 2)).tolist()
        top, left, bottom, right = sides = random.integers(0, 3, 4).tolist()
        x = random.integers(1, 9, (2, 3, *random.integers(7, 11, 2))).astype("float32")
        padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
        span = [(n - 1) * step + 1 for n, step in zip(window, gap, strict=True)]
        patches = np.lib.stride_tricks.sliding_window_view(padded, span, (2, 3))
        patches = patches[:, :, :: stride[0], :: stride[1], :: gap[0], :: gap[1]]
        columns = F.unfold(x, window, stride, sides, gap).numpy()
        assert_array_equal(columns, patches.transpose(0, 1, 4, 5, 2, 3).reshape(columns.shape))
        g = random.integers(1, 9, columns.shape).astype("float32")
        folded = F.fold(g, x.shape[2:], window, stride, sides, gap).numpy()
        assert (folded * x).sum() == (g * columns).sum()
