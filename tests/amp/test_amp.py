import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.amp import GradScaler, auto_cast
from dpt.nn import functional as F
from tests import jobs
from tests.amp import cases

X = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)


@pytest.mark.parametrize("case", cases.CASES)
def test_one_worker(case):
    case()


@pytest.mark.slow
@pytest.mark.parametrize("way", jobs.LAUNCHED)
def test_launched_workers(way):
    jobs.run([cases.__file__], 2, way)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_what_is_narrow_and_what_stays_wide(dtype):
    with auto_cast(dtype=dtype):
        y = nn.Linear(4, 4)(X)
        narrow = [y, F.relu(y), y + y, y * 2, dpt.to_tensor(X) @ X.T]
        wide = [y.sum(), y.mean(), F.softmax(y), y.exp(), y**2, F.mse_loss(y, X)]
        wide += [F.cross_entropy(y, np.arange(3))]
        narrow += [nn.LayerNorm(4)(y), nn.BatchNorm1D(4)(y)]
        assert (dpt.to_tensor(X, "float64") @ X.T).dtype == "float64"
        assert (dpt.arange(3) @ dpt.arange(3)).dtype == "int64"
        with auto_cast(False):
            wide.append(nn.Linear(4, 4)(X))
    assert [x.dtype.name for x in narrow] == [dtype] * len(narrow)
    assert [x.dtype.name for x in wide] == ["float32"] * len(wide)


def test_a_step_called_under_auto_cast_is_traced_for_it():
    step = dpt.data_parallel(lambda x: x @ x.T)
    assert step(X).dtype == "float32"
    with auto_cast():
        assert step(X).dtype == "float16"


def test_scaling_saves_gradients_that_float16_would_lose():
    gradients = []
    for scaler in (GradScaler(enable=False), GradScaler()):
        weight = dpt.to_tensor([[1.0]], stop_gradient=False)
        with auto_cast():
            loss = (dpt.ones([1, 1]) @ weight).sum() * 2.0**-30
        scaler.scale(loss).backward()
        scaler.unscale_(dpt.optimizer.SGD(1, [weight]))
        gradients.append(weight.grad.item())
    assert gradients == [0, 2.0**-30]


def test_clipping_sees_true_gradients_and_sparse_ones_stay_sparse():
    tables = []
    for scaler in (GradScaler(enable=False), GradScaler()):
        dpt.seed(0)
        words = nn.Embedding(5, 2, sparse=True)
        clip = nn.ClipGradByGlobalNorm(2)
        optimizer = dpt.optimizer.Adam(0.1, 0.9, 0.9, 1, words.parameters(), None, clip, True)
        for ids in ([0, 1, 1], [2]):
            scaler.minimize(optimizer, scaler.scale(words(np.array(ids)).sum()))
            optimizer.clear_grad()
        tables.append(words.weight.numpy())
    assert_array_equal(*tables)


def test_a_static_program_scales_and_skips():
    dpt.enable_static()
    weight, scaler = dpt.create_parameter([4, 1], "float32"), GradScaler(init_loss_scaling=8)
    with auto_cast():
        loss = (dpt.static.data("x", [-1, 4]) @ weight).sum()
    scaler.minimize(dpt.optimizer.SGD(1), scaler.scale(loss))
    executor = dpt.static.Executor()
    executor.run(dpt.static.default_startup_program())
    before = weight.numpy()
    for x in (X * 1e6, np.ones_like(X)):
        executor.run(feed={"x": x})
    assert_allclose(weight, before - 3, rtol=1e-6)
    assert scaler.state_dict()["scale"] == 4


def test_a_scaler_resumes_from_a_checkpoint(tmp_path):
    saved, fresh = GradScaler(init_loss_scaling=32), GradScaler()
    saved.update()
    dpt.Checkpointer(tmp_path, scaler=saved).save()
    assert dpt.Checkpointer(tmp_path, scaler=fresh).restore()
    assert fresh.state_dict() == {"scale": 32, "incr_count": 1, "decr_count": 0, "found_inf": False}


def test_gradients_are_unscaled_after_a_step_that_went_round_the_scaler():
    weight, scaler = dpt.to_tensor([0.0], stop_gradient=False), GradScaler()
    optimizer = dpt.optimizer.SGD(1, [weight])
    for finish in (scaler.unscale_, scaler.step):
        scaler.scale(weight.sum()).backward()
        finish(optimizer)
        scaler.update()
        optimizer.clear_grad()
    assert weight.item() == -1


def unscale_twice():
    scaler, optimizer = GradScaler(), dpt.optimizer.SGD(1, nn.Linear(1, 1).parameters())
    scaler.unscale_(optimizer)
    scaler.unscale_(optimizer)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: auto_cast(dtype="float32").__enter__(), "float16 or bfloat16"),
        (lambda: GradScaler(decr_ratio=2), "decr_ratio < 1"),
        (lambda: GradScaler(incr_every_n_steps=0), "at least 1"),
        (lambda: GradScaler().set_state_dict({"scale": 1}), "incr_count"),
        (unscale_twice, "twice"),
        (
            lambda: dpt.data_parallel(build_strategy=dpt.static.BuildStrategy(gradient_dtype="i1")),
            "float16 or bfloat16",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        mistake()


def test_only_gradients_travel_in_16_bits(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    strategy = dpt.static.BuildStrategy(gradient_dtype="bfloat16")
    step = dpt.data_parallel(lambda n: dpt.tile(n[:1], [n.sum()]).sum(), build_strategy=strategy)
    assert step(np.ones(1001, int)) == 1001
