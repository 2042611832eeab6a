"""Another framework's spelling gets an error that names dpt's, and correct code notices nothing."""

import inspect
import os
import pickle
import re

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.spellings.table import ATTRIBUTES, KEYWORDS
from tests import public_api


def names():
    layer = nn.Linear(3, 2)
    return {
        "dpt": dpt,
        "nn": nn,
        "F": F,
        "x": dpt.ones([2, 3]),
        "layer": layer,
        "optimizer": dpt.optimizer.SGD(0.1, layer.parameters()),
        "schedule": dpt.optimizer.lr.StepDecay(0.1, 1),
    }


@pytest.mark.parametrize(
    ("code", "kind", "remedy"),
    [
        ("class Net(nn.Module): ...", AttributeError, "nn.Layer"),
        ("from dpt.nn import Module", ImportError, "nn.Layer"),
        ("nn.Conv2d", AttributeError, "nn.Conv2D"),
        ("nn.SiLU", AttributeError, "nn.Silu"),
        ("F.logsigmoid", AttributeError, "functional.log_sigmoid"),
        ("dpt.softmax", AttributeError, "functional.softmax"),
        ("dpt.tanh_", AttributeError, "the result of `dpt.tanh`"),
        ("dpt.optim", AttributeError, "dpt.optimizer"),
        ("dpt.optimizer.RMSprop", AttributeError, "RMSProp"),
        ("dpt.optimizer.lr.StepLR", AttributeError, "StepDecay"),
        ("dpt.tensor([1])", TypeError, "dpt.to_tensor"),
        ("x.size(0)", TypeError, "x.shape[0]"),
        ("x.size()", TypeError, "x.shape"),
        ("x.view(-1)", AttributeError, "x.reshape"),
        ("layer.weight.permute(1, 0)", AttributeError, "x.transpose"),
        ("layer.load_state_dict({})", AttributeError, "set_state_dict"),
        ("optimizer.zero_grad()", AttributeError, "clear_grad"),
        ("dpt.data_parallel(layer).parameters()", AttributeError, "the layer itself"),
        ("x.sum(dim=1, keepdims=True)", TypeError, "`axis=`. sum() has no keyword argument 'keepd"),
        ("x.unsqueeze(dim=0)", TypeError, "`axis=`"),
        ("x.flatten(start_dim=1)", TypeError, "`start_axis=`"),
        ("x.tile(dims=[1, 1])", TypeError, "`repeat_times=`"),
        ("dpt.concat([x], dim=0)", TypeError, "`axis=`"),
        ("F.softmax(x, dim=1)", TypeError, "`axis=`"),
        ("nn.Softmax(dim=1)", TypeError, "Softmax() has no keyword argument 'dim'. Use `axis=`"),
        ("nn.ReLU(inplace=True)", TypeError, "Leave it out"),
        ("nn.Conv2D(1, 1, 1, bias=False)", TypeError, "Conv2D() has no keyword argument 'bias'"),
        ("nn.Linear(1, 1, bias=False)", TypeError, "`bias_attr=`"),
        ("dpt.to_tensor(1.0, requires_grad=True)", TypeError, "`stop_gradient=False`"),
        ("dpt.randn([1], requires_grad=True)", TypeError, "on the result"),
        ("dpt.arange(1, device='cpu')", TypeError, "dpt.set_device"),
        ("x.gather(1, dpt.to_tensor([[0], [1]]))", TypeError, "x.take_along_axis(index, axis)"),
        ("dpt.optimizer.lr.CosineAnnealingDecay(optimizer, 9)", TypeError, "takes no optimizer"),
        ("dpt.optimizer.Adam(layer.parameters(), lr=0.1)", TypeError, "`learning_rate=`"),
        ("dpt.optimizer.SGD(0.1, momentum=0.9)", TypeError, "optimizer.Momentum"),
        ("dpt.data_parallel(lambda x: x.view(x.size(0)))(x)", AttributeError, "x.reshape"),
        ("dpt.data_parallel(lambda x: x.mean(dim=0))(x)", TypeError, "`axis=`"),
    ],
)
def test_the_error_names_ours(code, kind, remedy):
    with pytest.raises(kind, match=re.escape(remedy)):
        exec(code, names())


def test_all_that_takes_an_axis_explains_dim():
    callables = [
        (name, thing)
        for _, name, thing in public_api.exports_of(dpt)
        if callable(thing) and thing is not dpt.RetraceWarning
        if "axis" in inspect.signature(thing).parameters
    ]
    assert len(callables) > 40
    for name, thing in callables:
        with pytest.raises(TypeError) as error:
            thing(dim=0)
        assert "Use `axis=`" in str(error.value), name


def test_every_remedy_exists():
    remedies = [*KEYWORDS.values(), *(table.values() for table in ATTRIBUTES.values())]
    roots = names()
    for root, path in set(re.findall(rf"`({'|'.join(roots)})\.([\w.]+)", str(remedies))):
        found = roots[root]
        for part in path.split("."):
            found = getattr(found, part)


def test_other_errors_pass_as_they_are():
    with pytest.raises(TypeError, match="unexpected keyword argument 'dimm'"):
        dpt.sum(dpt.ones([1]), dimm=0)
    with pytest.raises(TypeError, match="An axis must be an integer"):
        dpt.sum(dpt.ones([1]), axis="rows")
    with pytest.raises(AttributeError, match=r"has no attribute 'nothing'$"):
        _ = nn.nothing


def test_explained_names_stay_missing():
    x, layer = dpt.ones([2]), nn.Identity()
    for owner, name in [(x, "view"), (layer, "zero_grad"), (nn, "Module"), (dpt, "cat")]:
        assert not hasattr(owner, name)
        assert name not in dir(owner)
    assert {"sum", "_data"} < set(dir(x))
    assert type(x.size) is int
    assert x.size.bit_length() == 2


def test_users_may_define_those_names():
    class Mixin:
        def zero_grad(self):
            return "mixed in"

    class Net(nn.Layer, Mixin):
        def half(self):
            return 0.5

    net = Net()
    net.modules, net.double = nn.LayerList([nn.Identity()]), 2
    step = dpt.data_parallel(lambda x: net.modules[0](x) * net.double * net.half())
    assert (net.zero_grad(), step(np.ones(1)).item()) == ("mixed in", 1)
    net.double = 4
    assert step(np.ones(1)).item() == 2


def test_functions_still_pickle_by_name():
    for function in [dpt.sum, dpt.Tensor.sum, F.softmax, dpt.linalg.norm, dpt.split, dpt.zeros]:
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_constructor_warns_at_the_users_line():
    with pytest.warns(UserWarning, match="will not lower") as caught:
        dpt.optimizer.lr.PolynomialDecay(1e-5, 10)
    assert caught[0].filename == __file__


def test_paddles_own_spellings_work(monkeypatch, tmp_path):
    from dpt.utils import unique_name
    from dpt.utils.cpp_extension import get_build_directory, load

    monkeypatch.setenv("DPT_CACHE_DIR", str(tmp_path))
    assert os.path.dirname(get_build_directory()) == str(tmp_path)
    assert load is dpt.cpp_extension.load
    with unique_name.guard():
        assert [dpt.unique_name.generate("a"), unique_name.generate("a")] == ["a_0", "a_1"]
    given = names()
    given["layer"](given["x"]).sum().backward()
    given["optimizer"].clear_gradients()
    assert given["layer"].bias.grad.tolist() == [0, 0]


def test_cuda_is_there_if_a_gpu_can_be_opened():
    try:
        dpt.static.Executor(dpt.CUDAPlace(0))
    except RuntimeError:
        assert not dpt.is_compiled_with_cuda()
    else:
        assert dpt.is_compiled_with_cuda()
