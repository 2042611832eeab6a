import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn, static


def test_floats_are_cast_in_place_and_stay_tied():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 2), nn.Linear(2, 2))
    model[2].weight = weight = model[1].weight
    model.register_buffer("ids", dpt.arange(3))
    model.register_buffer("scale", dpt.ones([2]), persistable=False)
    model(model.ids).sum().backward()
    before = [(x.numpy(), x.grad.numpy()) for x in model.parameters()]
    assert model.to("cpu", "bfloat16") is model and model[2].weight is weight
    assert (model.ids.dtype, model.scale.dtype) == (dpt.int64, dpt.bfloat16)
    for x, arrays in zip(model.parameters(), before, strict=True):
        for found, old in zip((x, x.grad), arrays, strict=True):
            assert_array_equal(found.numpy(), old.astype(dpt.bfloat16), strict=True)
    assert model[0].weight.grad.is_sparse
    assert model[1].create_parameter([1]).dtype == dpt.bfloat16


def test_a_step_trains_on_after_a_cast(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")

    def trained(decorate):
        dpt.seed(0)
        layer = nn.Linear(2, 1)
        optimizer = dpt.optimizer.Momentum(0.1, parameters=layer.parameters())

        @decorate
        def step(x):
            (layer(x) ** 2).mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        for dtype in ("float32", "float32", "float64", "float32", "float64"):
            layer.astype(dtype)
            step(np.arange(6.0).reshape(3, 2) / 5)
        return layer.weight.numpy()

    assert_allclose(trained(dpt.data_parallel), trained(lambda f: f), 1e-5, strict=True)


def test_what_cannot_be_cast_is_left_as_it_was():
    layer = nn.Linear(2, 1)
    for call, message in [
        (lambda: layer.astype("int8"), "only to a float type"),
        (lambda: layer.to("float16"), "pass dtype="),
        (lambda: layer.to(dpt.float16), "pass dtype="),
        (dpt.data_parallel(lambda: layer.astype("float64").weight), "between steps"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="no device 'abacus'"):
        layer.to("abacus", "float64")
    assert layer.weight.dtype == dpt.float32
    dpt.enable_static()
    try:
        with static.program_guard(static.Program(), static.Program()):
            recorded = nn.Linear(2, 1)
        with pytest.raises(TypeError, match="set_default_dtype"):
            recorded.astype("float64")
    finally:
        dpt.disable_static()


def test_a_loaded_model_keeps_its_types(tmp_path):
    dpt.jit.save(nn.Linear(2, 2), tmp_path / "model", [static.InputSpec([-1, 2])])
    model = nn.Sequential(nn.Linear(2, 2), dpt.jit.load(tmp_path / "model"))
    with pytest.raises(TypeError, match="saved with"):
        model.astype("float64")
    assert model[0].weight.dtype == dpt.float32
