import multiprocessing
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt import nn, static
from dpt.testing import runs
from tests.checkpoint.training import BATCHES, SAMPLES, Model, Run, Stop, static_losses


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unused")).train().outcome()


@pytest.mark.parametrize("place", ["step 7", "step 10", "validation 1", "epoch 1", "epoch 3"])
def test_a_resumed_run_equals_a_straight_one_bit_for_bit(tmp_path, straight, place):
    Run(tmp_path).save_at(place)
    assert Run(tmp_path, seed=2).resume().outcome() == straight
    assert sorted(straight["ids"]) == sorted([*range(SAMPLES)] * 4)


def test_a_checkpoint_saved_right_after_a_restore_is_as_good(tmp_path, straight):
    Run(tmp_path).save_at("step 7")
    run = Run(tmp_path)
    run.checkpointer.restore()
    run.checkpointer.save()
    assert Run(tmp_path).resume().outcome() == straight


def test_a_run_goes_back_from_inside_its_loop(tmp_path, straight):
    run, pending = Run(tmp_path), ["step 6", "step 9"]

    def at(place):
        if place in pending:
            pending.remove(place)
            run.checkpointer.save() if pending else run.checkpointer.restore()

    assert run.train(at).outcome() == straight and not pending


def test_a_loop_that_an_exception_ended_can_still_be_saved(tmp_path, straight):
    run = Run(tmp_path).save_at("step 7")
    run.checkpointer.save()
    assert Run(tmp_path).resume().outcome() == straight


@pytest.mark.parametrize("place", ["step 7", "step 9", "epoch 1"])
def test_a_look_at_one_batch_after_a_restore_costs_nothing(tmp_path, straight, place):
    Run(tmp_path).save_at(place)
    run = Run(tmp_path)
    run.checkpointer.restore()
    next(iter(run.loader))
    assert run.train().outcome() == straight


def test_a_resumed_epoch_that_the_script_cuts_short_is_not_repeated(tmp_path, straight):
    Run(tmp_path).save_at("step 7")
    run = Run(tmp_path)
    run.checkpointer.restore()
    next(iter(run.loader))
    run.progress["epoch"] += 1
    assert [x for ids, _ in run.loader for x in ids.tolist()] == straight["ids"][46:69]


def test_version_1_resumes(tmp_path, straight):
    shutil.copy(Path(__file__).with_name("version_1") / "checkpoint-000001.safetensors", tmp_path)
    run = Run(tmp_path, seed=2)
    assert run.checkpointer.restore() and len(run.progress["losses"]) == 7
    assert run.train().progress["ids"] == straight["ids"]
    np.testing.assert_allclose(run.progress["losses"], straight["losses"], rtol=1e-4)


@pytest.mark.parametrize("decorate", [lambda f: f, dpt.data_parallel], ids=["eager", "traced"])
def test_gradients_that_are_being_accumulated(tmp_path, decorate):
    def run(first, last):
        model = Model()
        adam = dpt.optimizer.Adam(0.1, parameters=model.parameters(), lazy_mode=True)
        backward = decorate(lambda ids: model(ids).square().mean().backward())
        checkpointer = dpt.Checkpointer(tmp_path, model=model, adam=adam)
        if first:
            assert checkpointer.restore()
        for index in range(first, last):
            backward(np.arange(3) + 2 * index)
            if index % 2:
                adam.step()
                adam.clear_grad()
            if index == 2:
                checkpointer.save()
        return [x.tolist() for x in model.parameters()]

    assert run(0, 6) == run(3, 6)


def test_a_cleared_gradient_still_counts_as_zeros(tmp_path):
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    first.weight.sum().backward()
    first.clear_gradients()
    second.bias.sum().backward()
    dpt.Checkpointer(tmp_path, model=first).save()
    dpt.Checkpointer(tmp_path, model=second).restore()
    assert second.weight.grad.tolist() == [[0]] and second.bias.grad is None


def test_a_static_program_with_a_seed_of_its_own(tmp_path):
    assert static_losses(tmp_path, 0, 6)[3:] == static_losses(tmp_path, 3, 6)


def test_a_clone_for_testing_need_not_be_a_part(tmp_path):
    def masks(first):
        main = static.Program()
        main.random_seed = 5
        with static.program_guard(main, static.Program()), static.scope_guard(static.Scope()):
            dropped = nn.functional.dropout(static.data("x", [-1, 32]))
            programs, feed = (main.clone(for_test=True), main), {"x": np.ones((1, 32), "f4")}
            checkpointer, executor = dpt.Checkpointer(tmp_path, program=main), static.Executor()
            assert checkpointer.restore() == bool(first)
            for index in range(first, 4):
                yield [executor.run(program, feed, [dropped])[0].tolist() for program in programs]
                if index == 1:
                    checkpointer.save()

    dpt.enable_static()
    straight = list(masks(0))
    assert straight[:2] != straight[2:] == list(masks(2))


def test_dicts_and_their_tensors_are_restored_in_place(tmp_path):
    total, inner = dpt.to_tensor(1.0), {"best": float("inf")}
    progress = {"total": total, "inner": inner, "other": dpt.to_tensor(2.0)}
    checkpointer = dpt.Checkpointer(tmp_path / "new", progress=progress)
    assert not checkpointer.restore()
    checkpointer.save()
    total.set_value(5.0)
    inner["best"], progress["later"], progress["other"] = 0.1, 1, total
    assert checkpointer.restore()
    assert (float(total), float(progress["other"]), inner) == (1, 2, {"best": float("inf")})
    assert list(progress) == ["total", "inner", "other"]


def test_a_key_that_is_new_in_the_script_stays_but_a_deleted_one_does_not_return(tmp_path):
    def resumed(**new):
        progress = {"epoch": 0, "queue": {"a": 1, "b": 2, **new}, **new}
        checkpointer = dpt.Checkpointer(tmp_path, progress=progress)
        checkpointer.restore()
        return progress, checkpointer

    progress, checkpointer = resumed()
    progress["epoch"] = 4
    del progress["queue"]["a"]
    for _ in range(2):
        checkpointer.save()
        progress, checkpointer = resumed(patience=3)
        assert progress == {"epoch": 4, "queue": {"b": 2, "patience": 3}, "patience": 3}


def test_a_check_starts_afresh_and_writes_nothing(tmp_path):
    Run(tmp_path).save_at("step 2")
    with runs.Run(1).watching():
        checkpointer = Run(tmp_path).checkpointer
        assert checkpointer.restore() is False and checkpointer.save() is None
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1


@pytest.mark.parametrize(
    ("place", "steps"), [("before step 7", 7), ("step 10", 10), ("validation 0", BATCHES)]
)
def test_sigterm_saves_once_the_iteration_is_over(tmp_path, straight, place, steps):
    run = Run(tmp_path)
    with pytest.raises(SystemExit, match="143"):
        run.train(lambda here: here == place and signal.raise_signal(signal.SIGTERM))
    run = Run(tmp_path)
    assert run.checkpointer.restore() and len(run.progress["losses"]) == steps
    assert run.train().outcome() == straight


def test_a_validation_loop_may_mark_its_iterations(tmp_path, straight):
    run = Run(tmp_path)

    def at(place):
        if place == "validation 1":
            signal.raise_signal(signal.SIGTERM)
            run.checkpointer.save_if_signalled()

    with pytest.raises(SystemExit, match="143"):
        run.train(at)
    assert run.progress["epoch"] == 1
    assert Run(tmp_path).resume().outcome() == straight


def test_a_loop_without_a_loader_marks_its_iterations(tmp_path):
    progress, saved_by_then = {"step": 0}, []
    checkpointer = dpt.Checkpointer(tmp_path, progress=progress)
    signal.signal(signal.SIGUSR1, lambda *_: saved_by_then.extend(tmp_path.glob("checkpoint-*")))
    for step in range(1, 5):
        if step == 3:
            signal.raise_signal(signal.SIGUSR1)
        progress["step"] = step
        checkpointer.save_if_signalled()
    assert list(tmp_path.glob("checkpoint-*")) == saved_by_then != []
    assert checkpointer.restore() and progress == {"step": 3}


def test_a_signal_goes_to_the_checkpointer_that_resumes(tmp_path):
    run = Run(tmp_path / "best")
    dpt.Checkpointer(tmp_path / "last", loader=run.loader).restore()

    def at(place):
        if place == "step 2":
            raise Stop

    signal.raise_signal(signal.SIGUSR1)
    run.train(at)
    assert [x.name for x in tmp_path.iterdir()] == ["last"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigterm_still_ends_a_forked_child(tmp_path):
    Run(tmp_path)
    child = multiprocessing.get_context("fork").Process(
        target=signal.raise_signal, args=[signal.SIGTERM]
    )
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGTERM
