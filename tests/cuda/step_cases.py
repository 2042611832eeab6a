"""What a step on the GPU waits for, launches, and leaves behind when it fails."""

import cupy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from collectives.gpus import GpuError
from dpt import nn
from dpt.backends.cuda import kernels, loops
from dpt.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")
counted = pytest.mark.skipif(not hasattr(cupy, "standin"), reason="only the stand-in counts")

RANDOM = np.random.default_rng(0)


def batch(rows=8):
    return RANDOM.normal(size=(rows, 6)).astype("float32"), RANDOM.integers(0, 3, rows)


def trainer(decorate=dpt.data_parallel):
    dpt.seed(1)
    model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1D(5), nn.Dropout(0.2), nn.Linear(5, 3))
    optimizer = dpt.optimizer.Adam(0.01, epsilon=0.01, parameters=model.parameters())

    @decorate
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return step, model, optimizer


def state_of(model):
    return np.concatenate([x.numpy().ravel() for x in model.state_dict().values()])


def test_results_that_are_read_late_are_each_their_own_steps():
    batches = [batch() for _ in range(8)]
    step, model, _ = trainer()
    losses = [step(*pair) for pair in batches]
    dpt.set_device("cpu")
    eager, expected, _ = trainer(lambda function: function)
    assert_allclose(losses, [eager(*pair) for pair in batches], rtol=1e-5)
    assert_allclose(state_of(model), state_of(expected), atol=1e-5)


@counted
def test_a_step_is_one_graph_and_waits_only_when_it_is_read():
    step, counts = trainer()[0], cupy.standin.counts
    float(step(*batch()))
    float(step(*batch()))
    counts.clear()
    loss = step(*batch())
    assert (counts["graph_launches"], counts["uploads"], counts["waits"]) == (1, 1, 0)
    assert counts["launches"] <= 4  # the feeds, the graph, the checks' report and the result
    assert np.isfinite(float(loss))
    assert counts["waits"] > 0


@counted
def test_the_parts_around_an_op_that_waits_are_graphs():
    def top_2_of(decorate):
        inner = trainer(lambda function: function)

        @decorate
        def step(x, y):
            best = inner[1](x).topk(2)[1]
            return inner[0](x, y), (best == y[:, None]).any(1).sum()

        return step

    step, counts, batches = top_2_of(dpt.data_parallel), cupy.standin.counts, [batch(), batch()]
    found = [step(*batches[0])]
    counts.clear()
    found.append(step(*batches[1]))
    assert counts["graph_launches"] in (1, 2) and counts["launches"] < 15
    dpt.set_device("cpu")
    eager = top_2_of(lambda function: function)
    assert_allclose(found, [eager(*pair) for pair in batches], rtol=1e-5)


@counted
def test_micro_batches_on_one_gpu_stay_in_the_graph():
    step, counts = dpt.data_parallel(micro_batches=2)(lambda x: x.sum(0)), cupy.standin.counts
    step(np.ones((4, 2)))
    counts.clear()
    total = step(np.ones((4, 2)))
    assert (counts["graph_launches"], counts["downloads"]) == (1, 0)
    assert total.tolist() == [4, 4]


def test_all_parameters_are_updated_in_one_launch(monkeypatch):
    launches, launch_together = [], loops.launch_together
    monkeypatch.setattr(
        loops,
        "launch_together",
        lambda jobs, bodies: launches.append(jobs) or launch_together(jobs, bodies),
    )
    step, model, _ = trainer()
    step(*batch())
    written = [{x.data.ptr for job in jobs for x in job.outputs} for jobs in launches]
    weights = [x._storage()._buffers[x._storage()._holder] for x in model.parameters()]
    trained = {x.data.ptr for x, p in zip(weights, model.parameters(), strict=True) if p.trainable}
    assert len(trained) == 6
    assert any(trained <= addresses for addresses in written)


def test_a_new_batch_size_compiles_nothing():
    step = trainer()[0]
    step(*batch())
    compiled = kernels._module.cache_info().misses
    for rows in (2, 300):
        step(*batch(rows))
    assert kernels._module.cache_info().misses == compiled


def test_a_failed_check_changes_nothing_and_is_raised_at_the_next_read():
    step, model, optimizer = trainer()
    x, y = batch()
    step(x, y)
    before, moments = state_of(model), repr(optimizer.state_dict())
    loss = step(x, np.array([0, 1, 2, 7, 9, 0, 0, 0]))
    with pytest.raises(ValueError, match="Label 7 is out of range"):
        float(loss)
    assert_array_equal(state_of(model), before)
    assert repr(optimizer.state_dict()) == moments
    assert np.isfinite(float(step(x, y)))
    assert (state_of(model) != before).any()


def test_a_failed_check_is_raised_even_if_nothing_is_read():
    step, (x, y) = trainer()[0], batch()
    step(x, y + 3)
    with pytest.raises(ValueError, match="out of range"):
        for _ in range(3):
            step(x, y)


def test_a_failed_check_holds_back_state_that_no_loop_writes():
    square = dpt.to_tensor(np.eye(3, dtype="float32"))

    @dpt.data_parallel
    def step(labels):
        square.set_value(F.one_hot(labels, 3).T @ F.one_hot(labels, 3))

    step(np.array([0, 0, 3]))
    with pytest.raises(ValueError, match="Label 3"):
        square.numpy()
    assert_array_equal(square, np.eye(3))


def test_state_follows_from_device_to_device(tmp_path):
    batches, runs = [batch() for _ in range(5)], []
    for devices in (["cpu"] * 5, ["gpu", "cpu", "gpu", "gpu", "cpu"]):
        step, model, optimizer = trainer()
        for device, pair in zip(devices, batches, strict=True):
            dpt.set_device(device)
            step(*pair)
            dpt.save(optimizer.state_dict(), tmp_path / "optimizer")
            optimizer.set_state_dict(dpt.load(tmp_path / "optimizer"))
        runs.append(state_of(model))
    assert_allclose(*runs, atol=1e-5)


@counted
def test_a_result_feeds_the_next_step_without_leaving_the_gpu():
    double = dpt.data_parallel(lambda x, y: 2 * x + y)
    x = double(double(np.ones(4, "float32"), 0.0), 0.0)
    cupy.standin.counts.clear()
    x = double(x, 1.0)
    assert cupy.standin.counts["downloads"] == 0
    assert x.tolist() == [9] * 4


def test_a_predictor_runs_where_its_config_says(tmp_path):
    model, (x, _) = trainer()[1], batch()
    dpt.jit.save(model, tmp_path / "model", [dpt.static.InputSpec([None, 6])])
    model.eval()
    config = dpt.inference.Config(tmp_path / "model")
    for device in ("cpu", "gpu:0"):
        predictor = dpt.inference.create_predictor(config)
        for _ in range(2):
            assert_allclose(predictor.run([x])[0], model(x), atol=1e-6)
        assert [x.plan.backend.device.name for x in predictor._plans.values()] == [device]
        config.enable_use_gpu()


def test_running_out_of_memory_names_the_remedies():
    def huge():
        return dpt.ones([cupy.cuda.Device().mem_info[1] // 8 + 1]).astype("float64")

    for run in (huge, dpt.data_parallel(huge)):
        with pytest.raises(MemoryError, match=r"gpu:0 is out of memory.*smaller batch"):
            run()
    assert dpt.data_parallel(dpt.sum)(np.ones(3)).item() == 3


def test_a_second_gpu_is_refused(gpu):
    assert (gpu, dpt.get_device()) == (dpt.CUDAPlace(0), "gpu:0")
    with pytest.raises(GpuError, match="dpt-launch --device gpu"):
        dpt.set_device("gpu:1")


def test_writes_to_slices_hooks_and_collectives():
    def train(x):
        out = dpt.zeros_like(x)
        for t in range(6):
            out[:, t] = out[:, t - 1] + x[:, t] * w
        out.register_hook(lambda g: g / g.sum())
        return out, dpt.grad(out.sum(), w)[0]

    x, w = batch(200)[0], dpt.to_tensor(1.0, stop_gradient=False)
    for function in (train, dpt.data_parallel(train)):
        out, gradient = function(dpt.to_tensor(x))
        dpt.distributed.all_reduce(gradient, dpt.distributed.ReduceOp.MAX)
        assert_allclose(out.numpy(), x.cumsum(1), 1e-5, 1e-5)
        assert_allclose(gradient.item(), x.cumsum(1).mean(), 1e-4, 1e-6)


def test_a_recurrent_model_trains_as_on_the_processor():
    x, lengths = RANDOM.normal(size=(3, 4, 2)).astype("float32"), np.array([4, 1, 3])

    def trained(decorate):
        dpt.seed(1)
        gru = nn.GRU(2, 3, direction="bidirect")
        optimizer = dpt.optimizer.SGD(0.1, parameters=gru.parameters())

        @decorate
        def step(x, lengths):
            scores = gru(x, None, lengths)[0].transpose([1, 0, 2])
            F.ctc_loss(scores, np.ones((3, 1), "int64"), lengths, lengths // 3).backward()
            optimizer.step()
            optimizer.clear_grad()

        for _ in range(2):
            step(x, lengths)
        return state_of(gru)

    found = trained(dpt.data_parallel), trained(lambda function: function)
    dpt.set_device("cpu")
    assert_allclose(found, [trained(lambda function: function)] * 2, atol=1e-6)


def test_a_model_generates_as_it_computes_eagerly():
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16, "vocab_size": 11}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 8}
    model = dpt.models.from_config(config, initializer_range=0.5)
    text = model.generate([[3, 7, 5]], max_new_tokens=4)
    assert_array_equal(model(text).argmax(-1)[:, 2:-1].numpy(), text[:, 3:].numpy())
