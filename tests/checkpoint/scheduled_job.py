"""Under a launcher, it crashes once after a save. At step 12 it waits for a scheduler's signal."""

import os
import signal
import sys
import time

import dpt
from dpt.runtime.workers import signals
from tests.checkpoint.training import Run

run = Run(sys.argv[1], dpt.data_parallel)
has_resumed = run.checkpointer.restore()


def at(place):
    if place == "step 7":
        run.checkpointer.save()
    if place == "step 9" and not has_resumed and dpt.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if place == "before step 12":
        dpt.distributed.barrier()
        if dpt.distributed.get_rank() == 0:
            print("resumed" if has_resumed else "started", flush=True)
        while not signals.received:
            time.sleep(0.01)


run.train(at)
