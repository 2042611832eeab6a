"""What launched workers do with sharded weights outside steps. Run as a script, in a folder."""

import os
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from collectives import CollectiveError
from tests.sharded.training import SHARDED, Run, batch

RANK = dpt.distributed.get_rank()


def is_sharded(tensor):
    storage = tensor._storage()
    return storage.sharded_in and not storage._snapshots


def eager_code_on_all_ranks_sees_whole_weights_and_leaves_them_sharded():
    plain, run = Run(), Run(SHARDED)
    for each in (plain, run):
        dpt.seed(2)
        each.train()
        each.model.eval()
    assert_allclose(run.weights(), plain.weights(), rtol=1e-9)
    assert_allclose(run.model.first(np.ones(6)), plain.model.first(np.ones(6)), rtol=1e-9)
    dpt.save(run.model.state_dict(), f"weights{RANK}")
    assert_array_equal(dpt.load(f"weights{RANK}")["frozen.weight"], plain.model.frozen.weight)
    assert all(is_sharded(x) for x in run.model.parameters() if x.ndim > 1)


def a_compiled_function_follows_the_sharded_weights():
    run = Run(SHARDED)
    predict = dpt.jit.compile(lambda x: run.model.first(x))
    for _ in range(2):
        run.train()
        assert_allclose(predict(np.ones((1, 6))), run.model.first(np.ones((1, 6))), rtol=1e-9)
    assert is_sharded(run.model.first.weight)


def a_compiled_function_keeps_no_whole_weight():
    layer, x = dpt.nn.Linear(500, 500), np.ones((2, 500))
    dpt.data_parallel(lambda x: layer(x), build_strategy=SHARDED)(x)
    predict = dpt.jit.compile(lambda x: layer(x))
    tracemalloc.start()
    predict(x)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500 * 500 * 8 / 2


def a_forked_child_cannot_read_for_its_parent():
    run = Run(SHARDED)
    run.train()
    before = run.weights()
    if not (child := os.fork()):
        try:
            run.weights()
        except RuntimeError as error:
            os._exit(int("forked process" not in str(error)))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(run.weights(), before)


def a_step_takes_the_place_of_a_write_to_some_rows():
    weight = dpt.to_tensor(np.zeros((96, 96)), stop_gradient=False)
    optimizer = dpt.optimizer.SGD(1.0, parameters=[weight])

    @dpt.data_parallel(build_strategy=SHARDED)
    def step(x):
        (weight.sum() * x).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(2):  # a new trace would carry out the write
        step(np.ones(2))
    with dpt.no_grad():
        weight[1] = 5.0
    step(np.ones(2))
    assert_array_equal(weight.detach()[1], np.full(96, 3.0))


def reads_that_do_not_match_are_errors():
    run = Run(SHARDED)
    run.train()
    before = run.weights()
    with pytest.raises(CollectiveError, match="must run on every rank"):
        (run.model.second if RANK else run.model.first).weight.numpy()
    with pytest.raises(CollectiveError, match="rank 0: a read of the sharded weight"):
        run.train() if RANK else run.model.first.weight.numpy()
    assert_array_equal(run.weights(), before)


def a_write_by_one_rank_counts_if_that_is_rank_0():
    results = []
    for strategy in (None, SHARDED):
        run = Run(strategy)
        for writer in (0, 1):
            run.train()
            if writer == RANK:
                run.model.first.weight.set_value(np.full((6, 6), 0.1 + writer))
        with dpt.no_grad():
            run.model.second.weight[1:3] = 0.5  # on all ranks, since it reads the other rows
        assert (run.model.second.weight.numpy()[1] == 0.5).all()
        results.append(run.train())
    assert_allclose(*results, rtol=1e-9)


def a_bad_id_changes_nothing():
    run = Run(SHARDED)
    run.train()
    before, (items, words, images) = run.weights(), batch(0)
    items[-1, -1] = 23
    with pytest.raises(ValueError, match="Id 23 is outside"):
        run.step(items, words, images)
    assert_array_equal(run.weights(), before)


def a_checkpoint_moves_between_options_bit_for_bit():
    os.environ["DPT_BITWISE_SHARDS"] = "4"
    straight = Run()
    straight.train(range(6))
    for start, strategy in zip((0, 2, 4), (SHARDED, None, SHARDED), strict=True):
        run = Run(strategy)
        checkpointer = run.checkpointer("run")
        assert checkpointer.restore() == bool(start)
        if start and strategy:
            state = [*run.model.parameters(), *run.optimizer._slots.values()]
            assert all(is_sharded(x) for x in state if x.ndim > 1)
        run.train(range(start, start + 2))
        checkpointer.save()
    run.train([9])
    assert checkpointer.restore()
    assert_array_equal(run.weights(), straight.weights())
    del os.environ["DPT_BITWISE_SHARDS"]


class Stubborn:
    def state_dict(self):
        return {"is_saved": True}

    def set_state_dict(self, state):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == 1 and RANK == 1:
            raise ValueError("not today")


def a_failed_restore_leaves_the_shards_as_they_were():
    twin = Run(SHARDED)
    losses, run = twin.train(range(4)), Run(SHARDED)
    parts = {"model": run.model, "optimizer": run.optimizer, "other": Stubborn()}
    checkpointer = dpt.Checkpointer("failing", **parts)
    checkpointer.save()  # of an optimizer without state
    run.train(range(2))
    with pytest.raises(ValueError, match="not today"):
        checkpointer.restore()
    assert run.train(range(2, 4)) == losses[2:]
    assert_array_equal(run.weights(), twin.weights())


def fit_saves_sharded_weights():
    rng, results = np.random.default_rng(0), []
    data = dpt.io.TensorDataset([rng.normal(size=(6, 4)), rng.integers(0, 3, 6)])
    for folder, strategy in {"plain": None, "sharded": SHARDED}.items():
        dpt.seed(0)
        model = dpt.Model(dpt.nn.Linear(4, 3))
        optimizer = dpt.optimizer.Adam(parameters=model.parameters())
        model.prepare(optimizer, dpt.nn.CrossEntropyLoss(), build_strategy=strategy)
        model.fit(data, data, batch_size=3, epochs=2, save_dir=folder, verbose=0)
        results.append(dpt.load(f"{folder}/final.pdparams")["weight"])
    assert is_sharded(model.network.weight)
    assert_allclose(*results, rtol=1e-9)


if __name__ == "__main__":
    dpt.set_default_dtype("float64")
    eager_code_on_all_ranks_sees_whole_weights_and_leaves_them_sharded()
    a_compiled_function_follows_the_sharded_weights()
    a_compiled_function_keeps_no_whole_weight()
    a_forked_child_cannot_read_for_its_parent()
    a_step_takes_the_place_of_a_write_to_some_rows()
    reads_that_do_not_match_are_errors()
    a_write_by_one_rank_counts_if_that_is_rank_0()
    a_bad_id_changes_nothing()
    a_checkpoint_moves_between_options_bit_for_bit()
    a_failed_restore_leaves_the_shards_as_they_were()
    fit_saves_sharded_weights()
    print("passed", file=sys.stderr)
