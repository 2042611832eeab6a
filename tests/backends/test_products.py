import numpy as np
import pytest
import threadpoolctl

import dpt


@pytest.fixture(autouse=True)
def one_thread():
    """As in a worker. With more, large products all go to BLAS."""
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
    for m, k, n in [*sizes, (0, 4, 16), (4, 0, 16), (7, 5, 10)]:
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
