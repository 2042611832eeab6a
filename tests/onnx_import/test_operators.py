"""The cases that the `onnx` package generates for its operators. Each is right or refused."""

import importlib
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as generators

import dpt
from dpt.inference import ModelError
from tests.onnx_import.graphs import load

# Those whose converters have most of their own. Generating every case takes several seconds.
USUAL = """argmax batch_normalization cast clip conv convtranspose cumsum depthtospace div dropout
    expand gather gatherelements gathernd gemm gru layernormalization logsoftmax loop lstm mod
    onehot pad pow quantizelinear rangeop reducel2 reducemax reshape rotaryembedding scan
    scatterelements scatternd slice softmax split squeeze tile topk trilu unique"""
REFUSAL = re.compile(
    "dpt does not implement|dpt has no tensors of the type|is not among those implemented|"
    "dpt takes only tensors|runtimes disagree|seed cannot be followed|from opset 9 on"
)


def array_of(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def assert_as_expected(result, expected, case):
    if isinstance(expected, list):
        for pair in zip(result, expected, strict=True):
            assert_as_expected(*pair, case)
        return
    result, expected, rtol = np.asarray(result), np.asarray(array_of(expected)), case.rtol
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), case.name
    if expected.dtype.name == "bfloat16":  # as in ONNX's own runner
        result, expected, rtol = result.astype("f4"), expected.astype("f4"), max(rtol, 2**-6)
    np.testing.assert_allclose(result, expected, rtol, case.atol, err_msg=case.name)


def eagerly(case, inputs, folder):
    results = load(case.model, folder)(*inputs)
    return [results] if len(case.model.graph.output) == 1 else results


def with_a_free_axis(case, inputs, folder):
    """In a static program, whose first input has a symbol for a size. The others are stored."""
    if not (inputs and isinstance(inputs[0], np.ndarray) and inputs[0].shape[:1] > (1,)):
        return eagerly(case, inputs, folder)  # dpt never stretches a free size
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info, x in list(zip(model.graph.input, inputs, strict=True))[1:]:
        if isinstance(x, np.ndarray | np.generic):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), info.name))
    for dim in model.graph.input[0].type.tensor_type.shape.dim[:1]:
        dim.dim_param = "N"
    layer = load(model, folder)
    dpt.enable_static()
    try:
        with dpt.static.program_guard(program := dpt.static.Program(), dpt.static.Program()):
            results = layer(dpt.static.data("x", [-1, *inputs[0].shape[1:]], inputs[0].dtype))
        fetches = results if isinstance(results, list) else [results]
        arrays = dpt.static.Executor().run(program, {"x": inputs[0]}, fetches)
    finally:
        dpt.disable_static()
    return [arrays] if isinstance(results, list) and len(model.graph.output) == 1 else arrays


def count_right(cases, folder, run=eagerly, refusal=REFUSAL):
    right = 0
    for case in cases:
        ((inputs, expected),) = case.data_sets
        try:
            results = run(case, list(map(array_of, inputs)), folder)
        except ModelError as error:
            assert refusal.search(str(error)), f"{case.name}: {error}"
        else:
            assert_as_expected(results, list(expected), case)
            right += 1
    return right


def test_the_cases_of_the_main_operators(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        for name in USUAL.split():
            importlib.import_module(f"{generators.__name__}.{name}")
    cases = [case for case in generators._NodeTestCases if "expanded" not in case.name]
    assert count_right(cases, tmp_path) >= 300


@pytest.fixture(scope="module")
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return generators.collect_testcases()


@pytest.mark.slow
def test_every_case(all_cases, tmp_path):
    assert count_right(all_cases, tmp_path) >= 1700


@pytest.mark.slow
def test_every_case_with_a_free_axis(all_cases, tmp_path):
    refusal = re.compile(f"{REFUSAL.pattern}|before the program|until the program|cannot be traced")
    assert count_right(all_cases, tmp_path, with_a_free_axis, refusal) >= 1500
