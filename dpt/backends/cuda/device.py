"""A worker's GPU."""

import atexit
import contextlib
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np

from collectives import gpus
from collectives.gpus import GpuError
from dpt.ops.checks import DataError
from dpt.tensor.device import Array, Device

_NO_MEMORY = 2  # the status when CUDA itself, not CuPy's pool, lacks memory for a graph or a kernel


class GpuMemoryError(GpuError, MemoryError):
    """The error for a card that has too little memory left."""


class Gpu(Device):
    backend = "dpt.backends.cuda.lowering:CudaBackend"
    _in_use: ClassVar[int | None] = None

    def __init__(self, index: int | None) -> None:
        if Gpu._in_use is not None and index not in (None, Gpu._in_use):
            raise GpuError(
                f"This process works on GPU {Gpu._in_use}, and cannot use GPU {index} too. For "
                "several GPUs, run `dpt-launch --device gpu` and name no number."
            )
        Gpu._in_use = gpus.select(Gpu._in_use if index is None else index)
        from dpt.backends.cuda.arrays import Arrays  # only now is CuPy known to be there

        self.name, self.xp = f"gpu:{Gpu._in_use}", Arrays()
        self._card = self.xp.cuda.Device(Gpu._in_use)
        self._deferred_checks: deque[Callable[[], None]] = deque()
        atexit.register(self._await_at_exit)

    def upload(self, array: np.ndarray) -> Array:
        with self.working():
            # CuPy would fill a 0-d array with its number, and clear it for -0.0.
            return self.xp.asarray(np.ravel(array)).reshape(np.shape(array))

    def download(self, array: Array) -> np.ndarray:
        with self.working():
            self.await_checks()
            return array.get()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._card.use()  # each thread has a current card of its own
        try:
            yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise self._out_of_memory(error) from None
        except (
            self.xp.cuda.runtime.CUDARuntimeError,
            self.xp.cuda.driver.CUDADriverError,
        ) as error:
            if error.status != _NO_MEMORY:
                raise
            raise self._out_of_memory(error) from None

    def _out_of_memory(self, cause: Exception) -> GpuMemoryError:
        try:
            free, total = (size / 2**30 for size in self._card.mem_info)
            amount = f", with {free:.1f} of {total:.1f} GiB free"
        except self.xp.cuda.runtime.CUDARuntimeError:  # others have left too little even to start
            amount = ""
        return GpuMemoryError(
            f"{self.name} is out of memory{amount}. Use a smaller batch, micro_batches, dpt.amp or "
            f"ReduceStrategy.Reduce, and see with `nvidia-smi` what else is on the card. {cause}"
        )

    def defer_checks(self, wait: Callable[[], None]) -> None:
        """`wait` waits for a step that was launched, and raises if one of its checks failed."""
        self._deferred_checks.append(wait)

    def await_checks(self, keeping: int = 0) -> None:
        while len(self._deferred_checks) > keeping:
            self._deferred_checks.popleft()()

    def _await_at_exit(self) -> None:
        try:
            self.await_checks()
        except DataError:  # raising here would leave the status at 0
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
