"""The C kernels for convolution and pooling, against the array kernels in double precision."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from dpt.backends.cpu.convolution.calls import NATIVE
from dpt.backends.cpu.kernels import make
from dpt.compiler.filters import TO_STORED_FILTERS
from dpt.ops.convolution import CONVOLUTION, TO_FILTERS, TO_IMAGES
from dpt.ops.pooling import WINDOW_MAX, WINDOW_SPREAD, WINDOW_SUM

GUARD = 64


def native(op, *arrays, **attrs):
    """Each result lies between guards, which must come through untouched."""
    kinds = op.result_types(arrays, attrs)
    guarded = [np.full(np.prod(shape) + 2 * GUARD, 77, dtype) for shape, dtype in kinds]
    results = [x[GUARD:-GUARD].reshape(kind.shape) for x, kind in zip(guarded, kinds, strict=True)]
    make(NATIVE[op](*arrays, *results, **attrs))
    assert all((x[:GUARD] == 77).all() and (x[-GUARD:] == 77).all() for x in guarded)
    return results


def check(op, *arrays, **attrs):
    wide = [x.astype("f8") if x.dtype == "f4" else x for x in arrays]
    found = native(op, *arrays, **attrs)
    for result, truth in zip(found, op.evaluate_all(np, wide, attrs, [None] * 2), strict=True):
        limit = 2e-6 * np.abs(truth[np.isfinite(truth)]).max(initial=0)
        assert_allclose(result, truth, 0, limit, err_msg=f"{op} {arrays[0].shape} {attrs}")
    return found


def pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


def operands(rng, size, channels, outputs, window, **attrs):
    """Images, filters, and a gradient that is mostly zeros for the first and last image."""
    plain = {"stride": (1, 1), "padding": (1, 1, 1, 1), "dilation": (1, 1), "groups": 1}
    attrs = {**plain, **attrs, "sources": ()}
    x = rng.standard_normal((3, *size, channels), "f4")
    w = rng.standard_normal((outputs, *window, channels // attrs["groups"]), "f4")
    g = rng.standard_normal(CONVOLUTION.result_type([x, w], attrs).shape, "f4")
    g[::2] *= rng.random(g[::2].shape) < 0.15
    return x, w, g, attrs


def check_all_three(x, w, g, attrs):
    size = x.shape[1:3]
    (y,), (back,) = check(CONVOLUTION, x, w, **attrs), check(TO_IMAGES, g, w, size=size, **attrs)
    (gradient,) = check(TO_FILTERS, x, g, window=w.shape[1:3], **attrs)
    stored = w.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1)
    assert_array_equal(native(CONVOLUTION, x, stored, **attrs)[0], y)
    assert_array_equal(native(TO_IMAGES, g, stored, size=size, **attrs)[0], back)
    (turned,) = native(TO_STORED_FILTERS, x, g, window=w.shape[1:3], **attrs)
    assert_array_equal(turned.transpose(0, 2, 3, 1), gradient)
    for row in (slice(0, 1), slice(1, 3)):  # a row has the same bits in any shard
        assert_array_equal(native(CONVOLUTION, x[row], w, **attrs)[0], y[row])
        assert_array_equal(native(TO_IMAGES, g[row], w, size=size, **attrs)[0], back[row])


def test_convolutions_of_any_geometry():
    rng = np.random.default_rng(0)
    for _ in range(80):
        groups = int(rng.choice([1, 1, 1, 2, 3]))
        channels, outputs = groups * rng.choice([1, 3, 8, 16, 24, 40], 2)
        if rng.random() < 0.15:
            outputs = groups = int(channels)
        padding, dilation = pair(rng, 0, 4) + pair(rng, 0, 4), pair(rng, 1, 2)
        attrs = {"stride": pair(rng, 1, 3), "padding": padding, "dilation": dilation}
        sizes = pair(rng, 9, 20), channels, outputs, pair(rng, 1, 5)
        check_all_three(*operands(rng, *sizes, groups=groups, **attrs))


def test_depthwise_windows_that_are_read_in_place():
    rng = np.random.default_rng(2)
    for _ in range(10):
        padding, dilation = pair(rng, 0, 3) + pair(rng, 0, 3), pair(rng, 1, 2)
        attrs = {"stride": pair(rng, 2, 3), "padding": padding, "dilation": dilation}
        check_all_three(*operands(rng, pair(rng, 5, 20), 32, 32, (3, 3), groups=32, **attrs))


def test_three_by_three_windows_on_many_channels():
    rng = np.random.default_rng(1)
    for _ in range(20):
        sizes = pair(rng, 3, 18), *rng.choice([16, 24, 48, 72], 2), (3, 3)
        check_all_three(*operands(rng, *sizes, padding=pair(rng, 0, 3) + pair(rng, 0, 3)))
    check_all_three(*operands(rng, (4, 5), 336, 16, (3, 3)))


LARGE = {
    "bands of rows": ((70, 45), 24, 20, (3, 2), {"stride": (2, 1)}),
    "filters beyond the cache": ((9, 7), 128, 136, (3, 3), {"stride": (2, 2)}),
    "filters transformed in blocks": ((17, 14), 136, 264, (3, 3), {}),
    "batches of squares": ((38, 30), 16, 80, (3, 3), {}),
    "a plain product": ((33, 31), 128, 90, (1, 1), {"padding": (0,) * 4}),
    "patches": ((64, 48), 3, 70, (4, 4), {"stride": (4, 4), "padding": (0,) * 4}),
    "depthwise": ((41, 37), 52, 52, (7, 7), {"groups": 52, "padding": (3,) * 4}),
    "strided depthwise": ((45, 38), 128, 128, (3, 3), {"groups": 128, "stride": (2, 2)}),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", LARGE)
def test_jobs_that_are_taken_in_pieces(case, threads):
    *sizes, attrs = LARGE[case]
    with threadpool_limits(threads, "blas"):
        check_all_three(*operands(np.random.default_rng(6), *sizes, **attrs))


def test_a_sparse_gradient_of_the_filters():
    for channels, outputs in [(8, 8), (24, 40), (64, 16)]:
        x, _, g, attrs = operands(np.random.default_rng(7), (19, 13), channels, outputs, (3, 5))
        with threadpool_limits(2, "blas"):
            check(TO_FILTERS, x[::2].copy(), g[::2].copy(), window=(3, 5), **attrs)


def test_three_threads_share_small_jobs(monkeypatch):
    monkeypatch.setattr("dpt.backends.cpu.convolution.calls._LEAST_SHARE", 1)
    rng, at = np.random.default_rng(4), {"window": (2, 2), "stride": (2, 2), "padding": (0,) * 4}
    with threadpool_limits(3, "blas"):
        for channels, groups in [(3, 1), (16, 1), (16, 16)]:
            x, w, g, attrs = operands(rng, (7, 6), channels, 16, (3, 3), groups=groups)
            check_all_three(x, w, g, attrs)
        assert NATIVE[CONVOLUTION](x, w, g, **attrs).argument.most_threads == 3
        check(WINDOW_SPREAD, *check(WINDOW_MAX, x, **at), size=(7, 6), **at)


def test_a_window_of_zeros_gives_exactly_zero():
    """Rounding noise there would decide whether a ReLU passes its gradient."""
    x, w, _, attrs = operands(np.random.default_rng(2), (9, 9), 16, 16, (3, 3))
    x[:, 2:5, 3:6] = 0
    assert not native(CONVOLUTION, x, w, **attrs)[0][:, 3, 4].any()


def test_skipping_zeros_hides_no_nan():
    x, w, g, attrs = operands(np.random.default_rng(3), (6, 6), 16, 8, (3, 3))
    x[0, 2, 2, 5] = w[3, 1, 1, 4] = np.inf
    g[...] = 0
    assert np.isnan(check(TO_IMAGES, g, w, size=(6, 6), **attrs)[0]).any()
    assert np.isnan(check(TO_FILTERS, x, g, window=(3, 3), **attrs)[0]).any()


@pytest.mark.parametrize("padding", [1, 4])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_skipping_the_padding_hides_no_nan(number, padding):
    rng = np.random.default_rng(3)
    x, w, g, attrs = operands(rng, (5, 6), 9, 9, (3, 3), groups=9, padding=(padding,) * 4)
    w[3, 0, 1] = g[1, 0, 0, 8] = number
    assert np.isnan(check(CONVOLUTION, x, w, **attrs)[0][:, 0, :, 3]).all()
    assert np.isnan(check(TO_FILTERS, x, g, window=(3, 3), **attrs)[0][8, 0]).all()
    check(TO_IMAGES, g, w, size=(5, 6), **attrs)


def test_sums_of_large_windows():
    x = np.random.default_rng(5).random((2, 40, 50, 43), "f4")
    check(WINDOW_SUM, x, window=(30, 20), stride=(7, 11), padding=(3, 0, 19, 5))


@pytest.mark.parametrize("channels", [1, 8, 43])
def test_pooling_of_any_geometry(channels):
    rng = np.random.default_rng(channels)
    for _ in range(30):
        size, window = pair(rng, 4, 9), pair(rng, 1, 4)
        padding = pair(rng, 0, window[0] - 1) + pair(rng, 0, window[1] - 1)
        at = {"window": window, "stride": pair(rng, 1, 4), "padding": padding}
        x = rng.integers(-3, 3, (2, *size, channels)).astype("f4")  # with many ties
        (g,) = check(WINDOW_SUM, x, **at)
        x[x == -3], x[0, 1, 2] = -np.inf, np.nan
        _, places = check(WINDOW_MAX, x, **at)
        check(WINDOW_SPREAD, g, size=size, **at)
        check(WINDOW_SPREAD, g, places, size=size, **at)
