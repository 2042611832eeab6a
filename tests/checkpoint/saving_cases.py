"""Streamed and periodic saves, and signals in validation, on every rank of a job."""

import contextlib
import io
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt.checkpoint.background import wait_for_writes
from dpt.runtime.workers import signals
from tests.checkpoint.job_cases import RANK, SIZE, on_last_rank, small_files
from tests.checkpoint.machine import listed
from tests.checkpoint.test_bad_input import Picky
from tests.checkpoint.test_streaming import Wide
from tests.checkpoint.training import BATCHES, Run, Validated, sharded, stop_at


def large_tensors_are_handed_over_and_taken_back(folder, straight):
    first = Wide(folder, decorate=sharded, z=Picky("a")).step()
    first.checkpointer.save()
    assert all(x._storage().sharded_in for x in first.optimizer._slots.values() if x.ndim == 2)
    picky = Picky("b" if RANK == SIZE - 1 else "a")
    run, twin = (Wide(folder, 2, sharded, z=picky).step() for _ in range(2))
    for each in (run, twin):
        each.average["weight"] += RANK
    with pytest.raises((KeyError, ValueError), match="'a'"):
        run.checkpointer.restore()
    assert run.bits() == twin.bits()
    picky.name = "a"
    assert run.step().checkpointer.restore() and run.bits() == first.bits()
    assert run.step().bits() == first.step().bits()


def periodic_saves_go_by_rank_0s_clock(folder, straight):
    run = Run(folder, sharded, keep=None)
    run.checkpointer.save_every(minutes=1e6 if RANK else 1e-9)
    run.train(stop_at("step 8"))
    assert run.checkpointer.restore() and len(run.progress["losses"]) == 7 == len(listed(folder))
    assert Run(folder, sharded).resume().outcome() == straight


def a_failed_periodic_save_is_raised_everywhere(folder, straight):
    run = Run(folder, sharded).train(stop_at("epoch 0"))
    run.checkpointer.save_every(iterations=3)
    with small_files(), pytest.raises(OSError, match=folder.name):
        run.train(lambda place: wait_for_writes())
    assert len(run.progress["losses"]) == 9


def a_signal_in_validation_saves_the_end_of_the_pass(folder, straight):
    expected = Validated(folder / "straight", sharded).train().outcome()
    run = Validated(folder, sharded)
    with contextlib.redirect_stderr(io.StringIO()), pytest.raises(SystemExit, match="143"):
        run.train(on_last_rank(["validation 1, batch 0"], signal.SIGTERM))
    signals.stop_listening()
    assert len(run.progress["scores"]) <= 4 + 1
    assert Validated(folder, sharded).resume().outcome() == expected


def rank_0_saves_while_it_validates_alone(folder, straight):
    def at(place):
        if place == "validation 0" and RANK == 0:
            signal.raise_signal(signal.SIGUSR1)
            next(iter(dpt.io.DataLoader([0])))
            assert len(listed(folder)) == 1

    with contextlib.redirect_stderr(io.StringIO()):
        assert Run(folder, dpt.data_parallel).train(at).outcome() == straight


def rank_0_may_look_at_the_loader_alone(folder, straight):
    run, kept = Run(folder, sharded), []
    run.loader.batch_sampler = dpt.io.BatchSampler(run.loader.dataset, batch_size=5)

    def at(place):
        if place in ("step 5", "step 12") and RANK == 0:
            next(look := iter(run.loader))
            kept.extend([look] if place == "step 12" else [])

    assert len(run.train(at).progress["losses"]) == 20


def a_thread_may_read_the_loader(folder, straight):
    """It comes to the end of the pass before the last step on one rank, and after it on others."""
    run = Run(folder, dpt.data_parallel)
    batches, ids = iter(run.loader), np.arange(4)
    with ThreadPoolExecutor(1) as pool:
        for index in range(BATCHES):
            pool.submit(next, batches).result()
            if index == BATCHES - 1 and RANK == 0:
                pool.submit(list, batches).result()
            run.step(ids, ids % 3)
        assert not pool.submit(list, batches).result()


def sharded_weights_are_saved_in_the_background_and_taken_back(folder, straight):
    strategy = dpt.static.BuildStrategy(shard_parameters=True)
    picky = Picky("a")
    run = Wide(folder, decorate=dpt.data_parallel(build_strategy=strategy), z=picky).step()
    run.checkpointer.save_every(iterations=1)
    run.checkpointer.save_if_signalled()
    saved, later, picky.name = run.bits(), run.step().bits(), "b"
    with pytest.raises(KeyError):
        run.checkpointer.restore()
    assert run.bits() == later != saved
    picky.name = "a"
    assert run.checkpointer.restore() and run.bits() == saved


CASES = [
    large_tensors_are_handed_over_and_taken_back,
    periodic_saves_go_by_rank_0s_clock,
    a_failed_periodic_save_is_raised_everywhere,
    a_signal_in_validation_saves_the_end_of_the_pass,
    rank_0_saves_while_it_validates_alone,
    rank_0_may_look_at_the_loader_alone,
    a_thread_may_read_the_loader,
    sharded_weights_are_saved_in_the_background_and_taken_back,
]

if __name__ == "__main__":
    root = Path(sys.argv[1])
    straight = Run(root / "straight", sharded).train().outcome()
    for case in CASES:
        case(root / case.__name__, straight)
        dpt.distributed.barrier()
        if RANK == 0:
            print("passed", case.__name__, flush=True)
