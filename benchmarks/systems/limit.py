"""The limit: as many multiply-adds as a workload's products have, at the peak rate of all cores."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import WORKLOADS, serve

from collectives.cores import usable_cores
from dpt.backends.cpu.kernels import CONTRACTING, KernelFile

kernel = KernelFile(str(Path(__file__).resolve().with_suffix(".c")), (CONTRACTING,))
multiply_add = kernel.library().multiply_add
multiply_add.argtypes = ctypes.c_int64, ctypes.c_float, ctypes.POINTER(ctypes.c_float)
multiply_add.restype = ctypes.c_double


def run(turns: int) -> float:
    return multiply_add(turns, 0.5, ctypes.c_float())


cores = usable_cores()
turns = round(WORKLOADS[sys.argv[1]].flops() / run(1) / cores)
with ThreadPoolExecutor(cores) as pool:
    serve(lambda: sum(pool.map(run, [turns] * cores)), [()])
