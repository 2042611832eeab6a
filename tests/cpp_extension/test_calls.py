"""Custom ops in one process: eagerly and in static programs, against built-in ops."""

import subprocess
import sys

import numpy as np
import pytest

import dpt
from dpt import static
from dpt.ir.op import REGISTRY
from tests.cpp_extension.declared import BUILT_IN, in_cpp
from tests.jobs import ROOT

X, Y, Z = np.random.default_rng(0).normal(size=(3, 5, 2))
W = np.array([2.0, -3.0])

CALLS = {
    "relu": (lambda ops, x: ops.relu2(x), [X]),
    "tensor absent": (lambda ops, x: ops.custom_add(x, None), [X]),
    "tensor left out": (lambda ops, x: ops.custom_add(x), [X]),
    "tensor present": (lambda ops, x, y: ops.custom_add(x, y=y), [X, Y]),
    "one tensor twice": (lambda ops, x: ops.custom_add(x, x), [X]),
    "list absent": (lambda ops, x: ops.custom_add_vec(x, None), [X]),
    "list empty": (lambda ops, x: ops.custom_add_vec(x, []), [X]),
    "list present": (lambda ops, x, y, z: ops.custom_add_vec(x, [y, 2 * z]), [X, Y, Z]),
    "strided": (lambda ops, x, y: ops.custom_add(x.t(), y[::-1].t()), [X, Y]),
}


def eagerly(function, arrays):
    inputs = [dpt.to_tensor(array, stop_gradient=False) for array in arrays]
    out = function(*inputs)
    (out * out).mean().backward()
    return [tensor.numpy() for tensor in (*inputs, out, *(x.grad for x in inputs))]


def statically(function, arrays, wrap=lambda program: program):
    dpt.enable_static()
    feed = {f"x{i}": array for i, array in enumerate(arrays)}
    with static.program_guard(program := static.Program()):
        inputs = [static.data(name, [None, *x.shape[1:]], x.dtype) for name, x in feed.items()]
        for x in inputs:
            x.stop_gradient = False
        out = function(*inputs)
        static.append_backward((out * out).mean())
    fetches = [*feed, out.name, *(f"{name}@GRAD" for name in feed)]
    return static.Executor().run(wrap(program), feed, fetches)


def compiled(function, arrays):
    return statically(function, arrays, static.CompiledProgram)


@pytest.mark.parametrize("run", [eagerly, statically])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CALLS)
def test_inputs_results_and_gradients_equal_the_built_in_ones(ops, case, dtype, run):
    call, arrays = CALLS[case]
    arrays = [array.astype(dtype) for array in arrays]
    found = run(lambda *inputs: call(ops, *inputs), arrays)
    expected = run(lambda *inputs: call(BUILT_IN, *inputs), arrays)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("case", ["tensor absent", "list present", "strided"])
def test_a_compiled_program_agrees_with_eager_code(ops, case):
    call, arrays = CALLS[case]
    expected = eagerly(lambda *inputs: call(BUILT_IN, *inputs), arrays)
    for ours, theirs in zip(compiled(lambda *x: call(ops, *x), arrays), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_attributes_and_several_outputs(ops):
    y, total, top = ops.weigh(X, W, np.float32(0.5), offsets=[1, 0.25])
    expected = 0.5 * X * W + 1.25
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_allclose(total, expected.sum(0))
    np.testing.assert_array_equal(top.numpy(), expected.argmax(1), strict=True)
    np.testing.assert_array_equal(ops.weigh(X, W)[0], X * W)


@pytest.mark.parametrize("pick", [lambda r: r[0], lambda r: r[1], lambda r: r[0] * r[1]])
def test_gradients_through_some_or_all_outputs(ops, pick):
    found, expected = (
        eagerly(lambda x, w, those=those: pick(those.weigh(x, w, 0.5)), [X, W])
        for those in (ops, BUILT_IN)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_shapes_follow_a_batch_size_that_is_not_known(ops):
    dpt.enable_static()
    y = ops.steps(static.data("x", [-1, 2], "float64"), copies=3)
    assert y.shape == [-1, 2]
    count = dpt.ones_like(y).sum()
    for rows in (5, 2, 1):
        found, size = static.Executor().run(None, {"x": X[:rows]}, [y, count])
        np.testing.assert_array_equal(found, np.tile(np.diff(X[:rows], axis=0), (3, 1)))
        assert size == (rows - 1) * 3 * 2


def test_sizes_that_were_unknown_are_checked_once_they_are_fed():
    dpt.enable_static()
    out = in_cpp().custom_add(static.data("x", [5, -1]), static.data("y", [5, -1]))
    with pytest.raises(ValueError, match="y must have the shape of x"):
        static.Executor().run(None, {"x": X, "y": Y[:, :1]}, [out])


def test_floats_are_brought_to_one_type(ops):
    assert ops.custom_add(dpt.to_tensor(X, "float32"), Y).dtype == "float32"
    half = ops.relu2(dpt.to_tensor(X, "float16")).numpy()
    np.testing.assert_array_equal(half, np.maximum(X, 0).astype("float16"), strict=True)


def test_a_scalar_and_an_empty_batch(ops):
    assert ops.relu2(dpt.to_tensor(3.0)).item() == 3
    y, total, top = ops.weigh(X[:0], W)
    assert (y.shape, total.tolist(), top.shape) == ([0, 2], [0, 0], [0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ops: ops.relu2(), TypeError, "relu2: missing a required argument: 'x'"),
        (lambda ops: ops.relu2(None), TypeError, "x needs a tensor"),
        (lambda ops: ops.relu2(X, slope=1), TypeError, "unexpected keyword argument 'slope'"),
        (lambda ops: ops.custom_add_vec(X, Y), TypeError, "y must be a list of tensors"),
        (lambda ops: ops.steps(X, 1.5), TypeError, "copies must be int, not 1.5"),
        (lambda ops: ops.steps(X, 2**70), TypeError, "must fit in 64 bits"),
        (lambda ops: ops.steps(X, -1), ValueError, r"gave y the shape \[-4, 2\]"),
        (lambda ops: ops.weigh(X, W, offsets=1), TypeError, r"must be list\[float\]"),
        (lambda ops: ops.custom_add(X, Y[:2]), ValueError, "differ in their rows|shape of x"),
    ],
)
def test_bad_calls(ops, call, error, message):
    with pytest.raises(error, match=message):
        call(ops)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("standard", "bad_exception"),
        ("number", "not a std::exception"),
        ("long", "the end$"),
        ("name", "no argument named z"),
        ("absent", "y was not given"),
        ("role", "x is an input, not an output"),
        ("dtype", "x holds float64, not int32"),
        ("axis", "no axis 2 among 2"),
    ],
)
def test_a_cpp_exception_becomes_a_python_one(how, message):
    with pytest.raises(ValueError, match=f"^custom.misbehave: .*{message}"):
        in_cpp().misbehave(X, how)


@pytest.mark.parametrize("wrap", [lambda program: program, static.CompiledProgram])
def test_an_exception_in_a_static_program(wrap):
    dpt.enable_static()
    out = in_cpp().misbehave(static.data("x", [-1, 2]), "", loudly=True)
    with pytest.raises(ValueError, match=r"^custom.misbehave: LOUDLY \(at .*test_calls.py:\d+\)$"):
        static.Executor().run(wrap(static.default_main_program()), {"x": X}, [out])


def test_shape_rules_can_refuse_and_are_checked_themselves():
    with pytest.raises(ValueError, match=r"custom.weigh: w must fit a row"):
        in_cpp().weigh(X, W[:1])
    with pytest.raises(ValueError, match=r"row-wise, but y is float64\[\(rows // 2\)\]"):
        in_cpp().halve_rows(X)


def test_a_gradient_that_is_not_declared_is_an_error():
    x = dpt.to_tensor(X, stop_gradient=False)
    with pytest.raises(RuntimeError, match="misbehave declares no backward"):
        in_cpp().misbehave(x, "").backward()
    (first,) = dpt.grad(in_cpp().relu2(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="relu2 has no gradient itself"):
        first.backward()


@pytest.mark.parametrize(
    ("signature", "options", "message"),
    [
        ("x -> y", {}, "cannot read the signature"),
        ("(x)", {}, "outputs must follow"),
        ("(x) -> x", {}, "used twice"),
        ("(*x) -> y", {}, "not supported"),
        ("(x, slope=0.1) -> y", {}, "slope needs an attribute's type"),
        ("(x, n: int = 0.5) -> y", {}, "n must be int"),
        ("(x, n: dict) -> y", {}, "dict is not one of"),
        ("(x) -> y", {"whole": "x"}, "only for an op that is row_wise"),
        ("(x) -> y", {"summed": "x", "row_wise": True}, r"choose from \['y'\]"),
    ],
)
def test_bad_declarations(signature, options, message):
    with pytest.raises(ValueError, match=message):
        dpt.cpp_extension.python_op(signature, name="bad", **options)(lambda xp, x: x)


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda xp, x: x[0], ValueError, r"gave \[2\] for y, whose shape must be \[5, 2\]"),
        (lambda xp, x: x * 1j, ValueError, "gave complex128 for y, which is float64"),
        (lambda xp, x: None, ValueError, "gave None for y"),
        (lambda xp, x: x.fill(0), ValueError, "read-only"),
        (lambda xp, x: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_faulty_python_kernels(forward, error, message):
    with pytest.raises(error, match=message):
        dpt.cpp_extension.python_op("(x) -> y", name="faulty")(forward)(X)


def test_an_op_cannot_overwrite_its_steps_memory_with_another_step():
    double = dpt.data_parallel(lambda x: x * 2)

    @dpt.cpp_extension.python_op("(x) -> y")
    def nesting(xp, x):
        return double(x).numpy()

    x = np.ones(3, "float32")
    with pytest.raises(Exception, match="cannot run a step or a predictor"):
        dpt.data_parallel(nesting)(x)
    assert nesting(x).tolist() == [2, 2, 2]


def test_a_python_kernels_fractions_are_not_cut_off():
    half = dpt.cpp_extension.python_op("(x) -> y", name="half")(lambda xp, x: x / 2)
    with pytest.raises(ValueError, match=r"gave float64 for y, which is int64.*`infer` sets"):
        half(np.array([1, 3]))


@pytest.mark.parametrize(
    ("role", "function", "expected"),
    [
        ("forward", lambda x, w: x, "xp, x, w"),
        ("forward", lambda xp, w, x: x, "xp, x, w"),
        ("backward", lambda xp, x, w, dy: dy, "xp, x, w, y, dy"),
        ("backward", lambda xp, x, w, dy, y: dy, "xp, x, w, y, dy"),
        ("infer", lambda xp, x, w: x, "x, w"),
    ],
)
def test_python_functions_must_take_what_they_will_be_given(role, function, expected):
    functions = {"forward": lambda xp, *x: x[0], role: function}
    forward = functions.pop("forward")
    with pytest.raises(TypeError, match=rf"{role} is called with \({expected}\), in that order"):
        dpt.cpp_extension.python_op("(x, w) -> y", name="mixed", **functions)(forward)


def test_a_saved_model_keeps_its_ops_and_their_checks(ops, tmp_path):
    dpt.enable_static()
    x, w = static.data("x", [-1, 2], "float64"), static.data("w", [2], "float64")
    y = ops.weigh(ops.custom_add(ops.picky(x), None), w, 0.5, [1])[0]
    for op in (ops.weigh, ops.custom_add, ops.picky):  # both languages use these names
        REGISTRY[f"custom.{op.__name__}"] = op._definition._forward
    static.save_inference_model(tmp_path / "model", [x, w], [y], static.Executor())
    predictor = dpt.inference.create_predictor(dpt.inference.Config(tmp_path / "model"))
    np.testing.assert_allclose(predictor.run([X, W])[0], X * W + 1)
    with pytest.raises(ValueError, match="unlucky"):
        predictor.run([np.full((3, 2), 13.0), W])


def test_errors_about_a_saved_model_name_the_users_op(tmp_path):
    layer = dpt.nn.Layer()
    layer.forward = dpt.cpp_extension.python_op("(x) -> y", name="mine")(lambda xp, x: x)
    dpt.jit.save(layer, tmp_path / "model", [X])
    with pytest.raises(ValueError, match=r"The ops \['custom.mine'\] have no ONNX form"):
        dpt.onnx.convert(tmp_path / "model", tmp_path / "model")
    script = "import sys, dpt; dpt.inference.create_predictor(dpt.inference.Config(sys.argv[1]))"
    command = [sys.executable, "-c", script, tmp_path / "model"]
    fresh = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert "the op 'custom.mine' is not registered" in fresh.stderr


def test_a_saved_model_refuses_an_op_whose_signature_has_changed(tmp_path):
    python_op = dpt.cpp_extension.python_op
    dpt.enable_static()
    x = static.data("x", [-1, 2])
    y = python_op("(x, n: int = 1) -> y", name="shift")(lambda xp, x, n: x + n)(x)
    static.save_inference_model(tmp_path / "model", [x], [y], static.Executor())
    python_op("(x, n: list[int] = []) -> y", name="shift")(lambda xp, x, n: x + sum(n))
    with pytest.raises(ValueError, match=r"custom.shift: its arguments do not fit the signature"):
        static.load_inference_model(tmp_path / "model", static.Executor())
