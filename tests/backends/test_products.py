import os

import numpy as np
import pytest
import threadpoolctl

import dpt
from dpt.backends.cpu.kernels import make
from dpt.backends.cpu.products.calls import product_call
from dpt.compiler.products import join_products
from dpt.ops.linalg import MATMUL


@pytest.fixture(autouse=True)
def one_thread():
    """As in a worker."""
    with threadpoolctl.threadpool_limits(1):
        yield


def compiled_product(a, b, transposed):
    flip_a, flip_b = transposed
    step = dpt.data_parallel(lambda x, y: dpt.matmul(x, y, flip_a, flip_b))
    return step(a.T.copy() if flip_a else a, b.T.copy() if flip_b else b).numpy()


def whole_numbers(shape, density=1.0):
    """Sums of these are exact in any order."""
    rng = np.random.default_rng(shape)
    return (rng.integers(1, 9, shape) * (rng.random(shape) < density)).astype("float32")


LAYOUTS = [(False, False), (True, False), (False, True), (True, True)]


@pytest.mark.parametrize("transposed", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_products(transposed, dtype):
    sizes = [(m, 70, 128) for m in (1, 5, 8, 11, 32)] + [(97, 3, 16), (9, 1, 48), (1, 4, 1)]
    for m, k, n in [*sizes, (0, 4, 16), (4, 0, 16), (7, 5, 10), (31, 32, 3), (3, 9001, 13)]:
        a, b = whole_numbers((m, k)).astype(dtype), whole_numbers((k, n)).astype(dtype)
        np.testing.assert_array_equal(compiled_product(a, b, transposed), a @ b)


@pytest.mark.parametrize("transposed", LAYOUTS)
@pytest.mark.parametrize("densities", [(0.5, 1), (1, 0.3), (0, 0.5)])
@pytest.mark.parametrize(("m", "k", "n"), [(128, 448, 129), (531, 259, 523)])
def test_products_with_many_zeros(transposed, densities, m, k, n):
    a, b = whole_numbers((m, k), densities[0]), whole_numbers((k, n), densities[1])
    np.testing.assert_array_equal(compiled_product(a, b, transposed), a @ b)


@pytest.mark.parametrize("transposed", LAYOUTS)
def test_products_of_narrow_layers(transposed):
    """Sizes on both sides of a tile's, a strip's and a block's."""
    for m, k, n in [(131, 140, 531), (70, 1100, 65), (77, 513, 200), (200, 1, 300), (13, 300, 17)]:
        a, b = whole_numbers((m, k)), whole_numbers((k, n))
        np.testing.assert_array_equal(compiled_product(a, b, transposed), a @ b)


@pytest.mark.parametrize("transposed", LAYOUTS)
def test_products_of_a_single_row(transposed):
    for k, n in [(131, 531), (1, 40_000), (40_000, 1), (9000, 17)]:
        a, b = whole_numbers((1, k)), whole_numbers((k, n))
        np.testing.assert_array_equal(compiled_product(a, b, transposed), a @ b)


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_skipping_zeros_hides_no_nan(special, side):
    operands = whole_numbers((256, 300), 0.3), whole_numbers((300, 270))
    operands[side][255, 269] = special
    with np.errstate(invalid="ignore"):
        expected = operands[0] @ operands[1]
    np.testing.assert_array_equal(compiled_product(*operands, LAYOUTS[0]), expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 16), (9, 21), (20, 300)])
def test_a_scan_multiplies_by_the_weights_that_each_run_has(rows, width):
    """It packs them before its loop."""

    @dpt.data_parallel
    def step(x, weight):
        return dpt.scan(lambda h, _: (h @ weight, None), x, length=2)[0]

    for seed in range(2):
        random = np.random.default_rng(seed)
        x, weight = (random.normal(size=(n, width)).astype("float32") for n in (rows, width))
        exact = x.astype("float64") @ weight @ weight
        np.testing.assert_allclose(step(x, weight), exact, atol=1e-5 * width)


@pytest.mark.parametrize("addend", [(130,), (3, 70, 130), (70, 1), (1, 70, 130)])
@pytest.mark.parametrize("depth", [50, 500, 5000])
def test_a_product_and_an_addend(addend, depth):
    x, weight, more = map(whole_numbers, [(3, 70, depth), (depth, 130), addend])
    step = dpt.data_parallel(lambda x, weight, more: more + x @ weight)
    np.testing.assert_array_equal(step(x, weight, more), x @ weight + more)


def test_batches_of_strided_operands():
    x, y = whole_numbers((3, 40, 4, 50)), whole_numbers((3, 50, 66, 4))
    for a, b in [
        (x.transpose(0, 2, 1, 3), y.transpose(0, 3, 1, 2)),
        (x[:, ::-1, 0], y[:, :, ::2, 1]),
        (x[:, :1, 0], np.broadcast_to(y[0, :, :1, 0], (3, 50, 20))),
        (x[0, :, 0], y[0, :, :1, 0]),
    ]:
        for dtype in ("float32", dpt.bfloat16):
            factors = [m.astype(dtype) if dtype != "float32" else m for m in (a, b)]
            out = np.empty((a @ b).shape, "float32")
            make(product_call(*factors, out))
            np.testing.assert_array_equal(out, a @ b)


@pytest.mark.parametrize("transposed", LAYOUTS)
@pytest.mark.parametrize(("m", "k", "n"), [(301, 500, 403), (9, 20_000, 70), (1, 300, 2100)])
def test_threads_share_a_product(transposed, m, k, n):
    a, b = whole_numbers((m, k)), whole_numbers((k, n))
    expected = a @ b
    with threadpoolctl.threadpool_limits(3):
        np.testing.assert_array_equal(compiled_product(a, b, transposed), expected)


def test_a_forked_child_starts_threads_of_its_own():
    a, out = whole_numbers((300, 300)), np.empty((300, 300), "float32")
    call, expected = product_call(a, a, out), a @ a
    with threadpoolctl.threadpool_limits(2):
        make(call)
        out[...] = 0
        if not (child := os.fork()):
            make(call)
            os._exit(int((out != expected).any()))
        assert os.waitpid(child, 0)[1] == 0
        make(call)
    np.testing.assert_array_equal(out, expected)


def test_an_unrolled_loop_takes_one_product_for_its_weight():
    random = np.random.default_rng(0)
    weight = dpt.to_tensor(random.normal(size=(16, 16)) / 4, stop_gradient=False)
    x = random.normal(size=(3, 16))

    def gradient(h):
        for _ in range(6):
            h = dpt.tanh(h @ weight)
        return dpt.grad(h.sum(), weight)[0]

    step = dpt.data_parallel(gradient)
    np.testing.assert_allclose(step(x), gradient(dpt.to_tensor(x)), atol=1e-12)
    joined = join_products(step._traces.latest.step.program)
    assert [x.output.shape for x in joined.of(MATMUL)].count((16, 16)) == 1
