import copy
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn, static
from dpt.nn import utils
from tests.inference.onnx_runs import exported
from tests.nn import utility_cases
from tests.nn.utility_cases import BATCHES, CASES, CLIPS, NORMS, loss_of, state_of

RECORDED = json.loads(utility_cases.RECORD.read_text())
REDUCE = static.BuildStrategy(reduce_strategy=static.BuildStrategy.ReduceStrategy.Reduce)
SPLIT = dpt.data_parallel(build_strategy=REDUCE, micro_batches=2)


@pytest.fixture(autouse=True)
def three_workers_in_float64(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    dpt.set_default_dtype("float64")


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for key, array in found.items():
        assert_allclose(array, np.array(expected[key], array.dtype), 1e-6, 1e-8, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_results_are_paddles(name):
    assert_close(CASES[name](dpt), RECORDED[name])


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_normed_layers_train_in_steps(name):
    traces = []

    def decorate(step):
        return SPLIT(lambda x: traces.append(step(x)))

    assert_close(CASES[name](dpt, decorate=decorate), RECORDED[name])
    assert len(traces) == 1


@pytest.mark.parametrize("name", CLIPS)
def test_sparse_accumulated_gradients_are_clipped_alike(name):
    """A batch has two rows, so one worker has none."""
    assert_close(CASES[name](dpt, sparse=True), RECORDED[name])
    if name in ("norm", "norm inf"):
        assert_close(CASES[name](dpt, decorate=SPLIT, sparse=True), RECORDED[name])


def test_clipping_keeps_rows_and_types_and_survives_huge_gradients():
    table, unused = nn.Embedding(4, 2, sparse=True).astype("float32"), dpt.zeros([1])
    for p, expected in [(2, 2e30), (40, 1e30 * 4**0.025)]:
        table.clear_gradients()
        assert utils.clip_grad_norm_(table.weight, 1.0).item() == 0
        (table(np.array([1, 3])) * 1e30).sum().backward()
        norm = utils.clip_grad_norm_([table.weight, table.weight, unused], 1.0, p)
        gradient = table.weight.grad
        assert gradient.is_sparse and gradient.dtype == norm.dtype == dpt.float32
        assert_allclose([norm.item(), gradient.norm(p).item()], [expected, 1], 1e-6)


@pytest.mark.parametrize("decorate", [lambda f: f, dpt.data_parallel], ids=["eager", "step"])
def test_a_norm_that_is_not_finite_changes_nothing(decorate):
    w = dpt.to_tensor([1.0], stop_gradient=False)
    optimizer = dpt.optimizer.SGD(1, [w])

    @decorate
    def step(x, limit):
        (w * x).sum().backward()
        utils.clip_grad_norm_(w, limit, error_if_nonfinite=True)
        optimizer.step()

    with pytest.raises(RuntimeError, match="norm is inf"):
        step(np.array([1, np.inf]), 1.0)
    assert w.item() == 1


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_static_program_trains_alike_and_its_test_changes_nothing(name):
    twin = NORMS[name](utils, nn.Conv1D(2, 3, 2))
    dpt.enable_static()
    layer, main = NORMS[name](utils, nn.Conv1D(2, 3, 2)), static.default_main_program()
    loss = loss_of(layer, static.data("x", [-1, 2, 3], "float64"))
    test = main.clone(for_test=True)
    dpt.optimizer.SGD(0.5).minimize(loss)
    run = static.Executor().run
    run(static.default_startup_program())
    first = state_of(layer)
    run(test, {"x": BATCHES[0]}, [loss])
    run(main, {"x": BATCHES[0]})
    last = state_of(layer)
    dpt.disable_static()
    twin.set_state_dict(first)
    if name == "weight_norm":
        assert_allclose(twin.weight.numpy(), first["weight_v"])
    else:
        assert_allclose(np.linalg.norm(twin.weight.numpy().reshape(3, -1), 2), 1, 1e-2)
    dpt.optimizer.SGD(0.5, twin.parameters()).minimize(loss_of(twin, BATCHES[0]))
    assert_close(last, state_of(twin))


def test_normed_layers_resume_copy_and_export(tmp_path):
    def start():
        model = nn.Sequential(
            utils.weight_norm(nn.Linear(3, 3)), utils.spectral_norm(nn.Linear(3, 2))
        )
        schedule = dpt.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 1, 2)
        optimizer = dpt.optimizer.Lamb(schedule, parameters=model.parameters())

        def train(batches):
            for x in batches:
                optimizer.minimize(loss_of(model, x))
                optimizer.clear_grad()
                schedule.step()

        return model, train, dpt.Checkpointer(tmp_path / "run", model=model, optimizer=optimizer)

    model, train, checkpointer = start()
    train(BATCHES[:2])
    checkpointer.save()
    train(BATCHES)
    resumed, train, checkpointer = start()
    assert checkpointer.restore()
    train(BATCHES)
    expected, before = model.eval()(x := BATCHES[0]).numpy(), state_of(model)
    for twin in (resumed.eval(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_array_equal(twin(x).numpy(), expected)
        assert_close(state_of(twin), before)
    assert_allclose(exported(model, [x], tmp_path / "model")([x])[0], expected)


def test_a_step_follows_a_norm_that_comes_and_goes():
    layer, x = nn.Linear(3, 2, bias_attr=False), BATCHES[0]
    step, first = dpt.data_parallel(lambda x: layer(x)), layer(x).numpy()
    layer.weight.trainable = False
    assert_allclose(step(x).numpy(), first)
    utils.weight_norm(layer).weight_g.scale_(2)
    assert_allclose(step(x).numpy(), 2 * first)
    utils.remove_weight_norm(layer).weight.scale_(2)
    assert_allclose(step(x).numpy(), 4 * first)
    assert list(layer.state_dict()) == ["weight"] and not layer.weight.trainable


def test_misuse_of_the_norms_is_reported():
    layer = nn.Linear(3, 2)
    optimizer = dpt.optimizer.SGD(1, layer.parameters())
    with pytest.raises(ValueError, match=r"no parameter 'kernel', only \['weight', 'bias'\]"):
        utils.spectral_norm(layer, "kernel")
    with pytest.raises(ValueError, match="has no weight_norm"):
        utils.remove_weight_norm(layer)
    with pytest.warns(UserWarning, match="Make the optimizer afterwards"):
        utils.weight_norm(layer)
    del optimizer
    with pytest.raises(ValueError, match="normalized already"):
        utils.spectral_norm(layer)
    with pytest.raises(TypeError, match="computed from other parameters"):
        layer.weight = dpt.ones([3, 2])
    with pytest.warns(RuntimeWarning, match=r"test_utils.py:\d+: .*does not change the layer"):
        nn.initializer.Normal()(layer.weight)
    with pytest.warns(RuntimeWarning, match="does not change the layer"):
        layer.weight[0] = 1


def test_a_missing_attribute_is_named_also_inside_a_property():
    class Model(nn.Layer):
        width = property(lambda self: self.confg)

    with pytest.raises(AttributeError, match="no attribute 'confg'"):
        _ = Model().width


@pytest.mark.parametrize("decorate", [lambda f: f, dpt.data_parallel], ids=["eager", "step"])
def test_parameters_go_to_a_vector_and_back(decorate):
    layer = nn.Linear(2, 2)
    utils.vector_to_parameters(np.arange(6.0), layer.parameters())

    @decorate
    def double():
        vector = utils.parameters_to_vector(layer.parameters())
        utils.vector_to_parameters(vector * 2, layer.parameters())

    double()
    with pytest.raises(ValueError, match=r"shape \[6\], not \[7\]"):
        utils.vector_to_parameters(np.ones(7), layer.parameters())
    assert (layer.weight.tolist(), layer.bias.tolist()) == ([[0, 2], [4, 6]], [8, 10])
