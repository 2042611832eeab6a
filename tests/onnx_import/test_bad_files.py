"""A model is data. Whatever a file holds, it loads and runs or gets an error that says why."""

import os
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import AttributeProto, helper, numpy_helper

import dpt
from dpt.inference import ModelError
from dpt.onnx.importing.converters import CONVERTERS
from dpt.ops.checks import DataError
from tests.onnx_import.graphs import MODELS, build, encoder, load, tokens
from tests.plans import plan_of

X = np.ones((2, 3), "float32")


def dense(body="y = MatMul(x, w)", opset=17, **weights):
    return build(f"g (float[N, 3] x) => (float[] y) {{ {body} }}", opset, **{"w": [3, 2]} | weights)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dense("a = Det(x)  y = com.acme.Fused(a)"), r"\['Det', 'com.acme.Fused'\], which dpt"),
        (dense("y = Relu<slope=2>(x)"), "Relu node 'y' has the unknown attribute 'slope'"),
        (dense("y = Elu<alpha=[1, 2]>(x)"), "attribute 'alpha' of type FLOAT"),
        (dense("y = Concat(x, x)"), "lacks its attribute 'axis'"),
        (dense("y = MaxPool<kernel_shape=[1], storage_order=1>(x)"), "storage_order=1, which"),
        (dense("y = MatMul(x, gone)"), "needs 'gone', which is missing"),
        (dense("y = MatMul(x)"), "has 1 inputs"),
        (dense("y = Relu(x)  y = Neg(x)"), "defines 'y' twice"),
        (dense("y = Cast<to=8>(x)"), "no tensors of the type STRING"),
        (dense("y = Gelu(x)"), "an operator that opset 17 lacks"),
        (dense("y = Add(x, x)", opset=6), "before opset 7"),
        (dense(opset=99), "has opset 99"),
        (
            build("g (float[N, C] x) => (float[] y) { y = MatMul(x, w) }", w=[4, 2]),
            r"cannot run on 'x' \(float32\[2, 3\]\), 'w' \(float32\[4, 2\]\)",
        ),
        (dense("y = Expand(x, s)", s=[2**40, 2, 3] * np.ones(3, int)), "memory_limit leaves"),
        (dense("y = ConstantOfShape(s)", s=np.array([2**20, 2**20])), "memory_limit leaves"),
    ],
)
def test_the_error_names_the_cause(model, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(model, tmp_path)(X)


def test_weights_must_fill_their_shapes_and_fit_the_limit(tmp_path):
    for dims, message in [
        ([3, 3], r"'w' cannot be read: its shape \[3, 3\] needs 36 bytes, but it has 24"),
        ([-3, -2], "is no shape"),
        ([2**30, 2**30], "memory_limit is 8,589,934,592"),
    ]:
        (model := dense()).graph.initializer[0].dims[:] = dims
        with pytest.raises(ModelError, match=message):
            load(model, tmp_path)
    with pytest.raises(ModelError, match="With 'w' the weights would take 24 bytes"):
        load(dense(), tmp_path, memory_limit=20)


@pytest.mark.parametrize(
    ("name", "weight", "shape"),
    [
        ("encoder", "matrix", [7, 8]),
        ("encoder", "norm.weight", [7]),
        ("encoder", "query.bias", [7]),
        ("vision", "conv.weight", [4, 3, 3, 3]),
        ("vision", "bn.mean", [5]),
        ("vision", "up.weight", [3, 2, 3, 3]),
        ("recurrent", "gr", [1, 12, 5]),
    ],
)
def test_a_weight_that_misfits_its_node_is_refused_at_loading(name, weight, shape, tmp_path):
    model = MODELS[name][0]()
    (tensor,) = (x for x in model.graph.initializer if x.name == weight)
    tensor.CopyFrom(numpy_helper.from_array(np.ones(shape, "float32"), weight))
    with pytest.raises(ModelError, match=rf"node .* cannot run on .*'{weight}' \(float32"):
        load(model, tmp_path)


@pytest.mark.parametrize(
    ("sizes", "node"),
    [
        ("N, 2, H, W", 'Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)'),
        ("N, 2, H, W", "Conv(x, x)"),
        ("N, C, 4, 4", "InstanceNormalization(x, scale, scale)"),
    ],
)
def test_a_weight_is_not_blamed_for_a_size_that_is_free(sizes, node, tmp_path):
    text = f"g (float[{sizes}] x) => (float[] y) {{ y = {node} }}"
    layer = load(build(text, w=[2, 2, 3, 3], scale=[2]), tmp_path)
    assert layer(dpt.ones([1, 2, 4, 4])).ndim == 4


@pytest.mark.parametrize(
    "body",
    [
        "y = ConstantOfShape(size)",
        """y = Loop(turns, , x) <body = turn (int64 i, bool go, float[] a)
            => (bool on, float[] b) { on = Identity(go)  b = Neg(a) }>""",
    ],
)
def test_loading_makes_no_large_constant_and_unrolls_no_loop(body, tmp_path):
    model = dense(body, size=np.array([2**24]), turns=np.array(10_000))
    load(dense(), tmp_path)  # what the first load imports is not to count
    tracemalloc.start()
    try:
        load(model, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_the_limit_counts_the_values_that_are_alive_together(tmp_path):
    chain = "a = Neg(x)  b = Neg(a)  c = Neg(b)  "
    assert load(dense(chain + "y = Neg(c)"), tmp_path, memory_limit=50)(X).shape == [2, 3]
    with pytest.raises(ModelError, match=r"Neg node 'c'.* memory_limit leaves 2"):
        load(dense(chain + "y = Sum(a, b, c)"), tmp_path, memory_limit=50)(X)


def test_a_function_that_calls_itself_is_refused(tmp_path):
    text = """g (float[N] x) => (float[N] y) { y = local.f(x) }
    <domain: "local", opset_import: ["": 17]> f (x) => (y) { a = local.f(x)  y = local.f(a) }"""
    with pytest.raises(ModelError, match="may nest 16 deep"):
        load(build(text), tmp_path)


def test_a_file_is_refused_wherever_it_is_cut(tmp_path):
    content, path = dense().SerializeToString(), tmp_path / "cut.onnx"
    last_opset = len(helper.make_opsetid("local", 1).SerializeToString()) + 2
    for length in set(range(len(content))) - {len(content) - last_opset}:  # that cut loses nothing
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match="is truncated or damaged"):
            dpt.onnx.load(path)


def external(location, **entries):
    weight = (model := dense()).graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    return model


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    content = np.arange(8, dtype="float32").tobytes()
    for path in folder / "data", tmp_path / "secret":
        path.write_bytes(content)
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    assert load(external("data", offset=8), folder).w.weight.tolist() == [[2, 3], [4, 5], [6, 7]]
    for location in "../secret", tmp_path / "secret", "link", "up/secret":
        with pytest.raises(ModelError, match="lies outside the model's folder"):
            load(external(location), folder)
    for model, message in [
        (external("gone"), "'gone' is missing"),
        (external("pipe"), "no plain file"),
        (external("data", offset=12), "'data' is truncated"),
        (external("data", length=32), "needs 24 bytes"),
    ]:
        with pytest.raises(ModelError, match=message):
            load(model, folder)


def test_external_data_is_found_in_a_cache_of_blobs(tmp_path):
    for name in "blobs", "snapshot":
        (tmp_path / name).mkdir()
    for name, content in [("m.onnx", external("data").SerializeToString()), ("data", bytes(24))]:
        (tmp_path / "blobs" / name[0]).write_bytes(content)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name[0]}")
    assert not dpt.onnx.load(tmp_path / "snapshot/m.onnx")(X).any()


def test_names_hide_no_attribute_and_reach_no_source(tmp_path):
    hostile = [
        "forward",
        "__class__.x",
        "training",
        '*/ MARK("%s{0}"); /*',
        "_model",
        "a.b",
        "a",
        "/",
    ]
    model, inputs = encoder(), tokens()
    plain = load(model, tmp_path)
    renamed = dict(zip((x.name for x in model.graph.initializer), hostile, strict=False))
    for tensor in model.graph.initializer:
        tensor.name = renamed.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.name, node.input[:] = "MARK\n#error/x", [renamed.get(x, x) for x in node.input]
    layer = load(model, tmp_path)
    assert len(layer.parameters()) == len(plain.parameters()) and layer.training is True
    assert all(word.isidentifier() for key in layer.state_dict() for word in key.split("."))
    step = dpt.data_parallel(lambda ids, mask: layer(ids, mask))
    assert_allclose(step(*inputs), plain(*inputs), rtol=1e-4, atol=1e-5)
    assert "MARK" not in str(plan_of(step).program)  # from which all source is generated


NUMBERS = [0, 1, -1, 2, 3, -7, 1000, 2**20, 2**31, -(2**31), 2**62, -(2**63)]


def mutate(model, draw):
    graph, number = model.graph, draw.choice(NUMBERS)
    node, tensor = draw.choice(graph.node), draw.choice(graph.initializer)
    names = ["", *(x.name for x in graph.initializer), *(y for x in graph.node for y in x.input)]
    attributes = [x for node in graph.node for x in node.attribute]
    match draw.randrange(10):
        case 0:
            node.op_type = draw.choice(sorted(CONVERTERS))
        case 1 | 2 if node.input:
            node.input[draw.randrange(len(node.input))] = draw.choice(names)
        case 3:
            draw.choice([node.input, node.output]).append(draw.choice(names))
        case 4:
            shape = [draw.choice([0, 1, 2, 3, 8]) for _ in range(draw.randrange(4))]
            array = np.full(shape, number).astype(draw.choice(["f4", "f8", "i8", "i4", "?"]))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        case 5:
            tensor.dims.append(number)
        case 6:
            model.opset_import[0].version = draw.randrange(32)
        case 7:
            content = bytearray(model.SerializeToString())
            content[draw.randrange(len(content))] = draw.randrange(256)
            return content
        case _:
            attribute = draw.choice(attributes)
            if attribute.ints:
                attribute.ints[draw.randrange(len(attribute.ints))] = number
            attribute.i, attribute.f, attribute.s = number, number, b"%n"
            if draw.random() < 0.1:
                attribute.type = draw.choice(AttributeProto.AttributeType.values())
    return model.SerializeToString()


@pytest.mark.filterwarnings("ignore:dpt takes .* for constants")
@pytest.mark.parametrize("count", [60, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_mutated_graphs_run_or_are_refused_within_the_limit(name, count, tmp_path):
    (make, draw_inputs), path, ran = MODELS[name], tmp_path / "mutant.onnx", 0
    original, inputs = make().SerializeToString(), draw_inputs(2, 3)
    load(make(), tmp_path)(*inputs)  # what the first run imports is not to count
    tracemalloc.start()
    try:
        for seed in range(count):
            path.write_bytes(mutate(onnx.ModelProto.FromString(original), random.Random(seed)))
            try:
                dpt.onnx.load(path, memory_limit=2**20)(*inputs)
                ran += 1
            except (ModelError, DataError):
                pass
            except (TypeError, ValueError) as error:
                assert str(error).startswith(("The input", "The model takes")), seed
            assert tracemalloc.get_traced_memory()[1] < 2**25, seed
    finally:
        tracemalloc.stop()
    assert 0 < ran < count
