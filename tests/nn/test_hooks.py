import copy

import numpy as np
import pytest

import dpt
from dpt import nn

X = np.ones((2, 1), "float32")
WAYS = [lambda step: step, dpt.data_parallel, dpt.data_parallel(trace=False)]


class Wrapper(nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Identity())

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("decorate", WAYS)
def test_a_step_follows_hooks_as_they_come_change_and_go(decorate):
    model, options = Wrapper(), {"factor": 3}
    layer, x = model.inner[0], dpt.to_tensor(X)
    layer.shift = 1
    step = decorate(lambda x: model(x).mean())
    assert step(x) == 1
    before = layer.register_forward_pre_hook(lambda layer, inputs: inputs[0] + layer.shift)
    assert step(x) == 2
    after = layer.register_forward_post_hook(lambda _, inputs, y: y * options["factor"] + inputs[0])
    assert step(x) == 8
    options["factor"] = 4
    assert step(x) == 10
    layer.shift = 2
    assert step(x) == 15
    before.remove()
    assert step(x) == 5
    after.remove()
    assert step(x) == 1


def test_hooks_run_in_order_and_each_handle_removes_its_own():
    layer = nn.Identity()
    hooks = [double := lambda _, xs: (2 * xs[0],), lambda _, xs: xs[0] + 1, double, lambda *_: None]
    handles = [layer.register_forward_pre_hook(hook) for hook in hooks]
    twin = copy.deepcopy(layer)
    handles[2].remove()
    handles[2].remove()
    assert (layer(1), twin(1)) == (3, 6)


def test_a_step_can_return_what_a_hook_put_aside():
    model, features = Wrapper(), {}
    model.inner.register_forward_post_hook(lambda _, xs, y: features.update(inner=2 * y))

    @dpt.data_parallel
    def step(x):
        model(x)
        return features.pop("inner")

    assert [step(n * X).tolist() for n in (1, 2, 3)] == [[[2], [2]], [[4], [4]], [[6], [6]]]


def test_a_hook_that_removes_itself_is_not_replayed():
    layer = nn.Identity()
    handle = layer.register_forward_post_hook(lambda *_: handle.remove())
    with pytest.raises(RuntimeError, match="Add and remove hooks between steps"):
        dpt.data_parallel(lambda x: layer(x))(X)


def test_a_saved_model_has_its_hooks(tmp_path):
    model = Wrapper()
    model.register_forward_post_hook(lambda _, xs, y: y + 1)
    dpt.jit.save(model, tmp_path / "model", [dpt.static.InputSpec([None, 1])])
    assert dpt.jit.load(tmp_path / "model")(X).tolist() == [[2], [2]]
