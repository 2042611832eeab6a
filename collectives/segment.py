"""Anonymous shared memory: no name is left behind, and /dev/shm's size does not limit it."""

import ctypes
import errno
import mmap
import os

from collectives.free_memory import free_bytes

_CLOSE_ON_EXEC = 1


class Segment:
    """Zeroed memory that other processes of this user can map, by `address`, until it is closed.

    Its pages are taken at once. If one were missing when first touched, that would be a bus error.
    """

    def __init__(self, nbytes: int) -> None:
        if nbytes > (free := free_bytes()):  # to try would have the system end a process
            raise OSError(errno.ENOMEM, f"only {free / 1e6:,.0f} MB of memory is free")
        # Not os.memfd_create, which a Python built against an old C library lacks.
        self._descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"dpt", _CLOSE_ON_EXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "Could not create shared memory")
        try:
            os.posix_fallocate(self._descriptor, 0, max(nbytes, 1))
        except OSError:
            self.close()
            raise
        self.address = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> None:
        """Withdraw the address. The memory lives until its last mapping goes."""
        os.close(self._descriptor)


def map_segment(address: str) -> mmap.mmap:
    with open(address, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)
