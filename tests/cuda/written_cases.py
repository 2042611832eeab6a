"""The kernels that are written by hand, and the calls of cuBLAS, against NumPy's array kernels.

Inputs are small integers, so that sums are exact in any order and a wrong rounding shows.
"""

import cupy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dpt
from dpt.backends.cuda import convolution, kernels, pooling, products, scratch, segments, transfers
from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.loops import launch
from dpt.nn import functional as F
from dpt.ops.convolution import CONVOLUTION, TO_FILTERS, TO_IMAGES
from dpt.ops.pooling import WINDOW_MAX, WINDOW_SPREAD, WINDOW_SUM
from dpt.ops.windows import Windows
from dpt.static import BuildStrategy
from dpt.tensor.dtypes import parse_dtype
from tests.cuda.step_cases import counted

pytestmark = pytest.mark.usefixtures("gpu")

RANDOM = np.random.default_rng(0)
PRODUCTS = products.Products(allows_tf32=False)


def integers(shape, dtype, most=9):
    return RANDOM.integers(-most, most + 1, shape).astype(dtype)


def check(op, prepare, inputs, dtypes, **attrs):
    """Returns the calls, once they have given what the op's array kernel does."""
    expected = op.evaluate_all(np, inputs, attrs, dtypes)
    outputs = [cupy.empty(x.shape, x.dtype) for x in expected]
    calls = prepare(*map(cupy.asarray, inputs), *outputs, **attrs)
    for call in calls:
        (call if isinstance(call, Queued) else launch(call))()
    for found, truth in zip(outputs, expected, strict=True):
        assert_array_equal(found.get().astype("f8"), truth.astype("f8"), f"{op} {attrs}")
    return calls


def check_convolution(dtype, channels, outputs, groups, windows, size=(7, 9)):
    """Returns the calls of the convolution and of its two gradients."""
    dtype, at = parse_dtype(dtype), windows._asdict() | {"groups": groups, "sources": ()}
    x, window = integers((3, *size, channels), dtype), at.pop("window")
    w = integers((outputs, *window, channels // groups), dtype)
    y = integers((3, *windows.counts(size), outputs), dtype)
    cases = [
        (CONVOLUTION, [x, w], dtype, {}),
        (TO_IMAGES, [y, w], dtype, {"size": size}),
        (TO_FILTERS, [x, y], np.promote_types(dtype, "f4"), {"window": window}),
    ]

    def preparing(op):
        return lambda *arrays, **attrs: convolution.NATIVE[op](PRODUCTS, *arrays, **attrs)

    return [check(op, preparing(op), xs, [out], **at, **own) for op, xs, out, own in cases]


WINDOWS = [
    Windows((3, 3), (1, 1), (1, 1, 1, 1)),
    Windows((3, 2), (1, 1), (4, 0, 0, 1), (1, 3)),
    Windows((3, 4), (2, 3), (1, 0, 2, 1), (2, 1)),
    Windows((2, 2), (3, 2), (0, 0, 0, 0)),
    Windows((1, 1), (2, 2), (0, 0, 0, 0)),
    Windows((1, 1), (1, 1), (0, 1, 2, 0)),
]


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize(
    ("channels", "outputs", "groups"),
    [(8, 4, 1), (3, 13, 1), (1, 2, 1), (10, 6, 2), (8, 8, 8), (5, 15, 5)],
)
def test_convolutions_round_once(dtype, channels, outputs, groups):
    for windows in WINDOWS:
        check_convolution(dtype, channels, outputs, groups, windows)


def test_a_pointwise_convolution_is_one_product():
    for calls in check_convolution("bfloat16", 6, 4, 2, Windows((1, 1), (1, 1), (0, 0, 0, 0))):
        assert [call.warm_up is not None for call in calls] == [True]


def test_a_depthwise_convolution_has_no_product():
    for calls in check_convolution("bfloat16", 6, 6, 6, WINDOWS[0], size=(60, 50)):
        assert not any(isinstance(call, Queued) and call.warm_up for call in calls)


@pytest.mark.parametrize("windows", WINDOWS[::2])
def test_many_images_are_unfolded_a_few_at_a_time(windows, monkeypatch):
    monkeypatch.setattr(scratch, "USUAL_BYTES", 1)
    assert min(map(len, check_convolution("bfloat16", 4, 4, 1, windows))) >= 6


@pytest.mark.parametrize(("dtype", "channels"), [("bfloat16", 8), ("float32", 5)])
def test_pooling_with_ties_and_nans(dtype, channels):
    dtype, int32, size = parse_dtype(dtype), np.dtype("int32"), (26, 25)
    x = integers((2, *size, channels), dtype, 2)
    x[0, :3, :4], x[1, 2:4, 3, 1:] = -np.inf, np.nan
    for at in [
        {"window": (3, 3), "stride": (2, 2), "padding": (1, 1, 1, 1)},
        {"window": (2, 4), "stride": (3, 1), "padding": (1, 0, 0, 3)},
        {"window": (24, 23), "stride": (2, 1), "padding": (0, 0, 0, 0)},
    ]:
        check(WINDOW_MAX, pooling.NATIVE[WINDOW_MAX], [x], [dtype, int32], **at)
        y, places = WINDOW_MAX.evaluate_all(np, [x], at, [dtype, int32])
        for named in ([], [places]):
            check(WINDOW_SUM, pooling.NATIVE[WINDOW_SUM], [x, *named], [dtype], **at)
            inputs = [integers(y.shape, dtype), *named]
            check(WINDOW_SPREAD, pooling.NATIVE[WINDOW_SPREAD], inputs, [dtype], size=size, **at)


@pytest.mark.parametrize("count", [1, 256, 257, 1500])
def test_scattered_rows_are_sorted_and_added_in_their_order(count):
    ids = RANDOM.zipf(1.3, count) % 90
    rows = RANDOM.normal(size=(count, 3)) * 10.0 ** RANDOM.integers(-9, 9, (count, 1))
    table, expected = cupy.empty((90, 3)), np.zeros((90, 3))
    np.add.at(expected, ids, rows)
    for call in segments.scatter_add_calls(cupy.asarray(rows), cupy.asarray(ids), table, 90):
        call()
    assert_array_equal(table.get(), expected)


def test_the_gradient_of_picked_elements_has_full_blocks_and_no_drift(monkeypatch):
    threads, over_threads = [], kernels.over_threads
    monkeypatch.setattr(
        kernels, "over_threads", lambda *given: threads.append(given[1]) or over_threads(*given)
    )
    index, pull = RANDOM.integers(7, size=(40, 30)), RANDOM.normal(size=(40, 30))

    @dpt.data_parallel
    def step(x, index, pull):
        x.stop_gradient = False
        return dpt.grad(x.take_along_axis(index, 1), x, pull)[0]

    expected = np.zeros((40, 7))
    np.add.at(expected, (np.arange(40)[:, None], index), pull)
    assert_array_equal(step(np.zeros((40, 7)), index, pull), expected)
    assert set(threads) == {index.size}


def test_a_16_bit_table_is_added_up_in_float32():
    @dpt.data_parallel
    def step(table, ids):
        table.stop_gradient = False
        return dpt.grad(F.embedding(ids, table), table)[0].astype("float32")

    assert_array_equal(step(dpt.ones([2, 1], "bfloat16"), np.ones(512, "int64")), [[0], [512]])


@pytest.mark.parametrize(
    ("dtype", "allowed", "compute_type"),
    [("float32", False, 68), ("float32", True, 77), ("float16", True, 68), ("float64", True, 70)],
)
def test_tf32_is_used_only_on_request(dtype, allowed, compute_type, monkeypatch):
    asked, multiply = set(), products._Cublas.multiply
    monkeypatch.setattr(
        products._Cublas,
        "multiply",
        lambda blas, given: asked.add(given[-2]) or multiply(blas, given),
    )
    x, strategy = integers((4, 4), dtype), BuildStrategy(allow_tf32=allowed)
    assert_array_equal(dpt.data_parallel(build_strategy=strategy)(lambda x: x @ x)(x), x @ x)
    assert asked == {compute_type}


def test_large_feeds_do_not_overtake_the_steps_before():
    step = dpt.data_parallel(lambda x: (2 * x)[-3:])
    results = [step(np.full(2**16, number, "float32")) for number in range(7)]
    assert_array_equal([x.numpy() for x in results], [[2 * number] * 3 for number in range(7)])


@counted
def test_large_feeds_arrive_while_the_step_before_runs():
    target, stream = cupy.empty(2**16, "float32"), cupy.cuda.get_current_stream()
    upload, step_ended = transfers.FeedUpload([target]), cupy.cuda.Event()
    upload([np.zeros(2**16, "float32")])
    before = target + 1
    step_ended.record(stream)
    upload([np.full(2**16, 5, "float32")])
    upload._stages[1][0].copied.synchronize()
    assert not step_ended.done
    assert (before.get().max(), target.get().min()) == (1, 5)
