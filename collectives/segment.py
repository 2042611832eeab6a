"""Anonymous shared memory: no name is left behind, and /dev/shm's size does not limit it."""

import ctypes
import mmap
import os

_CLOSE_ON_EXEC = 1


class Segment:
    """Zeroed memory that other processes of this user can map, by `address`, until it is closed."""

    def __init__(self, nbytes: int) -> None:
        # Not os.memfd_create, which a Python built against an old C library lacks.
        self._descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"dpt", _CLOSE_ON_EXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "Could not create shared memory")
        os.ftruncate(self._descriptor, max(nbytes, 1))
        self.address = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> None:
        """Withdraw the address. The memory lives until its last mapping goes."""
        os.close(self._descriptor)


def map_segment(address: str) -> mmap.mmap:
    with open(address, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)
