"""What passes between rank 0, which alone has the folder, and the other ranks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from collectives.health import recovery
from collectives.mappings import trim_heap
from collectives.world import connect
from dpt.checkpoint.index import bytes_of
from dpt.distributed import broadcast_object
from dpt.ir.op import DType
from dpt.runtime.state import state_store
from dpt.tensor.scope import Scoped
from dpt.tensor.state_dicts import Stored
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Tensor

T = TypeVar("T")

_LEAST_SHARED_BYTES = 2**18
_MOST_SHARED = 10_000  # a process may have only so many mappings


def from_rank_0(work: Callable[[], T]) -> T:
    """What `work` returns or raises on rank 0, on every rank. It may read sharded state."""
    if recovery.is_alone:  # whatever its rank
        return work()
    result: Any
    try:
        result = state_store.on_rank_0(work)
    except (MemoryError, OSError, TypeError, ValueError, Warning) as error:
        result = error
    if isinstance(result := broadcast_object(result), Exception):
        raise result
    return result


class Shards:
    """State that is sharded under `ReduceStrategy.Reduce`, to be read without gathering it."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.shape, self.dtype = storage, storage.shape, storage.dtype

    def read(self) -> np.ndarray:
        return state_store.joined(self.storage) if self.storage.sharded_in else self.storage.peek()


def view_of(tensor: Tensor) -> Tensor:
    """Another tensor on the same storage."""
    storage = tensor._storage()
    is_joined = storage.sharded_in and not state_store.stays_sharded(storage)
    return Tensor(Shards(storage) if is_joined else storage)


def storage_of(tensor: Tensor) -> Storage | None:
    if isinstance(tensor._data, Shards):
        return tensor._data.storage
    return tensor._storage() if isinstance(tensor._data, Storage | Scoped) else None


class Handover:
    """Gives the ranks arrays that rank 0 reads, each when a rank comes to need it.

    All ranks go through the same rounds, in each of which a rank wants an array, is done, or has
    failed. So they stay in step even if their parts differ. Each must end with `finish` or `fail`.
    """

    def __init__(self, read_into: Callable[[Any, np.ndarray], None]) -> None:
        self._group, self._read_into = connect(), read_into
        self._has_failed, self._shared = False, 0

    def tensor(self, key: Hashable, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return Tensor(Stored(shape, dtype, lambda: self._fetch(_Want(key, shape, dtype, True))))

    def array(self, key: Hashable, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        return self._fetch(_Want(key, shape, dtype, False))

    def finish(self) -> None:
        """Raises if any rank has failed."""
        while self._round(None):
            pass

    def fail(self, error: BaseException) -> None:
        if not self._has_failed:
            self._group.all_gather_object(f"{type(error).__name__}: {error}")

    def _fetch(self, want: "_Want") -> np.ndarray:
        return self._round(want)[want]

    def _round(self, want: "_Want | None") -> dict["_Want", np.ndarray]:
        wants: list[Any] = self._group.all_gather_object(want)
        for rank, failure in enumerate(wants):
            if isinstance(failure, str):
                self._has_failed = True
                raise ValueError(f"Rank {rank} failed with {failure}")
        return {x: self._sent(x) for x in dict.fromkeys(wants) if x is not None}

    def _sent(self, want: "_Want") -> np.ndarray:
        group, array = self._group, np.empty(want.shape, want.dtype)
        is_on_one_host = group.most_on_a_host == group.size > 1
        is_shared = want.is_constant and is_on_one_host and self._shared < _MOST_SHARED
        if is_shared := is_shared and array.nbytes >= _LEAST_SHARED_BYTES:
            trim_heap()  # shared memory cannot reuse what the replaced tensors left there
            array = group.allocate_shared(array.nbytes).view(want.dtype).reshape(want.shape)
            self._shared += 1
        from_rank_0(lambda: self._read_into(want.key, array))
        if not is_shared:
            group.broadcast(bytes_of(array))
        return array


@dataclass(frozen=True)
class _Want:
    key: Hashable
    shape: tuple[int, ...]
    dtype: DType
    is_constant: bool
    """A tensor's elements never change where they lie, so ranks may share one copy."""
