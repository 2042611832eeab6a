"""`dpt.scan` against the Python loop that it stands for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn, static
from dpt.backends.cpu.kernels import NativeCall
from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.pipeline import Loops, Target, passes
from dpt.ir.body import flattened
from dpt.ir.op import REGISTRY
from dpt.nn import functional as F
from dpt.runtime.driver import compiled, current_workers
from dpt.runtime.tracing.tracer import TraceError
from dpt.testing import check_grad, check_output
from tests.compiler.programs import named, stages
from tests.control_flow.cases import CASES, MIXING, X, outputs_and_gradients, python_loop
from tests.plans import plan_of, step_of

UNCOMPILED = static.ExecutionStrategy(use_compiled_plan=False)


@pytest.fixture(autouse=True)
def in_float64():
    dpt.set_default_dtype("float64")


@pytest.fixture
def own_ops():
    before = set(REGISTRY)
    yield
    for name in REGISTRY.keys() - before:
        del REGISTRY[name]


def as_function(name, scan):
    dpt.seed(3)
    layers, run = CASES[name]()
    return lambda x: [y for part in outputs_and_gradients(layers, run, scan, x) for y in part]


def assert_same(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        assert_allclose(np.asarray(actual), np.asarray(wanted), 1e-9, 1e-11, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_every_way_to_run_gives_the_python_loops_results(name, monkeypatch):
    expected = as_function(name, python_loop)(dpt.to_tensor(X))
    assert_same(as_function(name, dpt.scan)(dpt.to_tensor(X)), expected)
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "6")  # one of which is empty
    for options in ({}, {"trace": False}):
        assert_same(dpt.data_parallel(as_function(name, dpt.scan), **options)(X), expected)


@pytest.mark.parametrize("name", ["noise", "decoder_with_a_running_loss", "nested"])
def test_a_pool_of_workers_gives_them_too(name, monkeypatch):
    expected = as_function(name, python_loop)(dpt.to_tensor(X))
    monkeypatch.setenv("CPU_NUM", "3")
    step = dpt.data_parallel(as_function(name, dpt.scan), exec_strategy=UNCOMPILED)
    assert_same(step(X), expected)
    assert "rows dealt 2 + 2 + 1" in step.explain()


@pytest.mark.parametrize("name", ["structures", "noise", "nested", "batch_norm"])
def test_a_static_program_with_free_sizes_gives_them_too(name):
    expected = as_function(name, python_loop)(dpt.to_tensor(X))
    dpt.enable_static()
    function, executor = as_function(name, dpt.scan), static.Executor()
    fetches = function(static.data("x", [-1, -1, 3]))
    executor.run(static.default_startup_program())
    assert_same(executor.run(None, {"x": X}, fetches), expected)


@pytest.mark.parametrize("name", CASES)
def test_only_a_body_that_mixes_rows_gathers_the_batch(name):
    layers, run = CASES[name]()

    def gradients(x):
        _, (for_x, *others) = outputs_and_gradients(layers, run, dpt.scan, x * 1)
        return for_x.sum(), others

    step = dpt.data_parallel(gradients, exec_strategy=UNCOMPILED)
    step(X)
    # A feed is whole on every worker, so these arrive in shards, as a loader's batches do.
    assignment = ShardAssignment(2, range(1))
    target = Target(assignment, 2**30, Loops(), sums_on_read=False)
    found = dict(passes(step_of(step).program, {"x": assignment.split(5)}, target))
    for stage, program in found.items():
        program.verify()
        for scan in named(flattened(program), "scan"):
            scan.attrs["body"].verify()
            assert not named(scan.attrs["body"], "all_reduce"), stage
    assert bool(named(found["partition"], "all_gather")) == (name in MIXING)


def lstm_step(length, **options):
    lstm = nn.LSTM(3, 16, num_layers=2)
    optimizer = dpt.optimizer.SGD(0.1, parameters=lstm.parameters())

    @dpt.data_parallel(**options)
    def step(x):
        lstm(x)[0].mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    step(np.ones((4, length, 3)))
    return step


def test_neither_the_program_nor_its_calls_grow_with_the_length():
    def sizes(length):
        step = lstm_step(length)
        binding = compiled(current_workers(), step_of(step))[0].binding
        scans = [call for operation, call in binding._calls if operation.type == "scan"]
        assert len(scans) == 4
        assert all(isinstance(call, NativeCall) for call in scans)  # no Python at each step
        programs = step_of(step).program, plan_of(step).program
        return [len(flattened(x).operations) for x in programs], len(binding._calls)

    assert sizes(10) == sizes(1000)


def test_each_step_of_an_lstm_has_one_product_and_the_weights_gradients_are_outside():
    program = stages(step_of(lstm_step(7, exec_strategy=UNCOMPILED)).program, 2)["partition"]
    assert [len(named(x.attrs["body"], "matmul")) for x in named(program, "scan")] == [1] * 4
    assert not named(program, "all_gather")
    assert [x.inputs[0].shape[1] for x in named(program, "matmul")].count(4 * 7) == 4
    producers = program.producers()  # each lies as its weight does, so the update reads it in order
    assert [producers[x.inputs[0]].type for x in named(program, "all_reduce")].count("matmul") == 4


def test_gradients_match_finite_differences():
    def function(h, xs, weight):
        return dpt.scan(lambda h, x: (dpt.tanh(h @ weight + x), h * x), h, xs, axis=1)

    check_grad(function, [X[:2, 0], X[:2], X[0, :3]], dtypes=["float64"], modes=["eager"])


def test_no_steps_leave_the_carry_as_it_is():
    def function(h, xs):
        h.stop_gradient = False
        last, ys = dpt.scan(lambda h, x: (h * x, h + x), h, xs, axis=1)
        return last, ys, dpt.grad(last.sum() + ys.sum(), h)[0]

    expected = [X[:, 0], X[:, :0], np.ones((5, 3))]
    check_output(function, [X[:, 0], X[:, :0]], expected, dtypes=["float64"])


def test_the_tokens_of_a_ragged_batch_can_be_the_steps_or_the_rows():
    @dpt.data_parallel
    def step(tokens):
        grown, _ = dpt.scan(
            lambda h, _: (h.T.reshape([-1]).reshape([3, -1]).T * 2, None), tokens, None, 3
        )
        return dpt.scan(lambda total, x: (total + x, total + x), dpt.zeros([3]), grown)[1]

    for samples in ([X[0], X[1, :1]], [X[2, :2], X[3]]):
        assert_allclose(step(samples), np.concatenate(samples).cumsum(0) * 8)


def test_an_output_that_the_loss_does_not_use_adds_no_nan():
    x = dpt.to_tensor([0.0, 0.0], stop_gradient=False)
    (total, _), _ = dpt.scan(lambda c, x: ((c[0] + x, c[1] + x.sqrt()), x.log()), (0.0, 0.0), x)
    assert dpt.grad(total, x)[0].tolist() == [1, 1]


def test_numbers_and_arrays_in_the_carry_take_the_functions_type():
    xs = dpt.ones([3, 2], "float32")
    last, _ = dpt.scan(lambda c, x: ((c[0] + x, c[1] + x.sum()), None), (np.zeros(2), 0), xs)
    assert [(x.dtype, x.tolist()) for x in last] == [("float32", [3, 3]), ("float32", 6)]


def test_a_sparse_table_keeps_a_sparse_gradient():
    def trained(scan):
        dpt.seed(1)
        table = nn.Embedding(6, 2, sparse=True)
        optimizer = dpt.optimizer.Adam(0.1, parameters=table.parameters(), lazy_mode=True)
        for ids in ([[0, 1], [1, 1]], [[2, 3], [2, 0]]):
            ids = dpt.to_tensor(ids)
            scan(lambda h, i: (h * table(i), None), dpt.ones([2, 2]), ids)[0].sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return table.weight.numpy()

    assert_allclose(trained(dpt.scan), trained(python_loop))


def test_a_test_program_infers_in_the_body():
    dpt.enable_static()
    x = static.data("x", [-1, 4, 3])
    _, ys = dpt.scan(lambda c, x: (c, F.dropout(x, 0.5)), None, x, axis=1)
    test = static.default_main_program().clone(for_test=True)
    assert_array_equal(static.Executor().run(test, {"x": X}, [ys])[0], X)
    assert (static.Executor().run(None, {"x": X}, [ys])[0] == 0).any()


@pytest.mark.parametrize("decorate", [lambda f: f, dpt.data_parallel(exec_strategy=UNCOMPILED)])
def test_a_failed_check_in_the_body_names_the_element_and_changes_no_state(decorate):
    table, norm = nn.Embedding(5, 3), nn.BatchNorm1D(3)
    function = decorate(lambda ids: dpt.scan(lambda c, i: (c, norm(table(i))), None, ids, axis=1))
    with pytest.raises(IndexError, match="Id 7 is outside"):
        function(np.array([[0, 1, 2], [3, 7, 4]]))
    assert not norm._mean.numpy().any()


def test_a_custom_op_runs_in_the_body_and_its_failure_is_heard(monkeypatch, own_ops):
    @dpt.cpp_extension.python_op("(x) -> y", backward=lambda xp, x, y, g: g / x, row_wise=True)
    def strict_log(xp, x):
        if (x <= 0).any():
            raise ValueError("not positive")
        return xp.log(x)

    def function(scan, x):
        x.stop_gradient = False
        last, _ = scan(lambda h, now: (strict_log(h * h + now), None), x[:, 0], x, axis=1)
        return last, dpt.grad(last.sum(), x)[0]

    monkeypatch.setenv("DPT_BITWISE_SHARDS", "2")
    step = dpt.data_parallel(lambda x: function(dpt.scan, x))
    assert_same(step(X + 2), function(python_loop, dpt.to_tensor(X + 2)))
    with pytest.raises(ValueError, match="not positive"):
        step(np.where(np.arange(5)[:, None, None] == 4, -0.5, X + 2))
    assert_same(step(X + 3), function(python_loop, dpt.to_tensor(X + 3)))


def test_a_changed_array_in_the_closure_is_not_stale():
    factors = np.ones(6)
    step = dpt.data_parallel(
        lambda x: dpt.scan(lambda c, x: (c, x * factors), None, x)[1], exec_strategy=UNCOMPILED
    )
    step(np.ones((2, 6)))
    factors[3] = 5
    assert step(np.ones((2, 6))).numpy()[1, 3] == 5


def test_a_second_derivative_is_refused():
    x = dpt.to_tensor([2.0, 3.0], stop_gradient=False)
    product, _ = dpt.scan(lambda c, x: (c * x, None), 1.0, x)
    (gradient,) = dpt.grad(product, x, create_graph=True)
    assert gradient.tolist() == [3, 2]
    with pytest.raises(NotImplementedError, match="Python loop"):
        (gradient + x).sum().backward()


OUTSIDE = dpt.zeros([2])
MISUSES = {
    "must return a pair": (TypeError, lambda c, x: c),
    "must keep its structure": (ValueError, lambda c, x: ((c, c), None)),
    r"float64\[2\] at first and float64\[\] after": (ValueError, lambda c, x: (c.sum(), None)),
    "Python needs the elements": (TraceError, lambda c, x: (c if c[0] > 0 else -c, None)),
    "from outside is written to": (TraceError, lambda c, x: (c, OUTSIDE.set_value(c))),
    "parameter is created": (TraceError, lambda c, x: (nn.Linear(2, 2)(c), None)),
    "shape depends on the elements": (TraceError, lambda c, x: (c, dpt.tile(c, x.astype("int64")))),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_names_its_cause_and_the_line(message):
    error, function = MISUSES[message]
    with pytest.raises(error, match=rf"test_scan\.py:\d+: .*{message}"):
        dpt.scan(function, dpt.zeros([2]), dpt.ones([3, 1]))
    assert OUTSIDE.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "or else a length"),
        ({"xs": (X, X[0])}, "one length"),
        ({"xs": X, "length": 4}, "one length"),
        ({"xs": X, "axis": 3}, "no axis 3"),
    ],
)
def test_sequences_must_have_one_length(arguments, message):
    with pytest.raises(ValueError, match=message):
        dpt.scan(lambda c, x: (c, x), None, **arguments)


@pytest.mark.parametrize("first", ["float32", "bfloat16"])
def test_a_carry_stays_wide_under_auto_cast(first):
    turn, xs = dpt.to_tensor([[0, 1], [1, 0]], "float32"), dpt.ones([3, 1, 2], "float32")
    start = dpt.to_tensor([[1, 2]], first)
    with dpt.amp.auto_cast(dtype="bfloat16"):
        (rounded, wide), _ = dpt.scan(
            lambda h, x: ((h[0] @ turn, h[1] + x), None), (start, start), xs
        )
    assert (rounded.dtype, wide.dtype) == (first, "float32")
    assert (rounded.tolist(), wide.tolist()) == ([[2, 1]], [[4, 5]])


def test_python_that_would_differ_from_step_to_step_is_warned_of():
    class Counting(nn.GRUCell):
        turns = 0

        def forward(self, x, h):
            self.turns += 1
            return super().forward(x * self.turns, h)

    with pytest.warns(RuntimeWarning, match=r"test_scan.py.*changes .*turns"):
        nn.RNN(Counting(2, 2))(dpt.ones([1, 3, 2]))
    with pytest.warns(RuntimeWarning, match="draws from Python's or NumPy's generator"):
        dpt.scan(lambda h, x: (x if np.random.rand() < 0.5 else h, None), 0.0, dpt.ones([3]))
