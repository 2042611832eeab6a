import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn

X = np.arange(6, dtype="float32").reshape(3, 2)
# What the layers of PaddlePaddle 2.6.2 give for [-4, -0.5, 0.25, 7].
PADDLE = json.loads(Path(__file__).with_name("paddle_activations.json").read_text())
BOTH_WAYS = pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, bias_attr=False)
        self.second.weight = self.first.weight
        self.register_buffer("seen", dpt.zeros([]))
        self.register_buffer("scratch", dpt.zeros([]), persistable=False)

    def forward(self, x):
        self.seen += x.sum()
        return self.second(self.first(x))


def names(pairs):
    return [name for name, _ in pairs]


def test_members_are_listed_by_path():
    model = Tied()
    assert names(model.named_parameters()) == ["first.weight", "first.bias"]
    assert names(model.named_buffers("top")) == ["top.seen", "top.scratch"]
    assert set(model.state_dict()) == {"seen", "first.weight", "first.bias", "second.weight"}
    assert model.parameters(include_sublayers=False) == []
    assert [p.name for p in model.parameters()] == ["linear_0.w_0", "linear_0.b_0"]


@BOTH_WAYS
def test_a_tied_weight_gets_one_update_and_a_buffer_accumulates(decorate):
    model = Tied()
    w, ones = model.first.weight.numpy(), np.ones((3, 2))
    optimizer = dpt.optimizer.SGD(0.1, model.parameters())
    decorate(lambda x: optimizer.minimize(model(x).sum())[0])(X)
    expected = w - 0.1 * ((X @ w).T @ ones + X.T @ ones @ w.T)
    assert_allclose(model.second.weight.numpy(), expected, atol=1e-6)
    forward = decorate(model)
    forward(X), forward(X)
    assert model.state_dict()["seen"].item() == 45


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_keeps_its_ties(duplicate):
    model = Tied()
    before = model(X).numpy()
    twin = duplicate(model)
    assert twin.first.weight is twin.second.weight
    assert_array_equal(twin(X).numpy(), before)
    optimizer = dpt.optimizer.SGD(0.1, twin.parameters())
    dpt.data_parallel(lambda x: optimizer.minimize((twin(x) + 2 * model(x)).sum())[0])(X)
    assert_array_equal(model(X).numpy(), before)
    assert (twin(X).numpy() != before).all()


def test_loaded_state_reaches_a_step_that_was_traced_before():
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    step = dpt.data_parallel(lambda x: model(x))
    step(X)
    state = {key: x.numpy().astype("float64") for key, x in other.state_dict().items()}
    assert model.set_state_dict(state) == ([], [])
    assert_allclose(step(X).numpy(), X @ state["weight"], rtol=1e-6)
    assert model.weight.dtype == "float32"


def test_set_state_dict_reports_keys_and_is_all_or_nothing():
    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="bias"):
        assert model.set_state_dict({"weight": np.eye(2), "b": 0}) == (["bias"], ["b"])
    with pytest.raises(ValueError, match=r"'bias'.*\[3\].*\[2\]"):
        model.set_state_dict({"weight": np.ones((2, 2)), "bias": np.ones(3)})
    assert_array_equal(model.weight.numpy(), np.eye(2))


def test_a_parameter_is_not_replaced_by_a_plain_tensor():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"weight\.set_value"):
        model.weight = model.weight * 2
    with dpt.no_grad():
        model.bias -= 1
    assert model.state_dict()["bias"].tolist() == [-1, -1]


def test_a_shared_layer_runs_twice_and_is_visited_once():
    shared = nn.Linear(2, 2, nn.initializer.Assign(2 * np.eye(2)))
    model = nn.Sequential(shared, shared)
    assert_array_equal(model(X).numpy(), 4 * X)
    shared.parent, visited = model, []
    model.apply(visited.append).eval()
    assert visited == [shared, model] and not shared.training
    assert "(1): Linear(in_features=2" in repr(model)


def test_sequential():
    model = nn.Sequential(("flat", nn.Flatten()), ("act", nn.Tanh()))
    assert model["act"] is model[-1] and len(model[:1]) == 1
    model[1] = nn.ReLU()
    assert model(np.array([[[-1.0], [2.0]]])).tolist() == [[0, 2]]
    with pytest.raises(TypeError, match=r"Sequential\(\*layers\)"):
        nn.Sequential([nn.ReLU(), nn.Tanh()])
    with pytest.raises(TypeError, match="must be a Layer"):
        nn.Sequential(dpt.tanh)


def test_layer_list_renumbers():
    a, b, c, d = (nn.Linear(1, 1, bias_attr=False) for _ in range(4))
    layers = nn.LayerList([a]).append(b)
    layers.insert(0, c)
    del layers[1]
    layers[-1] = d
    assert list(layers) == [c, d]
    assert list(layers.state_dict()) == ["0.weight", "1.weight"]


@pytest.mark.parametrize("name", PADDLE)
def test_activations_match_paddle(name):
    found = getattr(nn, name)()(dpt.to_tensor([-4, -0.5, 0.25, 7]))
    assert_allclose(found.numpy(), PADDLE[name], rtol=1e-5, atol=1e-6)


def test_layers_pass_their_options_on():
    assert nn.LeakyReLU(0.5)(-X[1]).tolist() == [-1, -1.5]
    assert nn.MSELoss("sum")(input=X, label=X + 2).item() == 24
    assert nn.L1Loss()(X, X - 3).item() == 3
    loss = nn.CrossEntropyLoss(dpt.to_tensor([1.0, 3.0]), ignore_index=9)(X, np.array([0, 1, 9]))
    assert_allclose(loss.item(), np.log1p(np.e) - 0.75, rtol=1e-6)
    with pytest.raises(TypeError, match="inplace"):
        nn.ReLU(inplace=True)


def test_an_added_parameter_is_listed_and_its_gradient_is_cleared():
    layer = nn.Layer("block")
    scale = layer.add_parameter("scale", layer.create_parameter([2]))
    assert (layer.full_name(), names(layer.named_parameters())) == ("block_0", ["scale"])
    for clear in (layer.clear_gradients, scale.clear_gradient):
        (3 * scale).sum().backward()
        assert scale.grad.tolist() == [3, 3]
        clear()
        assert scale.grad.tolist() == [0, 0]
    with pytest.raises(TypeError, match="must be a Parameter, not Tensor"):
        layer.add_parameter("shift", dpt.zeros([2]))


def test_sublayers_are_listed_and_shown():
    model = nn.Sequential(("tied", Tied()))
    assert names(model.named_children()) == ["tied"]
    assert names(model.named_sublayers("top")) == ["top.tied", "top.tied.first", "top.tied.second"]
    assert model.sublayers(include_self=True)[:2] == [model, model.tied]
    model.tied.extra_repr = lambda: "note"
    assert "(tied): Tied(note\n" in repr(model)


def test_siblings_are_not_instances_of_each_other():
    """As in Paddle: code that treats each LayerNorm or Adam specially must not catch these."""
    assert not issubclass(nn.RMSNorm, nn.LayerNorm)
    assert not issubclass(nn.initializer.TruncatedNormal, nn.initializer.Normal)
    assert not issubclass(dpt.optimizer.AdamW, dpt.optimizer.Adam)
