"""The elementary functions of generated loops, against NumPy's in a wider type."""

import functools
import math

import numpy as np
import pytest

import dpt
from dpt.ir.op import REGISTRY
from dpt.tensor.dispatch import apply

# The most that each may be off, in units of the last place.
SINGLES = {"exp": 1.5, "expm1": 2, "sinh": 3, "cosh": 2, "tanh": 3, "erf": 6}
SINGLES |= {"log": 1.5, "log1p": 1.5, "log2": 2, "log10": 2.5, "asinh": 2.5, "acosh": 2.5}
SINGLES |= {"sin": 1, "cos": 1, "asin": 2.5, "acos": 1.5, "atan2": 2.5, "pow": 0.501}
DOUBLES = {"exp": 1.5, "expm1": 2, "tanh": 3, "log": 1.5, "log1p": 1.5, "sin": 1, "cos": 1}
DOUBLES |= {"erf": 2}  # of which one is the C library's
LIMITS = {"float32": SINGLES, "float64": DOUBLES}
BINARY = ("atan2", "pow")
COUNT = 100_000
# Of all floats, these lie nearest to a multiple of pi / 2.
NEAR_RIGHT_ANGLES = [16367173 * 2.0**72, 16367173 * 2.0**73, 252.89820861816406, 505.7964172363281]


def specials(dtype):
    kind = np.finfo(dtype)
    sizes = [0, np.inf, np.nan, kind.max, kind.tiny, kind.smallest_subnormal, 0.5, 1, 2, 3, 2**24]
    sizes += [math.log(kind.max), math.log(kind.max) + math.log(2), -math.log(kind.tiny)]
    sizes = np.array([*sizes, math.pi / 2, math.pi, *NEAR_RIGHT_ANGLES], dtype)
    sizes = np.concatenate([sizes, *(np.nextafter(sizes, end) for end in sizes[:2])])
    return np.concatenate([sizes, -sizes])


def spread(dtype, random):
    """Every exponent alike, denormals too, and then the ranges where most functions bend."""
    anything = np.frombuffer(random.bytes(COUNT * np.dtype(dtype).itemsize), dtype)
    scales = [1, 4, 20, math.log(np.finfo(dtype).max) * 1.2]
    ranges = [random.uniform(-scale, scale, COUNT // 4) for scale in scales]
    near_one = 1 + random.normal(size=COUNT // 4) * 10 ** random.uniform(-8, 0, COUNT // 4)
    return np.concatenate([anything, *ranges, near_one, ranges[2].round()], dtype=dtype)


@functools.cache
def computed(dtype):
    random, special = np.random.default_rng(0), specials(dtype)
    with np.errstate(all="ignore"):
        x = np.concatenate([special.repeat(len(special)), spread(dtype, random)])
        y = np.concatenate(
            [np.tile(special, len(special)), random.permutation(spread(dtype, random))]
        )
    operands = {name: (x, y) if name in BINARY else (x,) for name in LIMITS[dtype]}

    @dpt.jit.compile
    def each(x, y):
        return {name: apply(REGISTRY[name], *(x, y)[: len(xs)]) for name, xs in operands.items()}

    return operands, each(dpt.to_tensor(x), dpt.to_tensor(y))


@pytest.mark.parametrize(("dtype", "name"), [(x, name) for x in LIMITS for name in LIMITS[x]])
@np.errstate(all="ignore")
def test_over_the_whole_range(dtype, name):
    operands, results = computed(dtype)
    wide = "float64" if dtype == "float32" else "longdouble"
    truth = REGISTRY[name].kernel(np, *(x.astype(wide) for x in operands[name]))
    found, rounded = results[name].numpy(), truth.astype(dtype)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(truth))
    known = ~np.isnan(truth)
    np.testing.assert_array_equal(np.signbit(found[known]), np.signbit(truth[known]))
    is_exact = np.isinf(rounded) | (truth == 0)
    np.testing.assert_array_equal(found[is_exact], rounded[is_exact])
    rest = known & ~is_exact
    unit = np.spacing(np.minimum(abs(rounded[rest]), np.finfo(dtype).max / 1.5))
    assert (abs(found[rest] - truth[rest]) / unit).max() <= LIMITS[dtype][name]


def test_whole_powers_and_their_logarithms_are_exact():
    n = np.arange(11, dtype="float32")
    step = dpt.jit.compile(lambda n: (10**n, (10**n).log10(), (2 ** (-14 * n)).log2()))
    tens, digits, bits = step(dpt.to_tensor(n))
    assert tens.tolist() == [10**i for i in range(11)]
    assert dpt.jit.compile(lambda n: (-2) ** n)(n).tolist() == [(-2) ** i for i in range(11)]
    assert (digits.tolist(), bits.tolist()) == (n.tolist(), (-14 * n).tolist())


def test_the_cosine_of_turns():
    x = np.concatenate([np.random.default_rng(0).random(COUNT), np.arange(9) / 8])
    found = dpt.jit.compile(lambda x: apply(REGISTRY["cos_of_turns"], x))(dpt.to_tensor(x))
    truth = np.cos(8 * np.arctan(np.longdouble(1)) * x)
    assert abs(found.numpy() - truth).max() < 1e-15


@np.errstate(all="ignore")
def test_division_has_numpys_bits():
    random, special = np.random.default_rng(0), specials("float32")
    x = np.concatenate([special.repeat(len(special)), spread("float32", random)])
    y = np.concatenate([np.tile(special, len(special)), spread("float32", random)])

    def results(x, y):
        return [x % y, x // y, x % 0.1, x // -3, (x * 1e5) % y, (x * 1e5) // y]

    found = dpt.jit.compile(results)(dpt.to_tensor(x), dpt.to_tensor(y))
    for z, expected in zip(map(np.asarray, found), results(x, y), strict=True):
        np.testing.assert_array_equal(z, expected, strict=True)
        assert np.isnan(z[np.signbit(z) != np.signbit(expected)]).all()


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 2**22), ("float64", 2**19)])
def test_near_angles_are_accurate_and_do_not_depend_on_far_ones(dtype, limit):
    """Multiples of a right angle lose most to cancellation."""
    x = (np.arange(1, limit / 1.58, dtype="longdouble") * np.arccos(np.longdouble(0))).astype(dtype)
    x = np.concatenate(
        [x[:: 1 + limit // 2**20], np.random.default_rng(0).uniform(-limit, limit, COUNT)],
        dtype=dtype,
    )
    mixed = x.copy()
    mixed[::100] = 1e30
    step = dpt.jit.compile(lambda x: (x.sin(), x.cos()))
    for alone, beside, function in zip(step(x), step(mixed), (np.sin, np.cos), strict=True):
        truth = function(x.astype("longdouble"))
        assert (abs(alone.numpy() - truth) / np.spacing(abs(truth).astype(dtype))).max() <= 1
        np.testing.assert_array_equal(alone.numpy()[mixed == x], beside.numpy()[mixed == x])


def test_a_far_angle_in_a_loop_that_overwrites_its_input_or_accumulates():
    x = np.linspace(1, 2, 3000, dtype="float32").reshape(3, -1)
    x[1, 7] = 1e30
    state = dpt.to_tensor(x)
    total = dpt.jit.compile(lambda x: (state.set_value(state.sin()), x.sin().sum(0))[1])(x)
    np.testing.assert_allclose(state.numpy(), np.sin(x.astype("float64")), 2e-7)
    np.testing.assert_allclose(total.numpy(), np.sin(x.astype("float64")).sum(0), 1e-6)
