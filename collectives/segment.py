"""Anonymous shared memory: no name is left behind, and /dev/shm's size does not limit it."""

import mmap
import os


class Segment:
    """Zeroed memory that other processes of this user can map, by `address`, until it is closed."""

    def __init__(self, nbytes: int) -> None:
        self._descriptor = os.memfd_create("dpt")
        os.ftruncate(self._descriptor, max(nbytes, 1))
        self.address = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> None:
        """Withdraw the address. The memory lives until its last mapping goes."""
        os.close(self._descriptor)


def map_segment(address: str) -> mmap.mmap:
    with open(address, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)
