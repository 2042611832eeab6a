"""Whole models: their results, weights and gradients, and all that dpt does with a layer."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt import nn
from dpt.inference import ModelError
from dpt.static import InputSpec
from tests import jobs
from tests.onnx_import.graphs import MODELS, build, encoder, load, run_in_onnxruntime, tokens

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def names(pairs):
    return sorted(name for name, _ in pairs)


@pytest.mark.parametrize("name", MODELS)
def test_results_are_onnxruntimes_at_any_size_also_once_exported_again(name, tmp_path):
    make, draw = MODELS[name]
    layer = load(proto := make(), tmp_path)
    specs = [
        InputSpec([dim.dim_value or -1 for dim in info.type.tensor_type.shape.dim], x.dtype.name)
        for info, x in zip(proto.graph.input, draw(), strict=True)
    ]
    dpt.onnx.export(layer, tmp_path / "again", specs)
    again = dpt.onnx.load(tmp_path / "again.onnx")
    for inputs in draw(), draw(1, 9), draw(3, 3):
        (expected,) = run_in_onnxruntime(proto, *inputs)
        assert_allclose(layer(*inputs), expected, **CLOSE)
        assert_allclose(run_in_onnxruntime(tmp_path / "again.onnx", *inputs)[0], expected, **CLOSE)
        assert_allclose(again(*inputs), expected, **CLOSE)
    assert sum(x.size for x in again.parameters()) == sum(x.size for x in layer.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_the_finite_differences(name, tmp_path):
    make, draw = MODELS[name]
    layer, inputs = load(make(), tmp_path).astype("float64"), draw()
    layer(*inputs).sin().sum().backward()
    for path, weight in layer.named_parameters():
        start, direction = weight.numpy(), np.random.default_rng(0).normal(size=weight.shape)
        losses = []
        for step in 1e-6, -1e-6, 0:
            weight.set_value(start + step * direction)
            losses.append(layer(*inputs).sin().sum().item())
        slope = (weight.grad.numpy() * direction).sum()
        assert_allclose(slope, (losses[0] - losses[1]) / 2e-6, rtol=1e-5, err_msg=path)


def test_weights_are_parameters_and_constants_are_not(tmp_path):
    layer = load(encoder(), tmp_path)
    assert names(layer.named_parameters()) == [
        *("embed.weight", "norm.bias", "norm.weight", "out.bias", "out.weight", "places.weight"),
        *("query.bias", "query.weight"),
    ]
    assert type(layer.query) is type(layer.out) is nn.Linear
    ops = Counter(node.op for node in layer._model.graph.nodes)
    assert (ops["LayerNormalization"], ops["Gelu"], ops["Erf"], ops["Sqrt"]) == (1, 1, 0, 0)

    layer = load(MODELS["vision"][0](), tmp_path)
    assert names(layer.named_buffers()) == ["bn.mean", "bn.variance"]
    assert len(layer.parameters()) == 7 and len(layer.state_dict()) == 9


def test_equal_tensors_that_pytorch_merged_are_separate_again(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y) {
        second = Identity(first)
        a = BatchNormalization(x, first, zeros, zeros, first)  y = Mul(a, second)
    }"""
    weights = {"first": np.ones(2, "float32"), "zeros": np.zeros(2, "float32")}
    layer = load(build(text, producer="pytorch", **weights), tmp_path)
    assert names(layer.named_parameters()) == ["first", "second", "zeros"]
    assert len(layer.buffers()) == 2
    assert names(load(build(text, **weights), tmp_path).named_parameters()) == ["first", "zeros"]


def test_a_matrix_that_is_used_twice_is_one_layer_and_a_scalar_trains_on_request(tmp_path):
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        a = Gemm(x, w, b)  c = MatMul(a, w)  y = Mul(c, temperature)
    }"""
    proto = build(text, w=[3, 3], b=[3], temperature=np.float32(2))
    with pytest.warns(UserWarning, match="temperature.* for constants") as caught:
        layer, x = load(proto, tmp_path), np.ones((2, 3), "float32")
        load(proto, tmp_path, also_train=["temperature"])
    assert len(caught) == 1
    assert names(layer.named_parameters()) == ["b", "w.weight"]
    assert_allclose(layer(x), run_in_onnxruntime(proto, x)[0], **CLOSE)
    layer = load(proto, tmp_path, also_train=["temperature"])
    layer(x).sum().backward()
    assert_allclose(layer.temperature.grad, layer(x).sum() / 2, **CLOSE)
    with pytest.raises(ModelError, match="also_train names 'heat'"):
        load(proto, tmp_path, also_train=["heat"])


def test_inputs_go_by_position_or_by_name(tmp_path):
    layer, (ids, mask) = load(encoder(), tmp_path), tokens()
    assert (layer.input_names, layer.output_names) == (["ids", "mask"], ["logits"])
    assert_allclose(layer(mask=mask, ids=ids), layer(ids, mask=mask))
    for inputs, named in [((ids,), {}), ((ids, mask), {"ids": ids}), ((ids,), {"masks": mask})]:
        with pytest.raises(TypeError, match=r"takes the inputs \['ids', 'mask'\]"):
            layer(*inputs, **named)
    with pytest.raises(ValueError, match=r"'ids' must be int64\[-1, -1\], but is float64"):
        layer(ids * 1.0, mask)
    with pytest.raises(IndexError, match="Index 11 is outside"):
        layer(ids * 0 + 11, mask)
    fixed = load(build("g (float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }"), tmp_path)
    with pytest.raises(ValueError, match="free batch axis"):
        fixed(np.ones((3, 2)))


def test_it_is_copied_saved_and_restored(tmp_path):
    layer, inputs = load(encoder(), tmp_path), tokens()
    before = layer(*inputs).numpy()
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), load(encoder(), tmp_path)
    for weight in layer.parameters():
        weight.set_value(weight * 0.5)
    dpt.save(layer.state_dict(), tmp_path / "tuned")
    for other in copies:
        assert_allclose(other(*inputs), before)
        assert other.set_state_dict(dpt.load(tmp_path / "tuned")) == ([], [])
        assert_allclose(other(*inputs), layer(*inputs))


def test_lora_adapts_its_linear_layers_and_a_step_sees_what_changes(tmp_path):
    layer, inputs = dpt.models.add_lora(load(encoder(), tmp_path), 2, targets=["query"]), tokens()
    assert [x.shape for x in layer.parameters() if x.trainable] == [[8, 2], [2, 8]]
    layer.query.lora.up.set_value(np.ones((2, 8)))
    step = dpt.data_parallel(lambda ids, mask: layer(ids, mask))
    assert_allclose(first := step(*inputs), layer(*inputs), **CLOSE)
    layer.query.lora.alpha = 1
    assert_allclose(second := step(*inputs), layer(*inputs), **CLOSE)
    assert not np.allclose(first, second, atol=1e-2)
    assert_allclose(dpt.models.merge_lora(layer)(*inputs), second, **CLOSE)


def test_dropout_and_batch_norm_train_only_if_exported_so(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y, float[N, 2] z) {
        ratio = Constant<value_float=0.5>()  on = Constant<value=bool {1}>()
        y = Dropout(x, ratio, on)
        z, m, v = BatchNormalization<training_mode=1>(x, scale, bias, mean, variance)
    }"""
    statistics = {"mean": np.zeros(2, "float32"), "variance": np.ones(2, "float32")}
    layer = load(build(text, scale=[2], bias=[2], **statistics), tmp_path)
    x = np.full((50, 2), 3, "float32")
    assert set(layer(x)[0].numpy().flat) == {0, 6}
    assert_allclose(layer.eval()(x)[0], x)
    assert_allclose(layer.mean, [0.3, 0.3], **CLOSE)


def test_functions_branches_and_loops(tmp_path):
    text = """g (float[N, 2] x, bool flag) => (float[N, 2] y) {
        a = local.twice<slope=0.5>(x, w)  turns = Constant<value_int=3>()
        b = Loop<body = turn (int64 i, bool on, float[N, 2] h) => (bool still, float[N, 2] next) {
            still = Identity(on)  next = local.twice<slope=0.1>(h, w)
        }>(turns, , a)
        y = If<then_branch = t () => (float[N, 2] c) { c = Neg(b) },
               else_branch = e () => (float[N, 2] c) { c = Mul(b, x) }>(flag)
    }
    <domain: "local", opset_import: ["": 17]>
    twice <slope> (x, w) => (y) { a = MatMul(x, w)  y = LeakyRelu<alpha: float = @slope>(a) }"""
    layer, x = load(proto := build(text, w=[2, 2]), tmp_path), np.float32([[1, -2], [3, 4]])
    assert names(layer.named_parameters()) == ["w.weight"]
    for flag in np.array(True), np.array(False):
        assert_allclose(layer(x, flag), run_in_onnxruntime(proto, x, flag)[0], **CLOSE)
    with pytest.raises(ModelError, match=r"If node 'y'.* depends on a tensor's elements"):
        dpt.data_parallel(lambda x, flag: layer(x, flag))(x, dpt.to_tensor(True))


@pytest.mark.slow
def test_workers_train_it_as_one_does_with_no_gather(tmp_path):
    job = jobs.run(["tests/onnx_import/training_job.py", tmp_path], 2, cwd=jobs.ROOT)
    assert all(f"{name} agrees" in job.stdout for name in MODELS)
