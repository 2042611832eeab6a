"""Loops of writes to parts of a tensor: NumPy's values, right gradients, and linear cost."""

import random
import tracemalloc

import numpy as np
import pytest

import dpt
from dpt import static
from dpt.ir.op import Op
from dpt.ir.structural import ALL_GATHER
from tests.inference.onnx_runs import exported
from tests.plans import plan_of, step_of

SHAPE = (5, 6, 3)


def random_index(rng):
    def entry(size):
        low = rng.randrange(size)
        return rng.choice(
            [
                *[slice(None)] * 4,
                *(low, low - size, np.int64(low)),
                slice(low, rng.randint(low, size)),
                slice(low, None, rng.choice([2, -1, -2])),
            ]
        )

    index = [entry(size) for size in SHAPE]
    if rng.random() < 0.2:
        axis = rng.randrange(3)
        index[axis] = rng.choice([[1, 0], [-1], np.arange(SHAPE[axis]) % 2 == 0])
    if rng.random() < 0.2:
        index.insert(rng.randrange(4), None)
    elif rng.random() < 0.2:
        index[: rng.randrange(3)] = [...]
        index = index[:3]
    return tuple(index)


def scramble(seed, x, w, copy):
    """Random writes and reads that are linear in each of x and w. It runs on NumPy's arrays too."""
    rng, out, seen = random.Random(seed), x * 2, []
    for turn in range(14):
        index, kind = random_index(rng), rng.randrange(7)
        if seed % 2:  # mostly along one axis, as in a loop
            index = (slice(None), rng.choice([turn % 6, slice(turn % 5, turn % 5 + 2)]))
        try:
            np.empty(SHAPE)[index]
        except IndexError:
            continue
        if kind < 2:
            out[index] = x[index] * w[turn]
        elif kind == 2:
            out[index] += w[turn]
        elif kind == 3:
            out[index] = w[turn]
        elif kind == 4:
            out[turn % 5][turn % 6] = w[turn]
        else:
            seen.append(copy(out[index] if kind == 5 or turn % 3 else out))
    return [*seen, out if seed % 3 else out[:, -1]]


def total(parts):
    weights = (np.cos(np.arange(np.prod(x.shape, dtype=int))).reshape(x.shape) for x in parts)
    return sum((x * weight).sum() for x, weight in zip(parts, weights, strict=True))


def truth(seed, x, w):
    """Differences give the exact gradients of a function that is linear in each element."""
    parts = scramble(seed, x, w, np.copy)
    steps = np.eye(len(w))
    by_w = [total(scramble(seed, x, w + step, np.copy)) - total(parts) for step in steps]
    along_x = total(scramble(seed, x + x**2, w, np.copy)) - total(parts)
    return [*parts, np.array(by_w), along_x]


def with_gradients(seed, x, w):
    x.stop_gradient = w.stop_gradient = False
    parts = scramble(seed, x, w, dpt.clone)
    by_x, by_w = dpt.grad(total(parts) + 0 * w.sum(), [x, w])
    return [*parts, by_w, (by_x * x**2).sum()]


X, W = np.random.default_rng(0).normal(size=SHAPE), np.linspace(-1, 2, 14)


def assert_all_close(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(actual), wanted, 1e-9, 1e-9, strict=True)


def test_eager_matches_numpy():
    for seed in range(60):
        found = with_gradients(seed, dpt.to_tensor(X), dpt.to_tensor(W))
        assert_all_close(found, truth(seed, X, W))


def test_steps_match_numpy(monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "7")
    plain = static.ExecutionStrategy(use_compiled_plan=False)
    for seed in range(8):
        step = dpt.data_parallel(with_gradients, exec_strategy=plain)
        assert_all_close(step(seed, X, W), truth(seed, X, W))
    monkeypatch.delenv("DPT_BITWISE_SHARDS")
    assert_all_close(dpt.data_parallel(with_gradients)(9, X, W), truth(9, X, W))
    assert_all_close(dpt.data_parallel(with_gradients, trace=False)(1, X, W), truth(1, X, W))


def test_static_programs_match_numpy():
    dpt.enable_static()
    x, w = static.data("x", SHAPE, "float64"), static.data("w", [14], "float64")
    for seed in range(4):
        found = static.Executor().run(None, {"x": X, "w": W}, with_gradients(seed, x, w))
        assert_all_close(found, truth(seed, X, W))


def running_sum(x):
    out = dpt.zeros_like(x)
    for t in range(x.shape[1]):
        out[:, t] = out[:, t - 1] + x[:, t]
    return out


def test_a_program_with_a_free_batch_is_cloned_fetched_by_name_and_exported(tmp_path):
    run = exported(running_sum, [static.InputSpec([-1, 6, 3], "float64")], tmp_path / "model")
    assert_all_close(run([X]), [X.cumsum(1)])
    dpt.enable_static()
    x = static.data("x", [-1, 6, 3], "float64")
    named = running_sum(x).name
    assert_all_close(static.Executor().run(None, {"x": X}, [named]), [X.cumsum(1)])
    out = running_sum(x)
    test = static.default_main_program().clone(for_test=True)
    assert_all_close(static.Executor().run(test, {"x": X}, [out]), [X.cumsum(1)])


def test_what_was_written_over_gets_zeros_and_the_whole_gets_its_slices_gradients():
    first, second = (dpt.to_tensor(np.ones((2, 200)), stop_gradient=False) for _ in range(2))
    out = first * 2
    out[0] = second[0]
    out[0] = 1.0
    out[1] = 2.0
    by_first, by_second = dpt.grad(out[1].sum(), [first, second], retain_graph=True)
    assert not by_first.numpy().any() and not by_second.numpy().any()
    assert dpt.grad(out[1].sum(), out)[0].sum(1).tolist() == [0, 200]


def test_a_write_under_no_grad_leaves_gradients_as_they_were():
    x = dpt.to_tensor(np.ones((2, 200)), stop_gradient=False)
    out = x * 2
    out[0] = x[0] * 3
    with dpt.no_grad():
        out[1] = 7.0
    assert out[:, 0].tolist() == [3, 7]
    assert dpt.grad(out[0].sum() + out[1].sum(), x)[0][:, 0].tolist() == [3, 2]


def test_steps_and_eager_code_see_each_others_writes():
    cache = dpt.zeros([4, 300])

    @dpt.data_parallel
    def fill(x):
        cache[1] = cache[0] + x
        cache[2] = cache[1] * 2

    for number in (1.0, 5.0):
        cache[0] = number
        before = cache.detach()
        cache[3] = number
        fill(1.0)
        assert [cache[row, 0].item() for row in range(4)] == [
            *(number, number + 1, 2 * number + 2, number)
        ]
        assert before[3, 0].item() == (number == 5)


def test_a_write_that_does_not_fit_changes_nothing():
    out = dpt.zeros([3, 4, 100])
    out[:, 0] = 1
    for index, value in [(np.s_[:, 4], 2), (np.s_[:, 1], dpt.ones([7])), (np.s_[[0, 3], 0], 2)]:
        with pytest.raises((IndexError, ValueError)):
            out[index] = value
    assert out.sum([0, 2]).tolist() == [300, 0, 0, 0]


def test_writes_gather_nothing(monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "2")

    @dpt.data_parallel(exec_strategy=static.ExecutionStrategy(use_compiled_plan=False))
    def step(x):
        out = running_sum(x)
        out[0] = 0.0
        return out.sum()

    assert step(X).item() == pytest.approx(X[1:].cumsum(1).sum())
    assert not plan_of(step).program.of(ALL_GATHER)


def columns(out, x, t):
    out[:, t] = out[:, t - 1] * 0.5 + x[:, t]


def last_axis(out, x, t):
    out[..., t] += x[..., t]


def overlapping(out, x, t):
    out[:, t : t + 3] += x[:, t : t + 3] * out[:, t : t + 1]


def two_axes(out, x, t):
    out[1:, t, ::2] = x[:-1, t, 1::2] * out[0, t - 1, :1]


def listed(out, x, t):
    out[[0, 3], t] = x[[1, 2], t]


def chained(out, x, t):
    out[:, t][0] = x[:, t][1]
    out[:, t].add_(x[:, t])


def rows(out, x, t):
    out[t] += out[t - 1] * x[t]


LOOPS = {columns: 1, overlapping: 1, two_axes: 1, listed: 1, chained: 1, rows: 0, last_axis: 2}


def train(turn, x):
    x.stop_gradient = False
    out = x * 0.5
    for t in range(x.shape[LOOPS[turn]]):
        turn(out, x, t)
    return dpt.grad(out.sum(), x)[0]


def batch(turn, length):
    return np.moveaxis(np.full((length, 8, 64), 0.1, np.float32), 0, LOOPS[turn]).copy()


@pytest.mark.parametrize("turn", LOOPS, ids=lambda turn: turn.__name__)
def test_the_work_is_linear(turn, monkeypatch):
    written, evaluate = [], Op.evaluate_all

    def counting(op, *arguments):
        results = evaluate(op, *arguments)
        written.append(0 if op.view else sum(x.nbytes for x in results))
        return results

    def work(length):
        written.clear()
        train(turn, dpt.to_tensor(batch(turn, length)))
        eager = sum(written), len(written)
        step(turn, batch(turn, length))
        program = step_of(step).program
        recorded = sum(y.nbytes for x in program if not x.op.view for y in x.outputs)
        memory = plan_of(step).memory.scratch_bytes
        return np.array([*eager, recorded, len(program.operations), memory])

    monkeypatch.setattr(Op, "evaluate_all", counting)
    step = dpt.data_parallel(train, exec_strategy=static.ExecutionStrategy(use_compiled_plan=False))
    assert (work(48) < 5 * work(12)).all()


def test_patches_keep_little_alive():
    out = dpt.zeros([64, 64, 64])
    tracemalloc.start()
    for t in range(64):
        out[t] = (dpt.ones([64, 64, 64]) * t)[0]
    for t in range(64):
        out[t:] = out[t:] + 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * out.numpy().nbytes  # all the patches would make it over 64
    assert out[:, 0, 0].tolist() == list(range(1, 129, 2))
