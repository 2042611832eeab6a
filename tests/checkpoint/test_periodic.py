"""`save_every`, and a signal that comes between two passes of the loop."""

import contextlib
import copy
import errno
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dpt
from dpt.checkpoint import checkpointer, folder
from dpt.checkpoint.background import wait_for_writes
from tests import jobs
from tests.checkpoint.machine import Counter, on_disk
from tests.checkpoint.training import Run, Validated, stop_at


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unused")).train().outcome()


@pytest.fixture
def gate(monkeypatch):
    """Writes in the background wait for it, and then raise its `error`, if any."""
    gate, save = threading.Event(), folder.save_as_version
    gate.error = None

    def gated(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert gate.wait(60)
            if gate.error:
                raise gate.error
        save(*arguments)

    monkeypatch.setattr(folder, "save_as_version", gated)
    yield gate
    gate.set()
    wait_for_writes()


@pytest.mark.parametrize("decorate", [lambda f: f, dpt.data_parallel], ids=["eager", "traced"])
def test_training_goes_on_and_the_file_is_that_of_save(tmp_path, gate, decorate):
    run = Run(tmp_path / "a", decorate)
    run.checkpointer.save_every(iterations=7)
    run.train(stop_at("step 13"))
    assert not list(tmp_path.glob("a/checkpoint-*"))
    gate.set()
    wait_for_writes()
    Run(tmp_path / "b", decorate).save_at("step 7")
    periodic, by_hand = (tmp_path / x / "checkpoint-000001.safetensors" for x in "ab")
    assert periodic.read_bytes() == by_hand.read_bytes()


def test_without_room_it_saves_in_the_foreground(tmp_path, gate, monkeypatch, straight):
    monkeypatch.setattr(checkpointer, "free_bytes", lambda: 100)
    run = Run(tmp_path)
    run.checkpointer.save_every(iterations=5)
    run.train(stop_at("step 12"))
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2
    assert Run(tmp_path).resume().outcome() == straight


@pytest.mark.parametrize("action", ["save", "restore", "another's restore", "sigterm"])
def test_a_write_in_flight_comes_first(tmp_path, gate, action):
    run = Counter(tmp_path)
    run.checkpointer.save_every(iterations=2)
    run.epoch()
    threading.Timer(0.05, gate.set).start()
    if action == "save":
        run.save()
    elif action == "sigterm":
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            run.epoch()
    else:
        run = run if action == "restore" else Counter(tmp_path)
        assert run.restore() and run.steps == 2
    assert list(on_disk(tmp_path).values()) == ([2] if "restore" in action else [2, 3])


def test_a_failed_write_is_raised_at_the_next_iteration_and_stops_no_save(tmp_path, gate):
    gate.error = OSError(errno.ENOSPC, "No space")
    gate.set()
    run = Counter(tmp_path)
    run.checkpointer.save_every(iterations=2)
    with pytest.raises(OSError, match="No space"):
        run.epoch(within=wait_for_writes)
    assert run.steps == 3
    for _ in zip(range(1), run.loader, strict=False):
        run.step()
    run.look()  # that pass was an iteration too
    with pytest.warns(RuntimeWarning, match="periodic checkpoint was not saved.*No space"):
        run.save()
    assert list(on_disk(tmp_path).values()) == [4]


def test_a_loop_without_a_loader_and_warnings_from_the_background(tmp_path):
    dpt.Checkpointer(tmp_path, progress={"step": 0}).save()
    progress = {"step": 0}
    periodic = dpt.Checkpointer(tmp_path, progress=progress)
    periodic.save_every(minutes=60, iterations=3)
    with pytest.warns(RuntimeWarning, match="begins a new run") as said:
        for progress["step"] in range(1, 9):
            periodic.save_if_signalled()
    assert said[0].filename == __file__
    assert periodic.restore() and progress == {"step": 6}


@pytest.mark.parametrize(
    "options", [{}, {"minutes": 0}, {"minutes": "1"}, {"iterations": 0}, {"iterations": 1.5}]
)
def test_a_bad_interval(tmp_path, options):
    with pytest.raises((TypeError, ValueError)):
        dpt.Checkpointer(tmp_path, progress={}).save_every(**options)
    assert not list(tmp_path.iterdir())


ENDS_AT_ONCE = """
import sys, time, dpt
from dpt.checkpoint import folder
save = folder.save_as_version
def slow(version, contents, path):
    time.sleep(0.1)
    save(version, contents, path.parent if "bad" in contents["parts"] else path)
folder.save_as_version = slow
for name in ("bad", "good"):
    checkpointer = dpt.Checkpointer(f"{sys.argv[1]}/{name}", **{name: {"x": 1}})
    checkpointer.save_every(iterations=1)
    checkpointer.save_if_signalled()
"""


def test_exit_waits_for_the_write_and_reports_a_failure(tmp_path):
    job = jobs.run(["-c", ENDS_AT_ONCE, tmp_path], 1, "cpu_num")
    assert job.stderr.count("periodic checkpoint was not saved") == 1
    (path,) = (tmp_path / "good").iterdir()  # the lock has gone too
    assert dpt.load(path)["parts"] == {"good": {"x": 1}}


@pytest.mark.parametrize("call", ["restore", "save_every"])
def test_a_cell_that_is_run_again_takes_over_the_periodic_saves(tmp_path, call):
    run = Counter(tmp_path, keep=None)
    run.checkpointer.save_every(iterations=2)
    run.model = dpt.nn.Linear(1, 1, dpt.nn.initializer.Constant(10), bias_attr=False)
    run.optimizer = dpt.optimizer.SGD(1, parameters=run.model.parameters())
    parts = {name: vars(run)[name] for name in ("model", "optimizer", "loader", "progress")}
    again = dpt.Checkpointer(tmp_path, None, **parts)
    again.restore() if call == "restore" else again.save_every(iterations=2)
    run.epoch()
    signal.raise_signal(signal.SIGUSR1)
    run.validate()
    assert list(on_disk(tmp_path).values()) == [12, 13]


def test_a_failed_restore_takes_over_no_saves(tmp_path):
    run = Counter(tmp_path).train(1)
    with pytest.raises(ValueError, match="Cannot restore"):
        dpt.Checkpointer(tmp_path, loader=run.loader).restore()
    signal.raise_signal(signal.SIGUSR1)
    run.epoch()
    assert list(on_disk(tmp_path).values()) == [3, 3]


def test_a_thread_that_reads_ahead_saves_nothing(tmp_path):
    run = Counter(tmp_path)
    run.checkpointer.save_every(iterations=1)
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="another thread"):
        pool.submit(list, run.loader).result()
    wait_for_writes()
    assert not on_disk(tmp_path)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_loader_and_its_checkpointer_can_be_copied(tmp_path, clone):
    run = Counter(tmp_path, keep=None)
    run.checkpointer.save_every(iterations=2)
    run.epoch()
    loader, twin = clone(run.loader), clone(run)
    assert len(list(loader)) == 3
    twin.epoch()
    wait_for_writes()
    assert list(on_disk(tmp_path).values()) == [2]
    signal.raise_signal(signal.SIGUSR1)
    twin.epoch()
    assert list(on_disk(tmp_path).values()) == [2, 6] and run.steps == 3


def terminate_at(wanted):
    return lambda place: place == wanted and signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("counts_first", [False, True])
def test_sigterm_in_validation_saves_soon_and_the_resumed_run_is_the_same(tmp_path, counts_first):
    def started():
        run = Validated(tmp_path, counts_first=counts_first)
        run.checkpointer.restore()
        return run

    expected = started().train().outcome()
    for _ in range(2):  # the second time, in the validation that it has resumed
        run = started()
        with pytest.raises(SystemExit, match="143"):
            run.train(terminate_at("validation 1, batch 1"))
        assert len(run.progress["scores"]) == 4 + 2
    assert started().train().outcome() == expected


@pytest.mark.parametrize("change", ["eager", "step"])
def test_once_the_weights_have_changed_a_signal_waits_for_the_loop(tmp_path, change):
    run = Counter(tmp_path, decorate=dpt.data_parallel if change == "step" else lambda f: f)
    run.epoch()
    run.step()
    signal.raise_signal(signal.SIGTERM)
    run.validate()
    assert not on_disk(tmp_path)
    with contextlib.suppress(SystemExit):
        run.epoch()
    assert list(on_disk(tmp_path).values()) == [4]
