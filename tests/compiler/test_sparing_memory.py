"""The passes for a device whose loops spare memory, with NumPy in place of its kernels."""

import functools
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.backends.base import Backend
from dpt.compiler.casts import ROUNDED
from dpt.compiler.fuse import domain_of
from dpt.compiler.pipeline import Loops
from dpt.ir.structural import FEED, FETCH, FUSED
from dpt.nn import functional as F
from dpt.tensor.device import HOST
from tests.compiler import cases, test_random_programs
from tests.plans import plan_of


class Sparing(Backend):
    loops = Loops(takes_halves=True, launch_together=True, spares_memory=True)

    def build(self, program):
        defined = set()
        for operation in program:
            assert defined.issuperset(operation.inputs) and defined.isdisjoint(operation.outputs)
            defined.update(operation.outputs)

    def prepare(self, task):
        operation, attrs, inputs, outputs, _ = task
        if operation.op is ROUNDED:
            attrs = dict(attrs)
            task = task._replace(operation=operation.replace(op=attrs.pop("product")), attrs=attrs)
        if operation.op is FUSED:
            return functools.partial(run_loop, attrs["body"], inputs, outputs)
        return super().prepare(task)


def run_loop(body, inputs, outputs):
    arrays = {feed.output: x.copy() for feed, x in zip(body.of(FEED), inputs, strict=True)}
    for member in body.operations[len(inputs) : -len(outputs)]:
        given = [arrays[x] for x in member.inputs]
        arrays[member.output] = member.op.evaluate(given, member.attrs, member.output.dtype)
    for fetch, output in zip(body.of(FETCH), outputs, strict=True):
        assert arrays[fetch.inputs[0]].shape == output.shape
        output[...] = arrays[fetch.inputs[0]]


@pytest.fixture(autouse=True)
def sparing(monkeypatch):
    monkeypatch.setattr(HOST, "backend", f"{__name__}:Sparing")
    monkeypatch.setattr(HOST, "gains_by_halves", True)
    monkeypatch.setenv("CPU_NUM", "1")


MOVES = [
    *test_random_programs.MOVES,
    *[lambda x, pool, c: x.astype(c.choice(["bfloat16", "float32"]))] * 5,
]


def mixed_results(seed):
    """Those of a random program under auto_cast, with its gradients."""

    def forward(x, w):
        choose, pool = random.Random(seed), [w, x]
        with dpt.amp.auto_cast(dtype="bfloat16"):
            pool.append(x @ w)
            for _ in range(12):
                pool.append(choose.choice(MOVES)(choose.choice(pool[-3:]), pool, choose))
            return sum(y.mean() for y in pool[-3:]), pool[-1]

    @dpt.data_parallel
    def step(x):
        loss, last = dpt.recompute(forward, x, w) if seed % 2 else forward(x, w)
        return loss, last, *filter(lambda g: g is not None, dpt.grad(loss, w, allow_unused=True))

    dpt.seed(seed)
    w = dpt.to_tensor(normal(4, 3), stop_gradient=False)
    return [y.numpy().astype("float64") for y in step(normal(2 + seed % 5, 4))]


@pytest.mark.parametrize("seed", range(24))
def test_the_passes_change_no_bit_of_a_random_program(seed, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", str(1 + seed % 3))
    found = mixed_results(seed)
    monkeypatch.setattr(HOST, "backend", "dpt.backends.base:Backend")
    for ours, theirs in zip(found, mixed_results(seed), strict=True):
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("model", cases.MODELS)
def test_models_train_in_shards_as_they_do_eagerly(model, monkeypatch):
    dpt.set_default_dtype("float64")
    expected = cases.train(cases.MODELS[model], lambda step: step)
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    found = cases.train(cases.MODELS[model], dpt.data_parallel)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


def plan_of_gradients(forward, *inputs, weights=()):
    """Under auto_cast. The plan must give the bits that eager code does."""

    def body(*tensors):
        for x in tensors:
            x.stop_gradient = False
        with dpt.amp.auto_cast(dtype="bfloat16"):
            y = forward(*tensors)
        return y, *dpt.grad(y, [*tensors, *weights], y.detach())

    step, results = dpt.data_parallel(body), []
    for run in (body, step):
        dpt.seed(0)
        results.append(run(*map(dpt.to_tensor, inputs)))
    for expected, found in zip(*results, strict=True):
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
    return plan_of(step).program


def written(program, shape):
    """The types of the arrays of that shape."""
    values = (x for operation in program if not operation.is_view for x in operation.outputs)
    return sorted(x.dtype.name for x in values if x.shape == shape)


def loops_over(program, shape):
    return [loop for loop in program.of(FUSED) if domain_of(loop) == shape]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def test_batch_norm_reads_and_writes_16_bits_in_four_loops():
    first, second = (nn.Conv2D(n, m, 1, bias_attr=False) for n, m in [(3, 8), (8, 2)])
    model = nn.Sequential(first, nn.BatchNorm2D(8), nn.ReLU(), second)
    weights = [x for x in model.parameters() if x.trainable]
    program = plan_of_gradients(model, normal(4, 3, 6, 6), weights=weights)
    assert set(written(program, (4, 6, 6, 8))) == {"bfloat16"}
    assert len(loops_over(program, (4, 6, 6, 8))) == 4


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_attention_has_scores_in_16_bits_and_a_loop_each_way(dropout):
    def attend(*sequences):
        q, k, v = (x.astype("bfloat16") for x in sequences)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)

    program = plan_of_gradients(attend, *(normal(2, 7, 3, 4) + n for n in range(3)))
    assert written(program, (2, 3, 7, 7)) == ["bfloat16"] * 4
    assert len(loops_over(program, (2, 3, 7, 7))) == 2


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax, lambda x: F.layer_norm(x, 6)])
def test_a_function_of_rows_is_one_loop(function):
    step = dpt.data_parallel(function)
    step(normal(5, 6))
    assert len(loops_over(plan_of(step).program, (5, 6))) == 1


def test_a_few_long_rows_are_left_to_many_blocks():
    step = dpt.data_parallel(F.softmax)
    step(normal(1, 2**14 + 1))
    assert len(plan_of(step).program.of(FUSED)) == 3


def test_a_product_with_a_bias_writes_16_bits_but_a_weights_gradient_does_not():
    x, weight, bias = np.round(4 * normal(2, 50, 3)), np.round(normal(3, 7)), np.round(normal(7))

    @dpt.data_parallel
    def step(x, weight, bias):
        weight.stop_gradient = False
        with dpt.amp.auto_cast(dtype="bfloat16"):
            y = F.linear(x, weight, bias)
        return y, dpt.grad(y, weight, y.detach())[0]

    y, gradient = step(x, weight, bias)
    expected = x @ weight + bias
    assert y.tolist() == expected.tolist()
    assert gradient.tolist() == np.einsum("bti,bto->io", x, expected).tolist()
    assert [x.output.shape for x in plan_of(step).program.of(ROUNDED)] == [(100, 7)]
