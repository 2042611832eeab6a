"""What people write out of habit works or says so, and never silently does nothing."""

import copy

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.nn import LayerDict, ParameterList


def test_requires_grad_freezes_a_parameter():
    layer = nn.Linear(2, 1)
    layer.weight.requires_grad = False
    layer(np.ones((1, 2))).sum().backward()
    assert layer.weight.grad is None
    assert (layer.bias.requires_grad, layer.bias.grad.item()) == (True, 1)


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_assigning_to_data_changes_the_elements(decorate):
    bias = nn.Linear(1, 1).bias

    @decorate
    def step(x):
        bias.data = bias.data * 2
        bias.data += x

    for _ in range(3):
        step(np.ones(1))
    assert bias.is_leaf
    assert (round(bias.cpu() / 3, 2), bias.dim()) == (2.33, 1)


@pytest.mark.parametrize("hold", [lambda x: [x], lambda x: {"a": x}, lambda x: (x.bias,)])
def test_parameters_in_a_plain_container_are_reported(hold, recwarn):
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].words, model[0].again = ["a"], hold(model[0])
    assert len(model.parameters()) == 2
    assert not recwarn
    model[0].blocks = hold(nn.Linear(1, 1))
    with pytest.warns(UserWarning, match=r"Sequential\.0\.blocks is a plain container"):
        model.parameters()


def test_a_layer_dict_holds_sublayers_under_any_key():
    heads = LayerDict({"train": nn.Linear(1, 1), "items": nn.Identity()})
    assert list(copy.deepcopy(heads).eval().state_dict()) == ["train.weight", "train.bias"]
    step = dpt.data_parallel(lambda x: heads["items"](x))
    assert step(-np.ones(1)) == -1
    heads["items"] = nn.ReLU()
    assert step(-np.ones(1)) == 0
    del heads["train"]
    assert (heads.items(), len(heads), "train" in heads) == ([("items", heads["items"])], 1, False)
    heads.clear()
    assert heads.values() == []


def test_a_parameter_list_holds_parameters():
    layer = nn.Linear(2, 1)
    held = ParameterList([layer.bias]).append(layer.bias)
    held[-1] = layer.weight
    assert {key: x.shape for key, x in held.state_dict().items()} == {"0": [1], "1": [2, 1]}
    assert held[1] is layer.weight


def test_a_state_that_cannot_be_set_names_the_remedy():
    with pytest.raises(TypeError, match=r"such as dpt\.load\(path\), not str"):
        nn.Linear(1, 1).set_state_dict("model.pdparams")
    with pytest.raises(ValueError, match="leave that key out"):
        nn.Linear(1, 1).set_state_dict(nn.Linear(1, 2).state_dict())


def test_a_state_with_none_of_the_keys_is_refused(tmp_path):
    model = nn.Linear(1, 1)
    saved = dpt.load(dpt.Checkpointer(tmp_path, model=model).save())
    with pytest.raises(ValueError, match=r"dpt\.load\(path\)\['parts'\]"):
        model.set_state_dict(saved)
    assert model.set_state_dict(saved["parts"]["model"]) == ([], [])


@pytest.mark.parametrize(
    ("name", "value"), [("trainable", False), ("requires_grad", False), ("stop_gradient", True)]
)
def test_freezing_a_layer_itself_is_reported(name, value, recwarn):
    own = nn.Layer()
    setattr(own, name, value)  # as an option of the user's, before there are parameters
    assert not recwarn
    with pytest.warns(UserWarning, match="freezes nothing"):
        setattr(nn.Sequential(nn.Linear(1, 1)), name, value)


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_what_is_no_single_tensor_names_the_remedy(decorate):
    (batch,) = dpt.io.DataLoader(dpt.io.TensorDataset([np.ones((2, 1))]), batch_size=2)
    with pytest.raises(TypeError, match="Unpack it"):
        decorate(nn.Linear(1, 1))(batch)
    with pytest.raises(ValueError, match="pass a list of NumPy arrays"):
        decorate(nn.Embedding(4, 2))([[1, 2], [3]])
