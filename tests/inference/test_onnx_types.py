"""Every op's ONNX form at every type, and at the ends of each type's range."""

import dataclasses

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import dpt
from dpt.inference import ModelError
from dpt.ir.op import REGISTRY
from dpt.nn import functional as F
from dpt.tensor.dispatch import apply, apply_all
from tests.inference.onnx_runs import EXPORTED_OPS, exported
from tests.ops.checkers import draw

FLOATS = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-5, "float64": 1e-12}
INTEGERS = ["bool", "uint8", "int8", "int16", "int32", "int64"]
# The functions that users call convert their arguments for these.
ON_FLOATS = {
    *("log2", "log10", "sinh", "cosh", "asin", "acos", "asinh", "acosh", "atan2"),
    *("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil"),
    *("divide", "pow", "relu", "sigmoid", "mixed_matmul", "convolution", "window_max"),
    *("window_sum", "attention", "attention_gradient", "row_norm", "row_norm_gradient"),
    *("convolution_to_images", "unfold", "fold", "resample", "cos_of_turns", "prod"),
}
ON_NUMBERS = {"subtract", "negative", "sign", "floor_divide", "remainder", "integer_pow"}
NOT_IN_THE_RUNTIME = {
    "erf": "float64",
    "convolution": "float64",
    "convolution_to_images": "float64",
}
NOT_IN_THE_RUNTIME |= dict.fromkeys(
    ["sinh", "cosh", "asin", "acos", "asinh", "acosh", "atan2"], "float64"
)
ON_INTEGERS = {"integer_pow", "bitwise_and"}


def types_of(op):
    integers = [] if op.name in ON_FLOATS else INTEGERS[op.name in ON_NUMBERS :]
    floats = [] if op.name in ON_INTEGERS else FLOATS
    return [dtype for dtype in (*integers, *floats) if dtype != NOT_IN_THE_RUNTIME.get(op.name)]


def is_typed(op, kind):
    return kind.kind is float or op.name in ON_INTEGERS


def elements(op, array, position, dtype, random):
    """A third of the floats are special. Integers lie near zero and near their limits."""
    if op.name == "require":
        return array
    if dtype in FLOATS:
        special = [np.inf, -np.inf, 0] + [np.nan] * (op.name != "window_max")
        is_special = random.random(array.shape) < 1 / 3
        return np.where(is_special, random.choice(special, array.shape), array)
    if dtype == "bool":
        return np.asarray(array > 0)
    limits = np.iinfo(dtype)
    pool = np.array([0, 1, 2, 7, -1, -5, limits.min, limits.max, limits.max // 3]).astype(dtype)
    pool = pool[pool >= 0] if op.name == "integer_pow" and position else pool
    return np.asarray(random.choice(pool, array.shape))


@pytest.mark.slow
@pytest.mark.parametrize("op", EXPORTED_OPS, ids=repr)
def test_each_form_matches_its_kernel_at_every_type(op, prefix):
    """NumPy cannot hand bfloat16 to the runtime, so floats are rounded inside the model."""
    random = np.random.default_rng(0)
    cases = [(sample, dtype) for dtype in types_of(op) for sample in op.samples]
    arrays = [
        elements(op, x, position, dtype, random) if is_typed(op, kind) else x
        for sample, dtype in cases
        for position, (x, kind) in enumerate(zip(draw(sample), sample.inputs, strict=True))
    ]
    dtypes = []

    def forward(*inputs):
        given, results = iter(inputs), []
        for sample, dtype in cases:
            xs = [
                next(given).astype(dtype) if is_typed(op, k) else next(given) for k in sample.inputs
            ]
            results += (ys := apply_all(op, *xs, **sample.attrs))
            dtypes.extend([dtype] * len(ys))
        return [y.astype("float32") if y.dtype.name == "bfloat16" else y for y in results]

    found, expected = (
        exported(forward, arrays, prefix)(arrays),
        forward(*map(dpt.to_tensor, arrays)),
    )
    for ours, truth, dtype in zip(found, expected, dtypes[: len(found)], strict=True):
        if ours.dtype.kind == "f" and dtype in FLOATS:
            assert_allclose(ours, truth.numpy(), *[FLOATS[dtype]] * 2, err_msg=dtype, strict=True)
        else:
            assert_array_equal(ours, truth.numpy(), dtype, strict=True)


@pytest.mark.parametrize(("name", "dtype"), NOT_IN_THE_RUNTIME.items())
def test_what_the_runtime_lacks_is_right_in_the_reference_evaluator(name, dtype, prefix):
    op, layer = REGISTRY[name], dpt.nn.Layer()
    layer.forward = lambda *xs: apply(op, *xs, **op.samples[0].attrs)
    dpt.onnx.export(layer, prefix, arrays := draw(op.samples[0], dtype))
    onnx.checker.check_model(f"{prefix}.onnx", full_check=True)
    evaluator = ReferenceEvaluator(f"{prefix}.onnx")
    (found,) = evaluator.run(None, dict(zip(evaluator.input_names, arrays, strict=True)))
    assert_allclose(found, layer(*map(dpt.to_tensor, arrays)).numpy(), 1e-6)  # its erf is float32


def test_max_pooling_under_auto_cast(prefix):
    convolve = dpt.nn.Conv2D(2, 3, 3)

    def forward(x):
        with dpt.amp.auto_cast(dtype="bfloat16"):
            return F.max_pool2d(convolve(x), 2).astype("float32")

    x = dpt.randn([2, 2, 6, 6]).numpy()
    assert_allclose(exported(forward, [x], prefix)([x])[0], forward(x).numpy(), 1e-2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_keep_their_digits_where_they_are_small(dtype, prefix):
    sizes = np.concatenate([np.geomspace(1e-30, 0.99, 300), np.linspace(1.5, 80, 300)])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    exact = x.astype(np.longdouble)
    softplus, sigmoid = np.logaddexp(exact, 0), 1 / (1 + np.exp(-exact))
    with np.errstate(invalid="ignore"):
        truths = {
            dpt.log1p: np.log1p(exact),
            dpt.expm1: np.expm1(exact),
            F.elu: np.where(x > 0, exact, np.expm1(exact)),
            F.softplus: np.where(x > 20, exact, softplus),
            F.log_sigmoid: -np.logaddexp(-exact, 0),
            F.sigmoid: sigmoid,
            F.silu: exact * sigmoid,
            F.mish: exact * np.tanh(softplus),
        }
    results = exported(lambda x: [f(x) for f in truths], [x], prefix)([x])
    for found, (f, truth) in zip(results, truths.items(), strict=True):
        assert_allclose(found, truth.astype(dtype), 8 * np.finfo(dtype).eps, err_msg=f.__name__)


def test_a_negative_power_of_an_integer_is_still_an_error(prefix):
    arrays = [np.array([2, 3]), np.array([1, -1])]
    with pytest.raises(Exception, match="out of data bounds"):
        exported(dpt.pow, arrays, prefix)(arrays)


def test_a_model_that_the_checker_rejects_is_not_written(prefix):
    op = dataclasses.replace(REGISTRY["negative"], name="only_for_floats", onnx="Exp")
    try:
        with pytest.raises(ModelError, match=r"ONNX cannot express .*Exp.*int32"):
            exported(lambda x: apply(op, x), [np.int32([1])], prefix)
    finally:
        del REGISTRY[op.name]
    assert not prefix.parent.exists()
