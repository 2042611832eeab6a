"""Reads far more than it may hold, then exits while a read is stuck."""

import itertools
import resource
import sys
import threading

import numpy as np
import psutil

import dpt
from dpt.io import DataLoader

ROOM, ROW = 128 << 20, 1 << 14
ROWS = 2 * ROOM // (4 * ROW)


class Rows(dpt.io.IterableDataset):
    def __iter__(self):
        return (np.ones(ROW, np.float32) for _ in range(ROWS))


class Stuck(dpt.io.IterableDataset):
    def __iter__(self):
        yield 0
        is_stuck.set()
        threading.Event().wait()


with open(sys.argv[1], "ab") as file:
    file.truncate(64 * ROOM)  # a hole, which takes no disk
mapped = np.memmap(sys.argv[1], np.float32, "r").reshape(-1, ROW)
step = dpt.data_parallel(lambda x: (x[:, 0] + 1).sum())
step(np.ones((16, ROW), np.float32))

# The limit counts what the process allocates, and not a file's pages, which the system may drop.
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + ROOM, -1))
loader = DataLoader(dpt.io.TensorDataset([mapped]), batch_size=16, shuffle=True, num_workers=1)
assert sum(float(step(x)) for (x,) in itertools.islice(loader, 32)) == 32 * 16
loader = DataLoader(Rows(), batch_size=16, shuffle_buffer=64, num_workers=1)
assert sum(float(step(x)) for x in loader) == 2 * ROWS
try:
    np.ones(2 * ROOM, np.uint8)
except MemoryError:
    print("the limit holds")

is_stuck, batches = threading.Event(), iter(DataLoader(Stuck(), num_workers=1))
next(batches)
is_stuck.wait()
