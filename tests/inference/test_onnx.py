"""Exported models are checked by ONNX, and run by ONNX Runtime."""

import sys

import numpy as np
import onnx
import pytest

import dpt
from dpt import nn, static
from dpt.inference import ModelError
from dpt.nn import functional as F
from dpt.static import InputSpec
from dpt.tensor.dispatch import apply_all
from tests.inference.models import MODELS, Attention, BagOfWords, assert_match, eager_outputs
from tests.inference.onnx_runs import EXPORTED_OPS, runner
from tests.ops.checkers import draw


def check(forward, arrays, prefix, varying=False):
    layer = nn.Layer()
    layer.forward = forward
    spec = [InputSpec([None] * x.ndim, x.dtype) if varying else x for x in arrays]
    dpt.onnx.export(layer, prefix, spec)
    assert_match(runner(prefix)(arrays), eager_outputs(layer, arrays))


@pytest.mark.parametrize("op", EXPORTED_OPS, ids=repr)
def test_each_form_matches_its_kernel(op, prefix):
    assert op.samples
    for sample in op.samples:
        arrays = draw(sample, "float32")
        check(lambda *xs, attrs=sample.attrs: apply_all(op, *xs, **attrs), arrays, prefix)


@pytest.mark.parametrize("model", MODELS)
def test_models_match_at_any_size(model, prefix):
    layer = model()
    dpt.onnx.export(layer, prefix, model.spec)
    assert layer.training
    run = runner(prefix)
    for rows in (1, 7, 64):
        assert_match(run(model.inputs(rows)), eager_outputs(layer, model.inputs(rows)))


def overwritten(x, y):
    x = x.clone()
    x[[0, 2, 0], 1] = y[:3, 0]
    return x


EDGES = {
    "division": lambda x, y: [x // y, x % y, x.astype("int64") // -2, x.astype("int32") % -3],
    "slices": lambda x, y: [x[::-1], x[9:], x[:-9:-3], x[3:1], x[1:3:-1], x[-2:, 1::2], x[-1]],
    "masks": lambda x, y: [dpt.where(x > 0, y > 0, x < y), (x > y).any(0), x.isfinite()],
    "numbers": lambda x, y: [x.sum().max(), x.sum().sum(), x.mean().T, x.var(0), x],
    "activations": lambda x, y: [f(x) for f in (F.elu, F.softplus, F.log_softmax, F.hardswish)],
    "assignment": overwritten,
}


@pytest.mark.parametrize("forward", EDGES.values(), ids=EDGES)
def test_edges_with_sizes_that_vary(forward, prefix):
    x = np.arange(-6, 6, dtype="float32").reshape(4, 3)
    check(forward, [x, np.float32([[0.1, -2, 1.5]] * 4)], prefix, varying=True)


def test_a_saved_program_converts_with_its_names(prefix, tmp_path):
    dpt.enable_static()
    x = static.data("v0", [-1, 3])
    y = static.nn.fc(x, 2, activation="tanh")
    executor = static.Executor()
    executor.run(static.default_startup_program())
    static.save_inference_model(prefix, [x], [y, x], executor)
    dpt.onnx.convert(prefix, tmp_path / "converted.onnx")
    graph = onnx.load(tmp_path / "converted.onnx").graph
    assert [info.name for info in (*graph.input, *graph.output)] == ["v0", y.name, "v0.output"]
    rows = np.eye(3, dtype="float32")
    assert_match(runner(tmp_path / "converted")([rows]), executor.run(None, {x: rows}, [y, x]))


def test_an_id_outside_the_table_is_still_an_error(prefix):
    dpt.onnx.export(Attention(), prefix, Attention.spec)
    with pytest.raises(Exception, match="out of data bounds"):
        runner(prefix)([np.array([[1, 11]])])


def test_what_cannot_be_exported_is_named(prefix, monkeypatch):
    with pytest.raises(ModelError, match=r"\['pool_max'\] have no ONNX form"):
        dpt.onnx.export(BagOfWords(["max"]), prefix, BagOfWords.spec)
    with pytest.raises(ValueError, match="opset 17 only, not 9"):
        dpt.onnx.export(Attention(), prefix, Attention.spec, 9)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"dpt-toolkit\[onnx\]"):
        dpt.onnx.export(Attention(), prefix, Attention.spec)
    assert not prefix.parent.exists()
