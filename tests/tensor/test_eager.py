"""Large eager ops, which run on the tuned kernels, against the array kernels."""

import concurrent.futures
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.backends.cpu import kernels
from dpt.ir.op import REGISTRY, Op
from dpt.nn import functional as F
from dpt.tensor.dispatch import apply
from dpt.tensor.eager import array_kernels_only
from tests import jobs
from tests.ops.checkers import draw

SHAPE = (14, 33, 19, 31)  # just large, and no multiple of a tile


def noise(*shape, seed=0):
    return dpt.to_tensor(np.random.default_rng(seed).standard_normal(shape, "float32"))


@pytest.fixture
def on_numpy(monkeypatch):
    """The names of the ops that ran on their array kernels, with more than a few elements."""
    names, evaluate = set(), Op.evaluate_all

    def noting(op, xp, arrays, *others):
        if not op.view and any(x.size >= 2**18 for x in arrays):
            names.add(op.name)
        return evaluate(op, xp, arrays, *others)

    monkeypatch.setattr(Op, "evaluate_all", noting)
    return names


@pytest.mark.parametrize("op", [op for op in REGISTRY.values() if op.expression], ids=repr)
def test_each_elementwise_op(op, on_numpy):
    sample = op.samples[0]
    small = draw(sample, "float32")
    inputs = [dpt.to_tensor(np.tile(x, (18001, 1)) if x.ndim else x) for x in small]
    found = apply(op, *inputs, **sample.attrs).numpy()
    assert not on_numpy
    expected = np.tile(op.evaluate(small, sample.attrs, found.dtype), (18001, 1))
    assert_allclose(found, expected, rtol=1e-6 * (found.dtype.kind == "f"), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_are_rounded_after_each_op(dtype, on_numpy):
    def computed():
        x, y = noise(*SHAPE).astype(dtype), noise(31, seed=1).astype(dtype)
        return dpt.where(x > y, x * y + x, y / x).astype("float32").numpy()

    found = computed()
    assert not on_numpy
    with array_kernels_only():
        assert_array_equal(found, computed())


def random_program(seed, after_each):
    """Its operands are dense, transposed, sliced, stretched and of several types."""
    random = np.random.default_rng(seed)
    last = noise(14, 19, 31, 33).transpose([0, 3, 1, 2])
    tensors = [noise(*SHAPE), last, noise(14, 33, 19, 62)[..., ::-2], noise(19, 1).expand(SHAPE)]
    tensors = [last, last * 2] if seed % 2 else tensors
    others = [0.5, noise(33, 1, 1), noise(31), noise(14, 1, 19, 1), noise(1, 1, 1, 1)]
    steps = [
        lambda x, y: x + y,
        lambda x, y: dpt.tanh(x * y),
        lambda x, y: dpt.where(x > y, y, x),
        lambda x, y: ((x.astype("float64") - y) / 3).astype("float32"),
        lambda x, y: x + (y * x > 1).astype("int8"),
    ]
    axes, results = [None, 0, 3, (0, 2, 3), (2, 3), 1], []
    for _ in range(25):
        x, y = (pool[random.integers(len(pool))] for pool in (tensors[-3:], tensors + others))
        tensors.append(after_each(steps[random.integers(len(steps) - 1 + seed % 2)](x, y)))
        if random.random() < 0.3:
            reduction = (dpt.sum, dpt.mean, dpt.max)[random.integers(3)]
            results.append(reduction(tensors[-1], axes[random.integers(len(axes))]))
    return [x.numpy() for x in (*results, *tensors[-3:])]


@pytest.mark.parametrize("seed", range(4))
def test_results_keep_their_bits_whenever_they_are_read(seed):
    def reading(x):
        x.numpy()
        return x

    at_once, late = random_program(seed, reading), random_program(seed, lambda x: x)
    for first, second in zip(at_once, late, strict=True):
        assert_array_equal(first, second, strict=True)


def test_random_expressions_match_numpy():
    found = random_program(2, lambda x: x)
    with array_kernels_only():
        expected = random_program(2, lambda x: x)
    for x, y in zip(found, expected, strict=True):
        assert_allclose(x, y, rtol=1e-4, atol=1e-4 * abs(y).max(), strict=True)


def images():
    layers = nn.Conv2D(4, 16, 3, padding=1), nn.BatchNorm2D(16), nn.Tanh(), nn.AvgPool2D(2)
    return nn.Sequential(*layers, nn.Conv2D(16, 8, 3, stride=2)), noise(16, 4, 32, 32)


def transformer():
    return nn.TransformerEncoderLayer(64, 4, 64, activation="gelu"), noise(256, 16, 64)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def recurrent():
    return Recurrent(8, 64), noise(64, 16, 8)


def trained(make, call=lambda model, x: model(x)):
    dpt.seed(0)
    model, x = make()
    y = call(model, x)
    (y * noise(*y.shape, seed=1)).mean().backward()
    gradients = [p.grad.flatten() for p in model.parameters() if not p.stop_gradient]
    return y.numpy(), dpt.concat(gradients).numpy()


@pytest.mark.parametrize("make", [images, transformer, recurrent])
def test_layers_match_numpy_and_keep_their_bits_under_recompute(make, on_numpy):
    found = trained(make)
    assert on_numpy <= {"concat", "unslice"}
    for x, again in zip(found, trained(make, dpt.recompute), strict=True):
        assert_array_equal(x, again)
    with array_kernels_only():
        expected = trained(make)
    assert on_numpy - {"concat", "unslice"}
    for x, y in zip(found, expected, strict=True):
        assert_allclose(x, y, atol=2e-5 * abs(y).max(), strict=True)


def test_a_pending_result_is_not_changed_by_later_writes_or_steps():
    w = dpt.ones(SHAPE) * 1
    step = dpt.data_parallel(lambda: w.set_value(w + 1))
    step()
    doubled, tripled, halved = w * 2, w * 3, w / 2
    step()
    w[0] = 7
    tripled[1] = 0
    assert_array_equal(doubled, 4)
    assert tripled[:3, 0, 0, 0].tolist() == [6, 0, 6]
    assert_array_equal(pickle.loads(pickle.dumps(halved)), 1)
    assert dpt.data_parallel(lambda x: x.max())(doubled - 1).item() == 3


def test_lazy_rows_have_the_bits_of_the_whole():
    def made():
        dpt.seed(0)
        return dpt.erf(dpt.randn([2**12 + 1, 64])).exp()

    with dpt.LazyGuard():
        lazy = made()
    assert lazy._data.lazy
    assert_array_equal(lazy, made())


def test_threads_share_no_scratch_memory():
    conv, inputs = nn.Conv2D(16, 16, 3), [noise(4, 16, 40, 40, seed=i) for i in range(4)]
    expected = [F.relu(conv(x)).numpy() for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: F.relu(conv(x)).numpy(), inputs * 10))
    assert_array_equal(found, expected * 10)


def test_results_that_are_kept_unread_do_not_keep_their_inputs():
    x = noise(*SHAPE)
    tracemalloc.start()
    try:
        masks, total = [], 0
        for i in range(100):
            fresh = (x + i).detach()
            masks.append(fresh > 0)
            total = total + fresh
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 70 * 4 * x.size


def test_a_new_expression_needs_no_build(monkeypatch):
    x = noise(*SHAPE)
    (x + 1).numpy()
    monkeypatch.setattr(kernels, "build", None)
    found = dpt.where(x > 0, -x / 3, x.abs() * x).maximum(x - 2)
    with array_kernels_only():
        assert_array_equal(found, dpt.where(x > 0, -x / 3, x.abs() * x).maximum(x - 2))


def test_without_a_compiler_only_large_ops_say_so(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    script = tmp_path / "script.py"
    script.write_text(
        "import warnings, dpt\n"
        "with warnings.catch_warnings(action='error'):\n"
        "    dpt.nn.Linear(64, 64)(dpt.randn([64, 64])).exp().sum().backward()\n"
        "print((dpt.ones([512, 512]) * 2).sum().item())\n"
    )
    job = jobs.run([script])
    assert job.stdout.split() == ["524288.0"]
    assert job.stderr.count("NumPy alone") == 1
