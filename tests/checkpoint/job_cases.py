"""Cases that every rank of a job runs in turn, in bitwise mode. SIGTERM ends the last."""

import contextlib
import ctypes
import errno
import io
import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt import distributed
from dpt.runtime.workers import signals
from tests.checkpoint.machine import Machine, listed
from tests.checkpoint.training import Run, sharded, static_losses
from tests.checkpoint.twins import Trainer, freeze

RANK, SIZE = distributed.get_rank(), distributed.get_world_size()
LAG = 1 if SIZE > 1 else 0
"""Workers hear of a signal in the step after it."""


def on_last_rank(places, number):
    return lambda place: place in places and RANK == SIZE - 1 and signal.raise_signal(number)


def resume_from_another_worker_count(folder, straight):
    assert Run(folder.with_name("given"), sharded, seed=2).resume().outcome() == straight


def a_static_program_resumes(folder, straight):
    assert static_losses(folder, 0, 6)[3:] == static_losses(folder, 3, 6)


def only_rank_0_needs_the_folder(folder, straight):
    progress, mine = {"rank": RANK}, folder / str(RANK)
    checkpointer = dpt.Checkpointer(mine, progress=progress)
    checkpointer.save()
    assert checkpointer.restore() and progress == {"rank": 0}
    assert mine.exists() == (RANK == 0)


def all_ranks_save_to_one_path(folder, straight):
    for _ in range(5):
        dpt.save(np.full(10_000, RANK), folder / "file")
        assert len(set(dpt.load(folder / "file"))) == 1
    distributed.barrier()
    assert os.listdir(folder) == ["file"]


@contextlib.contextmanager
def small_files():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(folder):
    """Root heeds permissions too while it acts on files as another user."""
    set_file_user = ctypes.CDLL(None).setfsuid if os.geteuid() == 0 else lambda user: None
    folder.chmod(0o555)
    distributed.barrier()
    set_file_user(65534)
    yield
    set_file_user(0)
    folder.chmod(0o755)


def a_failed_save_is_raised_everywhere(folder, straight):
    progress = {"epoch": 1}
    checkpointer = dpt.Checkpointer(folder, keep=1, progress=progress)
    first, progress["epoch"] = checkpointer.save(), 2
    for trouble, code in ((small_files(), errno.EFBIG), (read_only(folder), errno.EACCES)):
        with trouble, pytest.raises(OSError, match=folder.name) as caught:
            checkpointer.save()
        assert caught.value.errno == code
    assert checkpointer.restore() and progress == {"epoch": 1}
    assert listed(folder) == [first.name]


def a_failed_restore_is_raised_everywhere(folder, straight):
    path = dpt.Checkpointer(folder, model=dpt.nn.Linear(2, 2)).save()
    model = dpt.nn.Linear(2, 3 if RANK == SIZE - 1 else 2)
    checkpointer, before = dpt.Checkpointer(folder, model=model), model.weight.tolist()
    with pytest.raises(ValueError, match=r"float32\[2, 2\] in the checkpoint"):
        checkpointer.restore()
    os.truncate(path, 100)
    with pytest.raises(ValueError, match="is damaged"):
        checkpointer.restore()
    assert model.weight.tolist() == before


def sigusr1_to_one_rank_saves_sharded_state_and_goes_on(folder, straight):
    run = Run(folder, sharded).train(on_last_rank(["step 3"], signal.SIGUSR1))
    assert run.outcome() == straight
    assert len(listed(folder)) == 1
    assert any(slot._storage().sharded_in for slot in run.optimizer._slots.values())
    assert run.checkpointer.restore() and len(run.progress["losses"]) == 3 + LAG
    assert run.train().outcome() == straight


def an_untraced_step_carries_a_signal_too(folder, straight):
    run = Run(folder, lambda step: dpt.data_parallel(step, trace=False) if SIZE > 1 else step)
    run.progress["epoch"] = 3
    run.train(on_last_rank(["before step 2"], signal.SIGUSR1))
    assert run.checkpointer.restore() and len(run.progress["losses"]) == 2


def a_reordered_model_gets_its_moments_and_stays_unfrozen(folder, straight):
    def started(order):
        trainer = Trainer(folder, order, decorate=sharded)
        freeze(trainer.model.a)
        trainer.checkpointer.restore()
        return trainer

    first = started("abc")
    freeze(first.model.a, False)
    first.train(3).checkpointer.save()
    assert first.train(1).weights() == started("bac").train(1).weights()


def no_order_of_events_loses_training(folder, straight):
    with contextlib.redirect_stderr(io.StringIO()):  # its warnings, and its reports of signals
        Machine(folder, SIZE, dpt.data_parallel).go(25)
    signals.stop_listening()


CASES = [
    resume_from_another_worker_count,
    a_static_program_resumes,
    only_rank_0_needs_the_folder,
    all_ranks_save_to_one_path,
    a_failed_save_is_raised_everywhere,
    a_failed_restore_is_raised_everywhere,
    sigusr1_to_one_rank_saves_sharded_state_and_goes_on,
    an_untraced_step_carries_a_signal_too,
    a_reordered_model_gets_its_moments_and_stays_unfrozen,
    no_order_of_events_loses_training,
]

if __name__ == "__main__":
    root = Path(sys.argv[1])
    for case in CASES:
        case(root / case.__name__, dpt.load(root / "straight"))
        distributed.barrier()
        if RANK == 0:
            print("passed", case.__name__, flush=True)
    moment = f"before step {7 + SIZE - 1 - RANK}"  # each rank gets the signal at its own moment
    Run(root / "stopped", sharded).train(
        lambda place: place == moment and signal.raise_signal(signal.SIGTERM)
    )
