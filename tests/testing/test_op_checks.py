"""The checkers accept right ops, reject wrong ones, and say where."""

import itertools
import unittest

import numpy as np
import pytest

import dpt
from dpt.ir.op import REGISTRY, Cut, Op, Type
from dpt.ir.placement import PARTIAL
from dpt.nn import functional as F
from dpt.tensor import device
from dpt.tensor.dispatch import apply, apply_all
from dpt.tensor.mode import mode
from dpt.testing import OpTest, check_grad, check_output
from tests import jobs

X, Y, Z = np.random.default_rng(0).uniform(1, 2, (3, 5, 3))
MODES = ["eager", "static", "step", "sharded", "any_batch"]


@pytest.fixture
def declare():
    """Declares an op for one test. It squares, unless rules are replaced."""

    def function(**rules):
        right = {
            "infer": lambda x: Type(x.shape, x.dtype),
            "kernel": lambda xp, x: x * x,
            "gradients": [lambda g, y, x: 2 * g * x],
            "cuts": lambda y, x: [Cut((0,), 0)],
        }
        op = Op("on_trial", **right | rules)
        return lambda x: (apply_all if op.several else apply)(op, x)

    yield function
    REGISTRY.pop("on_trial", None)


def test_a_right_op_passes(declare):
    square = declare()
    options = {"modes": MODES, "dtypes": ["float16", "float32", "float64"]}
    check_output(square, [X], np.square, **options)
    check_grad(square, [X], **options)


def test_bfloat16():
    check_output(dpt.tanh, [X], np.tanh, dtypes=["bfloat16"], modes=["eager"])
    check_grad(dpt.tanh, [X], dtypes=["bfloat16"], modes=["eager"])


def add_all(x, y=None, others=None, factor=1):
    total = x + (x if y is None else y)
    return {"total": sum(others or (), total) * factor, "rest": (None, x > 1.5, x * x)}


@pytest.mark.parametrize(
    "inputs", [[X], [X, None, [Y, Z]], {"others": [Y], "x": X}, {"X": X, "Y": Y}]
)
def test_optional_inputs_lists_attributes_and_nested_results(inputs):
    options = {"attrs": {"factor": 3}, "dtypes": ["float32"]}
    check_output(add_all, inputs, add_all, **options)
    check_grad(add_all, inputs, **options)


@pytest.mark.parametrize("way", MODES)
def test_a_wrong_element_is_located(declare, way):
    wrong = declare(kernel=lambda xp, x: xp.where(x == X[3, 1], 7, x * x))
    message = (
        rf"In {way} mode on cpu, with float64 inputs, result is 7.0 at \[3, 1\], "
        rf"not {X[3, 1] ** 2} as in the reference. 1 of 15 elements"
    )
    with pytest.raises(AssertionError, match=message):
        check_output(wrong, [X], np.square, modes=[way])


@pytest.mark.parametrize("way", MODES)
def test_a_wrong_gradient_is_located(declare, way):
    wrong = declare(gradients=[lambda g, y, x: 2 * g * x + (x == Z[4, 2]).astype(x.dtype)])
    message = rf"In {way} mode on cpu, with float64 inputs, .* of input 'ys'\[1\] is .* at \[4, 2\]"
    with pytest.raises(AssertionError, match=message):
        inputs = {"x": X, "ys": [Y, Z]}
        check_grad(lambda x, ys: x * ys[0] + wrong(ys[1]), inputs, modes=[way], dtypes=["float64"])


def nonempty(xp, x):
    return x * x + 0 * x.max()


WRONG_OPS = {
    "in one dtype": ({"kernel": lambda xp, x: x * x + (x.itemsize == 4)}, "with float32 inputs"),
    "imprecise": ({"kernel": lambda xp, x: x.astype("f4") ** 2}, "with float64 inputs"),
    "not a number": ({"kernel": lambda xp, x: x * np.nan}, "result is nan"),
    "shape": ({"kernel": lambda xp, x: x[:1]}, r"has shape \[1, 3\], not \[5, 3\]"),
    "dtype": ({"infer": lambda x: Type(x.shape, np.dtype("f4"))}, "is float32, not float64"),
    "inferred shape": ({"infer": lambda x: Type((5, 4), x.dtype)}, r"inferred as \[5, 4\]"),
    "compiled": ({"expression": "x * x * 1.001", "elementwise": True}, "In step mode"),
    "in shards": ({"kernel": lambda xp, x: x * x * 5 / max(len(x), 1)}, "In sharded mode"),
}


@pytest.mark.parametrize(("rules", "message"), WRONG_OPS.values(), ids=WRONG_OPS)
def test_a_wrong_op_is_rejected(declare, rules, message):
    with pytest.raises(AssertionError, match=message):
        check_output(declare(**rules), [X], np.square)


def test_shards_are_uneven_and_one_is_empty(declare):
    rows = []
    check_output(declare(kernel=lambda xp, x: rows.append(len(x)) or x), [X], X, modes=["sharded"])
    assert rows == [3, 0, 2]


def test_an_error_says_how_the_op_was_run(declare):
    with pytest.raises(ValueError, match="zero-size") as raised:
        check_output(declare(kernel=nonempty), [X], np.square)
    assert raised.value.__notes__ == ["Raised in sharded mode on cpu, with float64 inputs."]


def test_with_no_reference_modes_are_held_to_eager(declare):
    mean = declare(
        infer=lambda x: Type(x.shape[1:], x.dtype),
        kernel=lambda xp, x: x.sum(0) / max(len(x), 1),
        cuts=lambda y, x: [Cut((0,), PARTIAL)],
    )
    with pytest.raises(AssertionError, match=r"In sharded mode .* as eagerly on the CPU"):
        check_output(mean, [X])


def test_wrong_integers_and_missing_results_are_rejected():
    with pytest.raises(AssertionError, match="elements differ"):
        check_output(lambda x: x.argmax(1), [X], lambda x: x.argmin(1), atol=100)
    with pytest.raises(AssertionError, match=r"are 1 results .* not 2"):
        check_output(dpt.exp, [X], lambda x: (np.exp(x), x))


WRONG_GRADIENTS = {
    "slightly": ([lambda g, y, x: 2.0001 * g * x], "by finite differences"),
    "without g": ([lambda g, y, x: 2 * x], "by finite differences"),
    "shape": ([lambda g, y, x: (2 * g * x).sum(0)], "has shape"),
    "dtype": ([lambda g, y, x: (2 * g * x).astype("float64")], "is float64, not float32"),
    "in programs": (
        [lambda g, y, x: 2 * g * x * (1 if dpt.in_dynamic_mode() else 2)],
        "In static mode",
    ),
    "none": ([], "No gradient reaches input 0"),
}


@pytest.mark.parametrize(("rules", "message"), WRONG_GRADIENTS.values(), ids=WRONG_GRADIENTS)
def test_a_wrong_gradient_is_rejected(declare, rules, message):
    with pytest.raises(AssertionError, match=message):
        check_grad(declare(gradients=rules), [X])


def test_each_of_several_results_is_also_checked_alone(declare):
    def pullback(gs, ys, x):
        first, second = gs
        return [second if first is None else first + (0 if second is None else 2 * second)]

    pair = declare(
        infer=lambda x: [Type(x.shape, x.dtype)] * 2,
        kernel=lambda xp, x: [x, 2 * x],
        cuts=None,
        several=True,
        pullback=pullback,
    )
    with pytest.raises(AssertionError, match="through result 1 alone"):
        check_grad(pair, [X])


def test_a_reference_gives_the_differences_for_an_op_without_float64(declare):
    square = declare(kernel=lambda xp, x: x.astype("f4") ** 2)
    check_grad(square, [X], reference=np.square, dtypes=["float32"])
    with pytest.raises(AssertionError):
        check_grad(square, [X], reference=np.exp, dtypes=["float32"])


class Faulty(device.Device):
    name, xp = "faulty:0", np
    upload = download = staticmethod(np.asarray)

    def evaluate(self, op, *arguments):
        return [x + 1 if op.name == "tanh" else x for x in super().evaluate(op, *arguments)]


@pytest.mark.parametrize("way", ["eager", "static"])
def test_each_place_is_used(monkeypatch, way):
    monkeypatch.setitem(device._opened, Faulty.name, Faulty())
    options = {"places": [dpt.CPUPlace(), Faulty.name], "modes": [way]}
    check_output(dpt.exp, [X], np.exp, **options)
    with pytest.raises(AssertionError, match=f"In {way} mode on faulty:0"):
        check_output(dpt.tanh, [X], np.tanh, **options)
    with pytest.raises(AssertionError, match=f"In {way} mode on faulty:0"):
        check_grad(dpt.tanh, [X], **options)


@pytest.mark.parametrize(("is_static", "fails"), list(itertools.product([False, True], repeat=2)))
def test_the_process_is_left_as_it_was(is_static, fails):
    layer = dpt.nn.Linear(3, 2)
    dpt.seed(3)
    drawn = dpt.rand([2]).numpy()
    dpt.seed(3)
    if is_static:
        dpt.enable_static()
    main, scope = dpt.static.default_main_program(), dpt.static.global_scope()

    def function(x):
        return dpt.nn.Linear(3, 1)(x)

    with dpt.no_grad():
        if fails:
            with pytest.raises(AssertionError):
                check_output(function, [X], X, modes=["static"])
        else:
            check_output(function, [X], modes=["static", "sharded"], dtypes=["float32"])
            check_output(lambda x: F.dropout(layer(x)), [X], dtypes=["float32"])
            check_grad(lambda x: F.dropout(x * x), [X], dtypes=["float64"])
        assert not mode.grad_enabled
    assert dpt.in_dynamic_mode() is not is_static
    assert (dpt.static.default_main_program(), dpt.static.global_scope()) == (main, scope)
    assert not (main.block(0).ops or dpt.static.default_startup_program().block(0).ops)
    assert not scope._storages
    assert layer.weight.grad is None
    assert dpt.unique_name.generate("linear") == "linear_1"
    dpt.disable_static()
    np.testing.assert_array_equal(dpt.rand([2]).numpy(), drawn)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: check_output(dpt.exp, X), r"Write \[x\]"),
        (lambda: check_output(dpt.exp, [X], modes=[]), "nothing would be checked"),
        (lambda: check_output(dpt.exp, [X], places=[]), "nothing would be checked"),
        (lambda: check_output(dpt.exp, [X], modes=["lazy"]), "no mode 'lazy'"),
        (lambda: check_output(dpt.exp, [X], dtypes=["int32"]), "not int32"),
        (lambda: check_output(lambda x: None, [X]), "nothing to check"),
        (lambda: check_output(lambda x: x.numpy(), [X]), "ndarray, not a tensor"),
        (lambda: check_grad(dpt.exp, [X], ["x"]), "no input 'x'"),
        (lambda: check_grad(dpt.add, [X, np.arange(3)], [0, 1]), r"\[1\] hold no float"),
        (lambda: check_grad(dpt.argmax, [X]), "no float result"),
    ],
)
def test_a_check_that_makes_no_sense_is_refused(check, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check()


class TestTanh(OpTest):
    dtype, shape = "float32", (11, 17)

    def setUp(self):
        dpt.enable_static()
        x = np.random.default_rng(1).uniform(1, 2, self.shape).astype(self.dtype)
        self.op_type, self.inputs, self.attrs, self.outputs = (
            "tanh",
            {"X": x},
            {},
            {"Out": np.tanh(x)},
        )

    def test_output(self):
        self.check_output_with_place(dpt.CPUPlace(), atol=1e-3)

    def test_gradient(self):
        self.check_grad(["X"], "Out", max_relative_error=0.009)

    def test_wrong_outputs(self):
        self.outputs["Out"] += 0.01
        with self.assertRaisesRegex(AssertionError, f"{self.dtype} inputs, result 'Out' is"):
            self.check_output()


class TestTanhInHalfPrecision(TestTanh):
    dtype, shape = "float16", (3, 4)


class TestChosenInputsAndOutputs(OpTest):
    def setUp(self):
        self.python_api = lambda x, y, by: (x * y * by, x.detach() * x)
        self.inputs, self.attrs = {"X": X, "Y": Y}, {"by": 2}
        self.outputs = {"Right": 2 * X * Y, "Wrong": X * X}
        self.modes = ["eager", "static"]

    def test_gradients(self):
        self.check_output()
        self.check_grad(["X", "Y"], "Right")
        with self.assertRaisesRegex(AssertionError, "gradient of input 'X' is"):
            self.check_grad(["X"], ["Wrong"])
        with self.assertRaisesRegex(ValueError, "no output 'Out'"):
            self.check_grad(["X"], "Out")


class TestFunctionsInTheClass(OpTest):
    python_api, modes = dpt.tanh, ("eager",)

    def reference(self, x):
        return np.tanh(x)

    def test_only_a_method_is_given_self(self):
        self.inputs = {"X": X}
        self.check_output()
        self.check_grad()


def test_unittest_counts_a_wrong_op_as_a_failure():
    class Wrong(OpTest):
        def runTest(self):
            self.op_type, self.inputs, self.reference = "relu", {"x": -X}, np.abs
            self.check_output()

    outcome = Wrong().run(unittest.TestResult())
    assert (len(outcome.failures), outcome.errors) == (1, [])


def test_checks_run_on_launched_workers_without_pytest_or_cupy():
    script = (
        "import sys; sys.modules.update(pytest=None, cupy=None)\n"
        "import dpt, numpy\n"
        "x = numpy.arange(10.0).reshape(5, 2)\n"
        "dpt.testing.check_output(lambda x: x.mean(0), [x], lambda x: x.mean(0))\n"
        "dpt.testing.check_grad(lambda x: x.mean(0), [x])\n"
    )
    jobs.run(["-c", script], workers=2, way="mpiexec")
