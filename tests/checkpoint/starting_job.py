"""It gets a scheduler's signal while it starts, and looks at a batch before it restores."""

import sys
import time

import dpt
from dpt.runtime.workers import signals
from tests.checkpoint.machine import Counter

run = Counter(sys.argv[1], decorate=dpt.data_parallel)
dpt.distributed.barrier()
if dpt.distributed.get_rank() == 0:
    print("started", flush=True)
while not signals.received:
    time.sleep(0.01)
run.look()
run.restore()
run.train(1)
