"""No order of signals, looks, saves and restarts puts older state in the place of trained state."""

import contextlib
import shutil
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt.runtime.workers import signals
from tests.checkpoint.machine import Counter, Machine, listed, on_disk, steps_in
from tests.checkpoint.training import Run, Stop


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_signals_looks_saves_and_restarts(tmp_path, seed):
    Machine(tmp_path, seed).go(30)


@pytest.fixture
def used(tmp_path):
    Counter(tmp_path).train(5)
    signals.stop_listening()
    with warnings.catch_warnings(action="error"):
        yield tmp_path


TRAINED = {"checkpoint-000004.safetensors": 12, "checkpoint-000005.safetensors": 15}


def test_a_signal_before_restore_writes_nothing(used, capsys):
    run = Counter(used)
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run.look()
    assert listed(used) == list(TRAINED)
    assert "nothing newer to save" in capsys.readouterr().err


def test_a_signal_after_a_warm_up_step_begins_no_run(used):
    run = Counter(used)
    run.look()
    run.step()
    signal.raise_signal(signal.SIGUSR1)
    with pytest.warns(RuntimeWarning, match="saved as set-aside"):
        run.look()
    assert run.restore() and run.steps == 15


def test_a_save_before_restore_is_set_aside(used):
    run = Counter(used)
    with pytest.warns(RuntimeWarning, match=r"call restore\(\) before save") as said:
        assert steps_in(run.save()) == 0
    assert said[0].filename == __file__ and on_disk(used) == TRAINED
    assert run.restore() and run.steps == 15


def test_a_save_after_a_restore_that_failed_is_set_aside(used):
    run = Counter(used, "model")
    with pytest.raises(ValueError, match="It has the parts"):
        run.restore()
    with pytest.warns(RuntimeWarning, match="set-aside"):
        run.save()
    assert on_disk(used) == TRAINED


def test_a_run_may_go_back_to_its_own_start(used):
    run = Counter(used)
    with pytest.warns(RuntimeWarning, match="saved as set-aside"):
        run.save()
    run.step()
    with pytest.warns(RuntimeWarning, match="Restored this run's own"):
        assert run.restore() and run.steps == 0


def test_a_run_that_trains_afresh_is_resumed_and_never_deletes_the_earlier_one(used):
    with pytest.warns(RuntimeWarning, match="begins a new run.*did not resume") as said:
        Counter(used).train(3)
    assert len(said) == 1
    run = Counter(used)
    with pytest.warns(RuntimeWarning, match=r"not go on from checkpoint-000005\S*, at epoch 5"):
        assert run.restore() and run.steps == 9
    run.train(4)
    assert list(on_disk(used).values()) == [12, 15, 18, 21] and on_disk(used).keys() > {*TRAINED}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("trains", [True, False])
def test_a_new_checkpointer_for_each_save(tmp_path, trains):
    trainer, progress = Counter(tmp_path / "unused"), {}
    parts = {"model": trainer.model} if trains else {}
    for progress["count"] in range(3):
        trainer.step()
        dpt.Checkpointer(tmp_path, progress=progress, **parts).save()
    progress["count"] = None
    assert dpt.Checkpointer(tmp_path, progress=progress, **parts).restore()
    assert progress == {"count": 2}


def test_going_back_by_moving_the_newest_away(used):
    (used / max(TRAINED)).rename(used / "bad")
    run = Counter(used)
    assert run.restore() and run.steps == 12
    run.train(3)
    assert list(on_disk(used).values()) == [18, 21]


def test_going_back_by_copying_a_checkpoint_deletes_none_that_came_after_it(used):
    shutil.copy(used / min(TRAINED), used / "checkpoint-000006.safetensors")
    run = Counter(used)
    with pytest.warns(RuntimeWarning, match="did not go on from checkpoint-000005"):
        assert run.restore() and run.steps == 12
    run.train(4)
    assert list(on_disk(used).values()) == [12, 15, 12, 21, 24]


@pytest.mark.parametrize("restores", [True, False])
def test_going_back_by_hand_deletes_none_that_came_after(used, restores):
    run, parts = Counter(used), dpt.load(used / min(TRAINED))["parts"]
    if restores:
        run.restore()
    run.model.set_state_dict(parts["model"])
    run.progress.update(parts["progress"])
    with pytest.warns(RuntimeWarning, match="begins a new run"):
        run.save()
    run.train(4)
    assert list(on_disk(used).values()) == [12, 15, 21, 24]


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_job_that_was_overtaken_does_not_hide_the_other(used, epochs):
    slow, fast = Counter(used), Counter(used)
    assert slow.restore() and fast.restore()
    fast.train(3)
    for _ in range(epochs):
        slow.epoch()
    with pytest.warns(RuntimeWarning, match="set-aside"):
        slow.save()
    assert list(on_disk(used).values()) == [21, 24]


def test_version_1_is_deleted_only_by_a_run_that_is_as_far(tmp_path):
    def resumed(epochs):
        sample = dpt.load(Path(__file__).with_name("version_1") / "checkpoint-000001.safetensors")
        folder = tmp_path / str(epochs)
        for number, sample["parts"]["progress"]["epoch"] in enumerate(epochs, 1):
            dpt.save(sample, folder / f"checkpoint-{number:06}.safetensors")
        run = Run(folder, keep=1)
        run.checkpointer.restore()
        run.checkpointer.save()
        return sorted(int(x.stem[-1]) for x in folder.glob("checkpoint-*"))

    assert resumed([1, 2]) == [3]
    assert resumed([50, 0]) == [1, 3]  # as that version's signal before restore() left a folder


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unused")).train().outcome()


@pytest.mark.parametrize("place", ["step 7", "epoch 1"])
def test_looks_and_saves_after_a_restore_cost_no_batch(tmp_path, straight, place):
    Run(tmp_path).save_at(place)
    run = Run(tmp_path)
    run.checkpointer.restore()
    for _ in range(3):
        next(iter(run.loader))
    run.checkpointer.save()
    assert run.train().outcome() == straight == Run(tmp_path).resume().outcome()


@pytest.mark.parametrize("is_signalled", [False, True])
@pytest.mark.parametrize("place", ["step 7", "validation 1", "epoch 1"])
def test_a_look_in_mid_run_is_not_taken_for_the_loop(tmp_path, place, is_signalled):
    def at(here):
        if here == place:
            if is_signalled:
                signal.raise_signal(signal.SIGTERM)
            next(iter(run.loader))
            if not is_signalled:
                run.checkpointer.save()
                raise Stop

    run = Run(tmp_path)
    with contextlib.suppress(SystemExit):
        run.train(at)
    assert np.bincount(Run(tmp_path).resume().progress["ids"]).tolist() == [4] * 23
