"""Dropout's p, tile's repeats and concat's axis, computed at run time."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import inference, nn, static
from dpt.inference import ModelError
from dpt.ir.op import REGISTRY
from dpt.nn import functional as F
from dpt.tensor.dispatch import apply
from dpt.testing import check_grad, check_output
from tests import plans

X, Y = np.random.default_rng(0).normal(size=(2, 5, 2))
MODES = ["eager", "static", "any_batch", "step", "sharded"]


def int32(*numbers):
    return np.array(numbers, "int32")


def numpy_tile(x, repeats):
    return np.tile(x, [int(np.squeeze(n)) for n in repeats])


def gradient_check(function, inputs, **options):
    check_grad(function, inputs, dtypes=["float64"], modes=MODES, **options)


REPEATS = {
    "plain": [2, 3],
    "plain and fewer": [3],
    "plain and more": [2, 1, 2],
    "plain ones": [1, 1],
    "plain zero": [1, 0],
    "tensor": int32(3, 2, 1),
    "shorter tensor": int32(2),
    "zero": np.array([2, 0]),
    "list": [3, int32(2), int32(1)],
    "list that keeps the rows": [1, np.array(3)],
}


@pytest.mark.parametrize("repeats", REPEATS.values(), ids=REPEATS)
def test_tile(repeats):
    check_output(dpt.tile, [X, repeats], numpy_tile, dtypes=["float64"], modes=MODES)
    gradient_check(dpt.tile, [X, repeats])


@pytest.mark.parametrize("x", [np.array(True), np.arange(3), np.zeros((0, 2), "float16")])
def test_tile_of_other_types_and_shapes(x):
    for repeats in ([2, 3], int32(2, 3)):
        check_output(dpt.tile, [x, repeats], numpy_tile, dtypes=[None])


@pytest.mark.parametrize(
    ("parts", "axis"),
    [
        ([X, Y], int32(0)),
        ([X, Y, X], np.array(-1)),
        ([X, Y[:2]], int32(-2)),
        ([X[:, :1], Y], int32(1)),
    ],
)
def test_concat(parts, axis):
    def reference(parts, axis):
        return np.concatenate(parts, axis.item())

    check_output(dpt.concat, [parts, axis], reference, dtypes=["float64"], modes=MODES)
    gradient_check(dpt.concat, [parts, axis])


@pytest.mark.parametrize("p", [np.float32([0.4]), np.array(0.7)])
@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_dropout_gives_the_numbers_of_its_definition(p, mode):
    noise = dpt.rand(X.shape, "float32").numpy()
    dpt.seed(0)
    kept = X * (1 / (1 - p)) if mode == "upscale_in_train" else X
    options = {"attrs": {"mode": mode}, "modes": MODES, "dtypes": [None]}
    check_output(F.dropout, [X, p], np.where(noise >= p, kept, 0), rtol=0, atol=0, **options)
    check_grad(F.dropout, [X, p], [0], **options)


def trainer(decorate):
    dpt.seed(0)
    layer, bias = nn.Linear(2, 2), dpt.create_parameter([1], "float32")
    optimizer = dpt.optimizer.SGD(0.1, parameters=[*layer.parameters(), bias])

    def step(x, repeats, axis, p):
        hidden = F.dropout(layer(x), p)
        joined = dpt.concat([hidden, hidden * hidden], axis)
        tiled = dpt.tile(hidden, [1, repeats]) + bias
        (joined.tanh().mean() + tiled.mean()).backward()
        optimizer.step()
        optimizer.clear_grad()
        return joined, tiled

    return decorate(step), layer.weight


@pytest.fixture
def three_workers(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")


def test_one_trace_serves_all_values_and_bad_ones_change_nothing(three_workers):
    runs = []
    for decorate in (lambda step: step, dpt.data_parallel):
        (step, weight), seen = trainer(decorate), []
        for repeats, axis, p in [(2, 0, 0.5), (1, 1, 0.0), (40, -1, 0.2)]:
            seen += [*step(X, int32(repeats), int32(axis), p), weight.clone()]
        for repeats, axis, message in [(-3, 0, "negative, but is -3"), (2, 2, "Axis 2 is out of")]:
            with pytest.raises(ValueError, match=message):
                step(X, int32(repeats), int32(axis), 0.5)
        assert_array_equal(weight, seen[-1])
        dpt.seed(1)
        runs.append([*seen, *step(X, int32(3), int32(0), 0.5), weight])
    assert len(step._traces._by_age) == 1
    for eager, parallel in zip(*runs, strict=True):
        assert_allclose(parallel.numpy(), eager.numpy(), 1e-5, 1e-6, strict=True)


FROM_A_SUM = {
    "columns": lambda x, b, two: dpt.tile(x * x, [1, two]) + b,
    "rows": lambda x, b, two: dpt.tile(x * x, [two, 1]) + b,
    "axis": lambda x, b, two: dpt.concat([x * b, x], two - 1),
    "stretched": lambda x, b, two: dpt.tile(b, [two]) + x[:, :1] * b,
    "twice": lambda x, b, two: F.dropout(dpt.tile(dpt.tile(x * b, [1, two]), [two - 1, 2])),
}


@pytest.mark.parametrize("function", FROM_A_SUM.values(), ids=FROM_A_SUM)
def test_an_attribute_may_come_from_a_sum_over_the_workers(three_workers, function):
    def loss(x, b):
        return function(x, b, (x[:, 0] > -9).sum() - 3).mean()

    check_output(loss, [X, Y[0, :1]], dtypes=[None])
    check_grad(loss, [X, Y[0, :1]], dtypes=[None])


def test_sizes_that_do_not_fit_later_ops_change_nothing(three_workers):
    layer = nn.Linear(4, 3)
    optimizer = dpt.optimizer.SGD(0.1, parameters=layer.parameters())

    @dpt.data_parallel
    def step(x, n):
        layer(dpt.tile(x, [1, n])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    before = layer.weight.numpy()
    for n, message in [(1, "do not fit"), (3, "do not fit"), (-1, "negative")]:
        with pytest.raises(ValueError, match=message):
            step(X, int32(n))
    assert_array_equal(layer.weight, before)
    step(X, int32(2))
    assert_allclose(layer.weight, before - 0.1 * np.tile(X, 2).sum(0)[:, None], 1e-5, 1e-6)


def test_plain_numbers_stay_static_and_sharded(three_workers):
    step = dpt.data_parallel(lambda x: dpt.concat([dpt.tile(x, [1, 3]), x], 1).sum())
    assert_allclose(step(X), 4 * X.sum())
    assert "gather" not in step.explain()
    assert not any(x.is_dynamic or x.op.waits for x in plans.step_of(step).program)


BAD = {
    "negative": (lambda x, n: dpt.tile(x, n), int32(1, -1), "must not be negative, but is -1"),
    "unused": (lambda x, n: [dpt.tile(x, n), x][1], int32(-2), "but is -2"),
    "floats": (lambda x, n: dpt.tile(x, n), np.float32([2]), "must hold integers, not float32"),
    "matrix": (lambda x, n: dpt.tile(x, n), np.ones((2, 1), int), r"one axis.*\[2, 1\]"),
    "two in one": (lambda x, n: dpt.tile(x, [n]), int32(1, 2), "must be one number"),
    "plain": (lambda x, n: dpt.tile(x, [n, -4]), int32(1), "but is -4"),
    "axis": (lambda x, n: dpt.concat([x, x], n), int32(-3), "Axis -3 is out of range"),
    "misfit": (lambda x, n: dpt.concat([x, x[:2]], n), int32(1), "may differ only on axis 1"),
    "p": (F.dropout, np.float32([1.5]), "between 0 and 1, but is 1.5"),
    "two p": (F.dropout, np.float32([0.5, 0.5]), "must be one number"),
    "svd": (dpt.linalg.svd, np.array(True), "svd: full_matrices cannot be a tensor"),
    "any op": (lambda x, n: apply(REGISTRY["argmax"], x, axis=n), np.array(0), "axis cannot be a"),
}


@pytest.mark.parametrize(("function", "attribute", "message"), BAD.values(), ids=BAD)
def test_a_bad_value_is_refused_alike_in_all_modes(function, attribute, message):
    for mode in MODES:
        with pytest.raises((ValueError, TypeError), match=message):
            check_output(function, [X, attribute], X, modes=[mode])


def test_the_registry_says_which_attributes_accept_a_tensor():
    for pair in [("dropout", "dropout_prob"), ("tile", "repeat_times"), ("concat", "axis")]:
        assert dpt.attr_accepts_tensor(*pair) is True
    assert dpt.attr_accepts_tensor("svd", "full_matrices") is False
    with pytest.raises(ValueError, match=r"no attribute 'p'; its attributes are \['dropout_prob'"):
        dpt.attr_accepts_tensor("dropout", "p")
    with pytest.raises(ValueError, match="no op named 'tiles'"):
        dpt.attr_accepts_tensor("tiles", "axis")


def test_a_variable_as_a_plain_attribute_is_named():
    dpt.enable_static()
    x, n = static.data("x", [2, 3]), static.data("n", [1], "int64")
    with pytest.raises(TypeError, match=r"An axis must be an integer .* not a Tensor"):
        x.sum(axis=n)
    with pytest.raises(TypeError, match=r"A size must be an integer .* not a Tensor"):
        x.reshape([n, -1])


def operation_of(kind):
    (operation, *_) = [x for x in static.default_main_program().block(0).ops if x.type == kind]
    return operation


def train_and_export(prefix, x, feeds, out):
    """The trained program's result, and a predictor. `x` is computed, and becomes a feed."""
    dpt.optimizer.SGD().minimize(out.mean())
    executor = static.Executor()
    executor.run(static.default_startup_program())
    (trained,) = executor.run(feed=feeds, fetch_list=[out])
    block = static.default_main_program().block(0)
    static.save_inference_model(prefix, [x, *map(block.var, feeds)], [out], executor)
    return trained, inference.create_predictor(inference.Config(prefix))


@pytest.fixture
def features():
    """A random input, a layer's result on it, and that layer in NumPy."""
    dpt.enable_static()
    layer, x = nn.Linear(4, 10), dpt.randn([2, 3, 4])
    x.stop_gradient = False
    return x, layer(x), lambda array: array @ layer.weight.numpy() + layer.bias.numpy()


FED = np.random.default_rng(1).normal(size=(2, 3, 4)).astype("float32")


@pytest.mark.parametrize(
    ("mode", "factor"), [("upscale_in_train", 1), ("downscale_in_infer", 0.75)]
)
def test_dropout_in_a_program(tmp_path, features, mode, factor):
    x, hidden, linear = features
    p = dpt.full([1], 0.5) ** 2
    out = F.dropout(hidden, p, mode=mode)
    assert f"dropout_prob=Var[{p.name!r}]" in str(static.default_main_program())
    assert operation_of("dropout").all_attrs()["dropout_prob"].name == p.name
    trained, predictor = train_and_export(tmp_path / "model", x, {}, out)
    assert 0 < (trained == 0).mean() < 0.5
    assert_allclose(predictor.run([FED])[0], factor * linear(FED), 1e-5, 1e-6)


def test_a_plain_p_shows_as_a_number_and_fuses(features):
    out = F.dropout(features[1], 0.25)
    assert operation_of("dropout").all_attrs() == {"dropout_prob": 0.25}
    assert "Var[" not in str(static.default_main_program())
    static.Executor().run(static.default_startup_program())
    compiled = static.CompiledProgram(static.default_main_program())
    static.Executor().run(compiled, None, [out])
    plan = plans.plan_of(*compiled._steps.values())
    loops = [[x.type for x in loop.attrs["body"]] for loop in plan.program if loop.type == "fused"]
    assert any({"dropout", "random", "multiply"} <= set(loop) for loop in loops)


def test_dropout_keeps_only_a_mask_for_its_gradient():
    y = F.dropout(dpt.to_tensor(X, stop_gradient=False))
    _, _, mask, _ = y._origin.saved
    assert_array_equal(mask, y.numpy() != 0, strict=True)


@pytest.mark.parametrize("is_list", [False, True])
def test_tile_in_a_program(tmp_path, features, is_list):
    x, hidden, linear = features
    two, one, whole = dpt.full([1], 2, "int32"), dpt.full([1], 1, "int32"), dpt.assign([3, 2, 1])
    out = dpt.tile(hidden, [3, two, one] if is_list else whole)
    shown, attribute = repr(operation_of("tile")), operation_of("tile").all_attrs()["repeat_times"]
    if is_list:
        assert f"tile({hidden.name}, repeat_times=Vars[3, {two.name!r}, {one.name!r}]" in shown
        assert [attribute[0], *(n.name for n in attribute[1:])] == [3, two.name, one.name]
    else:
        assert f"tile({hidden.name}, repeat_times=Var[{whole.name!r}]" in shown
        assert attribute.name == whole.name
    assert out.shape == [6 if is_list else -1, -1, -1]
    trained, predictor = train_and_export(tmp_path / "model", x, {}, out)
    assert trained.shape == (6, 6, 10)
    assert_allclose(predictor.run([FED])[0], np.tile(linear(FED), (3, 2, 1)), 1e-5, 1e-6)


def test_fed_repeats_survive_export_to_a_predictor_and_to_onnx(tmp_path, features):
    x, hidden, linear = features
    out = dpt.tile(hidden, static.data("repeats", [2], "int32")).mean(1)
    _, predictor = train_and_export(tmp_path / "model", x, {"repeats": int32(1, 1)}, out)
    dpt.onnx.convert(tmp_path / "model", tmp_path / "model")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for repeats in (int32(2, 1), int32(1, 3)):
        expected = np.tile(linear(FED), repeats).mean(1)
        assert_allclose(predictor.run([FED, repeats])[0], expected, 1e-5, 1e-6)
        assert_allclose(
            session.run(None, {x.name: FED, "repeats": repeats})[0], expected, 1e-5, 1e-6
        )
    with pytest.raises(ValueError, match="must not be negative"):
        predictor.run([FED, int32(1, -1)])


def test_concat_in_a_program(tmp_path, features):
    x, hidden, linear = features
    out = dpt.concat([hidden, -hidden], static.data("axis", [1], "int64"))
    assert "axis=Var['axis']" in str(static.default_main_program())
    assert operation_of("concat_along").all_attrs()["axis"].name == "axis"
    trained, predictor = train_and_export(tmp_path / "model", x, {"axis": [1]}, out)
    assert trained.shape == (2, 6, 10)
    for axis in (0, -1):
        expected = np.concatenate([linear(FED), -linear(FED)], axis)
        assert_allclose(predictor.run([FED, np.array([axis])])[0], expected, 1e-5, 1e-6)
    with pytest.raises(ValueError, match="Axis 3 is out of range"):
        predictor.run([FED, np.array([3])])
    with pytest.raises(ModelError, match="concat_along"):
        dpt.onnx.convert(tmp_path / "model", tmp_path / "model")


def test_tile_makes_nothing_larger_than_its_declared_shape():
    """A model file's memory limit is checked against that shape."""
    x, repeats = dpt.ones([2]), dpt.to_tensor([2**50])
    with pytest.raises(ValueError, match=r"cannot make \[4\]"):
        apply(REGISTRY["tile"], x, repeats, repeat_times="#1", shape=(4,))
