"""`dpt.recompute` changes memory and nothing else."""

import copy
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dpt
from dpt import nn, static
from dpt.ir.structural import COLLECTIVES
from tests.autodiff.recomputed import CASES, X, call, training
from tests.plans import plan_of

UNCOMPILED = static.ExecutionStrategy(use_compiled_plan=False)
ROWS, WIDTH, DEPTH = 512, 16, 8
INNER_BYTES = ROWS * 16 * WIDTH * 4


def assert_same_bits(results):
    for plain, recomputed in zip(results(call), results(dpt.recompute), strict=True):
        assert_array_equal(np.asarray(recomputed), np.asarray(plain), strict=True)


@pytest.mark.parametrize("name", CASES)
def test_eager_results_keep_their_bits(name):
    assert_same_bits(lambda wrap: training(name, wrap)(dpt.to_tensor(X)))


@pytest.mark.parametrize("name", CASES)
def test_shards_keep_their_bits_and_their_collectives(name, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")

    def results(wrap):
        step = dpt.data_parallel(training(name, wrap), exec_strategy=UNCOMPILED)
        return [*step(X), [len(x.inputs) for x in plan_of(step).program.of(*COLLECTIVES)]]

    assert_same_bits(results)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_compiled_workers_keep_their_bits(name, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    assert_same_bits(lambda wrap: dpt.data_parallel(training(name, wrap))(X))


def test_an_untraced_step_keeps_its_bits():
    assert_same_bits(lambda wrap: dpt.data_parallel(training("nested", wrap), trace=False)(X))


@pytest.mark.parametrize("name", ["transformer", "images"])
def test_a_static_program_and_its_test_clone_keep_their_bits(name):
    def results(wrap):
        dpt.seed(1)
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup), static.scope_guard(static.Scope()):
            loss = CASES[name](wrap)[1](static.data("x", [-1, 4, 6])).sin().mean()
            dpt.optimizer.SGD(0.5).minimize(loss)
            executor = static.Executor()
            executor.run(startup)
            programs = main, main, main.clone(for_test=True)
            return [executor.run(program, {"x": X}, [loss])[0] for program in programs]

    dpt.enable_static()
    assert_same_bits(results)


def test_a_graph_that_is_retained_gives_its_gradient_twice():
    layer, run = CASES["nested"](dpt.recompute)
    loss = run(dpt.to_tensor(X)).sum()
    loss.backward(retain_graph=True)
    once = layer[0][0].weight.grad.numpy()
    layer.eval()
    layer[0][3].weight.set_value(dpt.zeros([9, 6]))
    loss.backward()
    assert_array_equal(layer[0][0].weight.grad.numpy(), 2 * once)


def deep_loss(wrap):
    blocks = [
        nn.Sequential(
            nn.Linear(WIDTH, 16 * WIDTH), nn.Tanh(), nn.Dropout(), nn.Linear(16 * WIDTH, WIDTH)
        )
        for _ in range(DEPTH)
    ]

    def loss(x):
        for block in blocks:
            x = wrap(block, x)
        return x.mean()

    return loss


def eager_bytes(loss):
    """Those held after the forward pass, and the most during the backward pass."""
    x = dpt.ones([ROWS, WIDTH])
    tracemalloc.start()
    try:
        result = loss(x)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        result.backward(retain_graph=True)
        return held, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def planned_bytes(loss):
    step = dpt.data_parallel(lambda x: loss(x).backward(), exec_strategy=UNCOMPILED)
    step(np.ones((ROWS, WIDTH), "float32"))
    return plan_of(step).memory.scratch_bytes


def test_eager_code_holds_one_blocks_activations_at_a_time():
    held, peak = eager_bytes(deep_loss(dpt.recompute))
    assert held < 2 * INNER_BYTES
    assert peak < eager_bytes(deep_loss(call))[1] / 2


@pytest.mark.parametrize("outer", [call, dpt.recompute])
def test_a_step_holds_one_blocks_activations_at_a_time(outer, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "1")
    loss = deep_loss(dpt.recompute)
    assert planned_bytes(lambda x: outer(loss, x)) < planned_bytes(deep_loss(call)) / 2


def test_a_step_follows_what_the_function_reads():
    w, options = dpt.to_tensor([2.0], stop_gradient=False), {"power": 2}
    step = dpt.data_parallel(lambda: dpt.grad(dpt.recompute(lambda: w ** options["power"]), w))
    assert step()[0].item() == 4
    options["power"] = 3
    assert step()[0].item() == 12


def test_a_result_in_place_of_the_function_is_explained():
    with pytest.raises(TypeError, match=r"not Tensor\. Write recompute\(block, x\)"):
        dpt.recompute(dpt.ones([2]))


TEXT = {"vocab_size": 9, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
CONFIGS = {
    "llama": TEXT | {"intermediate_size": 8},
    "bert": TEXT | {"intermediate_size": 8},
    "gpt2": {"n_layer": 2, "n_embd": 12, "vocab_size": 9},
    "vit": TEXT | {"intermediate_size": 8, "image_size": 8, "patch_size": 4},
    "resnet": {"depths": [1, 1], "hidden_sizes": [4, 8], "embedding_size": 4},
}


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_of_models_recomputes_its_blocks(family):
    original = dpt.models.from_config({"model_type": family, **CONFIGS[family]}).train()
    original.gradient_checkpointing_enable()
    model = copy.deepcopy(original)
    x = np.resize(X, (2, 3, 8, 8)) if family in ("vit", "resnet") else np.array([[1, 5, 3]])

    @dpt.data_parallel(exec_strategy=UNCOMPILED)
    def step(x):
        return dpt.grad(model(x).sin().sum(), model.base.parameters()[0])[0]

    def outcome():
        dpt.seed(2)
        return step(x).numpy(), len({y.block for y in plan_of(step).program if y.block})

    recomputed, marks = outcome()
    model.gradient_checkpointing_disable()
    plain, no_marks = outcome()
    assert_array_equal(recomputed, plain)
    assert (marks, no_marks) == (4, 0)  # each block, and its gradient


def test_sharded_weights_keep_their_bits(monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    options = {"build_strategy": static.BuildStrategy(shard_parameters=True)}
    decorate = dpt.data_parallel(exec_strategy=UNCOMPILED, **options)
    assert_same_bits(lambda wrap: decorate(training("nested", wrap))(X))
