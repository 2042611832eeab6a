"""Kernels on the GPU, against the CPU and NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt.compiler.filters import TO_STORED_FILTERS
from dpt.ir.op import REGISTRY
from dpt.ir.structural import CONSTANT
from dpt.nn import functional as F
from dpt.ops.indexing import SCATTER_ADD
from dpt.ops.linalg import ADD_PRODUCT
from dpt.ops.sequences import POOL
from dpt.tensor.device import HOST, device_of
from dpt.tensor.dispatch import apply, apply_all
from dpt.tensor.mode import mode
from tests.cuda.machines import runs_kernels
from tests.ops.checkers import draw
from tests.plans import plan_of

pytestmark = pytest.mark.usefixtures("gpu")

NEVER_ON_A_GPU = (CONSTANT, TO_STORED_FILTERS)
OPS = [op for op in REGISTRY.values() if op.kernel and not (op.effect or op in NEVER_ON_A_GPU)]
# In several groups, since a real CuPy first compiles hundreds of kernels for them.
GROUPS = {f"queued{i}": [op for op in OPS if not op.waits][i::4] for i in range(4)}
GROUPS["waiting"] = [op for op in OPS if op.waits]
TOLERANCES = {"float64": 1e-13, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}
RANDOM = np.random.default_rng(0)


def on_cpu():
    return mode.using(device=HOST)


def assert_same(found, expected, note):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), note
    tolerance = TOLERANCES.get(expected.dtype.name)
    if tolerance is None:
        assert_array_equal(found, expected, note)
    else:
        wide = (np.asarray(x, "float64") for x in (found, expected))
        assert_allclose(*wide, tolerance, tolerance, err_msg=note)


def has_known_sizes(op, sample):
    """Whether its results have the right shapes although no kernel runs."""

    def shapes():
        tensors = map(dpt.to_tensor, draw(sample, np.dtype("float32")))
        return [y._array().shape for y in apply_all(op, *tensors, **sample.attrs)]

    with on_cpu():
        expected = shapes()
    try:
        return shapes() == expected
    except ValueError:
        return False


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("group", GROUPS)
def test_every_op_and_gradient_matches_the_cpu(dtype, group):
    """A group goes in one step, which is captured as a graph unless its ops declare a wait."""
    cases = [(op, sample) for op in GROUPS[group] for sample in op.samples]
    if not runs_kernels():  # or the first ragged op would end the case for all others
        cases = [case for case in cases if has_known_sizes(*case)]
    arrays = [tuple(draw(sample, dpt.zeros([], dtype).dtype)) for _, sample in cases]

    def run(inputs):
        results = {}
        for number, ((op, sample), tensors) in enumerate(zip(cases, inputs, strict=True)):
            wanted = [x for x in tensors if x.dtype.name in ("float32", "float64")]
            for x in wanted:
                x.stop_gradient = False
            outputs = apply_all(op, *tensors, **sample.attrs)
            if live := [y for y in outputs if not y.stop_gradient]:
                gradients = dpt.grad(live, wanted, [y.detach() for y in live], allow_unused=True)
                outputs += [g for g in gradients if g is not None]
            results |= {f"{op} {number}.{i}": y for i, y in enumerate(outputs)}
        return results

    def tensors():
        return tuple(tuple(map(dpt.to_tensor, some)) for some in arrays)

    with on_cpu():
        expected = run(tensors())
    for found in (run(tensors()), dpt.data_parallel(run)(tensors())):
        for name, tensor in found.items():
            assert device_of(tensor._array()) is not HOST, name
            assert_same(tensor.numpy(), expected[name].numpy(), name)


def test_logits_in_tiles_give_the_cpus_gradients(monkeypatch):
    for name, size in {"LEAST_BYTES": 0, "TILE_BYTES": 0, "TILE_ROWS": 8}.items():
        monkeypatch.setattr(f"dpt.compiler.logits.{name}", size)
    arrays = RANDOM.normal(size=(45, 6)), RANDOM.normal(size=(6, 23)), RANDOM.integers(23, size=45)

    def run(x, w, labels):
        x.stop_gradient = w.stop_gradient = False
        return dpt.grad(F.cross_entropy(x @ w, labels), [x, w])

    with on_cpu():
        expected = run(*map(dpt.to_tensor, arrays))
    step = dpt.data_parallel(run)
    for _ in range(3):
        for found, truth in zip(step(*map(dpt.to_tensor, arrays)), expected, strict=True):
            assert_same(found.numpy(), truth.numpy(), "")
    assert plan_of(step).program.of(ADD_PRODUCT)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_reductions_of_every_layout(dtype):
    """Short and long, along rows and columns, and long enough to be cut into parts."""

    @dpt.data_parallel
    def reduce(x):
        views = (x, x.transpose([2, 0, 1])[:, ::-1])
        axes = [(0,), (1,), (2,), (0, 2), (0, 1, 2)]
        return [f(view, axis) for view in views for axis in axes for f in (dpt.sum, dpt.max)]

    for shape in [(3, 5, 7), (1, 2, 40_000), (1500, 1, 35), (1, 1, 1)]:
        x = RANDOM.integers(-99, 99, shape).astype(dtype)
        views = (x, x.transpose(2, 0, 1)[:, ::-1])
        axes = [(0,), (1,), (2,), (0, 2), (0, 1, 2)]
        expected = [f(view, axis) for view in views for axis in axes for f in (np.sum, np.max)]
        for found, truth in zip(reduce(x), expected, strict=True):
            assert_array_equal(found, truth, str(shape))


def test_long_sums_do_not_drift(monkeypatch):
    """As on a card that a reduction's many results fill, so that nothing else would cut it."""
    monkeypatch.setattr("dpt.backends.cuda.loops._BUSY_BLOCKS", 1)
    rows, tenth = 20_000, np.float32(0.1)

    def sums(x, ids, lengths):
        tables = [apply(SCATTER_ADD, x, ids, rows=n)[1] for n in (2, rows + 1)]
        return x.sum(0), x.cumsum(0)[-1], apply(POOL, x, lengths)[0], *tables

    arrays = np.full((rows, 32), tenth), np.ones(rows, "int64"), np.array([rows])
    for run in (sums, dpt.data_parallel(sums)):
        for found in run(*map(dpt.to_tensor, arrays)):
            assert_allclose(found.numpy(), rows * float(tenth), 5e-6)


def test_a_gradient_in_half_precision_is_summed_in_single():
    @dpt.data_parallel
    def step(x, bias):
        bias.stop_gradient = False
        return dpt.grad(x + bias, bias, x)[0]

    found = step(dpt.ones([4096, 32], "bfloat16"), dpt.ones([32], "bfloat16"))
    assert found.astype("float32").tolist() == [4096] * 32


def test_empty_arrays():
    step = dpt.data_parallel(lambda x, w: (x.sum(0), x.T @ x, x @ w, dpt.concat([x, w.T])))
    sums, square, nothing, joined = step(np.ones((0, 3), "f4"), np.ones((3, 2), "f4"))
    assert_array_equal(sums, np.zeros(3))
    assert_array_equal(square, np.zeros((3, 3)))
    assert nothing.shape == [0, 2]
    assert_array_equal(joined, np.ones((2, 3)))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_products_of_every_layout(dtype):
    def products(x, y):
        heads, others = x.transpose([0, 2, 1, 3]), y.transpose([0, 2, 3, 1])
        a, b = x[0, 0], y[0, 0]
        return [
            *(m @ n for m, n in [(a, b.T), (a.T, b), (a[:1], b.T), (a, b[:1].T), (a[::-1], b.T)]),
            a[:, :1] @ b[:1],
            x @ y.transpose([0, 1, 3, 2]),
            heads @ others,
            x[:1] @ y.transpose([0, 1, 3, 2]),
        ]

    x, y = (dpt.to_tensor(RANDOM.integers(-3, 4, (2, 3, 4, 5)), dtype) for _ in range(2))
    with on_cpu():
        expected = products(x, y)
    for found, truth in zip(dpt.data_parallel(products)(x, y), expected, strict=True):
        assert found.dtype == truth.dtype
        assert_array_equal(found, truth)


@pytest.mark.parametrize(("rows", "dtype"), [(3, "float32"), (3, "bfloat16"), (0, "float32")])
def test_convolutions_that_share_their_patches(rows, dtype):
    def network(x, first, second):
        x.stop_gradient = first.stop_gradient = second.stop_gradient = False
        with dpt.amp.auto_cast(dtype != "float32", dtype="bfloat16"):
            y = F.max_pool2d(F.relu(F.conv2d(x, first, padding=1)), 2)
            y = F.conv2d(y, second, groups=2)
        return y, *dpt.grad(y, [x, first, second])

    shapes = (rows, 2, 6, 4), (4, 2, 3, 3), (6, 2, 2, 2)
    arrays = [RANDOM.integers(-2, 3, shape).astype("float32") for shape in shapes]
    with on_cpu():
        expected = network(*map(dpt.to_tensor, arrays))
    results = dpt.data_parallel(network)(*map(dpt.to_tensor, arrays))
    for found, truth in zip(results, expected, strict=True):
        assert_array_equal(found, truth)


def test_a_loop_too_large_for_a_kernel_argument():
    arrays = tuple(RANDOM.normal(size=(2, 1, 1, 1, 1, 1, 1, 2)) for _ in range(33))
    step = dpt.data_parallel(lambda xs: (sum(xs[1:], xs[0]), sum(xs[2:], xs[1]).sum(0)))
    total, folded = step(arrays)
    assert_allclose(total, np.sum(arrays, 0), 1e-12)
    assert_allclose(folded, np.sum(arrays[1:], (0, 1)), 1e-12)


def test_random_numbers_are_the_cpus():
    def draws():
        dpt.seed(7)
        return dpt.rand([50, 3]), dpt.randint(0, 1000, [40]), F.dropout(dpt.ones([9, 9]))

    with on_cpu():
        expected, normal = draws(), dpt.randn([100])
    for run in (draws, dpt.data_parallel(draws)):
        for found, truth in zip(run(), expected, strict=True):
            assert_array_equal(found, truth)
        assert_allclose(dpt.randn([100]), normal, 1e-6)


def test_rows_are_added_in_the_order_of_their_ids():
    """Atomics would round differently from run to run, and replicas would drift apart."""
    table, ids = dpt.zeros([1500, 3]), RANDOM.zipf(1.2, 400) % 1500
    table.stop_gradient = False
    rows = (RANDOM.normal(size=(400, 3)) * 10.0 ** RANDOM.integers(-4, 4, (400, 1))).astype("f4")
    expected = np.zeros((1500, 3), "float32")
    np.add.at(expected, ids, rows)
    assert_array_equal(dpt.grad(F.embedding(ids, table), table, rows)[0], expected)


@pytest.mark.parametrize("dtype", ["int32", "int16", "int8", "uint8"])
def test_narrow_integers_are_pooled(dtype):
    tokens, lengths = dpt.to_tensor([[1], [5], [2]], dtype), dpt.to_tensor([2, 1])
    for name, expected in [("pool", [[6], [2]]), ("pool_max", [[5], [2]])]:
        assert apply_all(REGISTRY[name], tokens, lengths)[0].tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_of_floats_are_exact(dtype):
    x = np.array([1, -1, 0, 6, 1e10, np.inf], dtype)[:, None]
    y = np.array([0.1, -0.1, 3, -3, 0, np.inf], dtype)
    with np.errstate(all="ignore"):
        assert_array_equal(dpt.to_tensor(x) % y, x % y)
        assert_array_equal(dpt.to_tensor(x) // y, x // y)


def test_a_tanh_network_follows_the_cpu_for_100_steps():
    a, b = RANDOM.random((2, 32, 32), "float32")
    feed = {"a": a, "b": b, "label": RANDOM.integers(0, 2, (32, 1))}
    static = dpt.static
    dpt.enable_static()
    inputs = [static.data(name, x.shape, x.dtype) for name, x in feed.items()]
    hidden = static.nn.fc(dpt.tanh(inputs[0] * inputs[1]), 128)
    prediction = static.nn.fc(hidden, 2, activation="softmax")
    loss = F.cross_entropy(prediction, inputs[2], use_softmax=False)
    dpt.optimizer.SGD(0.01).minimize(loss)

    def train(place, program, steps=100):
        executor = static.Executor(place)
        dpt.seed(2021)
        with static.scope_guard(static.Scope()):
            executor.run(static.default_startup_program())
            return [executor.run(program, feed, [prediction, loss]) for _ in range(steps)]

    main = static.default_main_program()
    with pytest.warns(RuntimeWarning, match="this Executor was given the CPU"):
        expected = train(dpt.CPUPlace(), main)
    assert expected[-1][1] < 0.95 * expected[0][1]
    for run in (train("gpu", main, 5), train("gpu", static.CompiledProgram(main))):
        for fetched, truths in zip(run, expected, strict=False):
            assert_allclose(fetched[0], truths[0], rtol=1e-4)
            assert_allclose(fetched[1], truths[1], rtol=1e-4)
