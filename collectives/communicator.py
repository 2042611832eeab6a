"""The interface of every backend. Backends supply the transport; checks and layouts live here."""

import abc
import functools
import hashlib
import itertools
import operator
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from collectives.meeting import CALL_BYTES, NOTE_BYTES, CollectiveError

T = TypeVar("T")

REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}

_COUNT = struct.Struct("q")


class Communicator(abc.ABC):
    """A group of workers. All of them must make the same calls in the same order.

    Every rank receives the same bits from a reduction.
    """

    backend: str
    rank: int
    size: int
    local_rank: int
    local_size: int

    def barrier(self) -> None:
        self._meet("barrier()")

    def all_reduce(self, array: np.ndarray, op: str = "sum") -> None:
        """Combine the ranks' arrays in place. `op` is "sum", "prod", "max" or "min"."""
        call = _reduction_call("all_reduce", array, op)
        _in_place(array, lambda flat: self._all_reduce(call, flat, op))

    def reduce(self, array: np.ndarray, op: str = "sum", root: int = 0) -> None:
        """As `all_reduce`, but only the array of `root` changes."""
        call = _reduction_call(f"reduce[root={self._checked(root)}]", array, op)
        target = array if self.rank == root else array.copy()
        _in_place(target, lambda flat: self._all_reduce(call, flat, op))

    def reduce_scatter(self, array: np.ndarray, op: str = "sum") -> np.ndarray:
        """This rank's rows of the combined array; the first ranks get any extra rows."""
        call = _reduction_call("reduce_scatter", array, op)
        combined = np.array(array, order="C", ndmin=1)
        self._all_reduce(call, combined.reshape(-1), op)
        return np.array_split(combined, self.size)[self.rank].copy()

    def broadcast(self, array: np.ndarray, root: int = 0) -> None:
        """Overwrite `array` with that of `root`."""
        _require_array("broadcast", array)
        call = f"broadcast[root={self._checked(root)}]({_describe(array.dtype, array.shape)})"
        if self.rank == root:
            self._broadcast(call, _bytes_of(array), root)
        else:
            _in_place(array, lambda flat: self._broadcast(call, flat.view(np.uint8), root))

    def all_gather(self, array: np.ndarray) -> np.ndarray:
        """All ranks' rows, joined in rank order. Their row counts may differ."""
        _require_array("all_gather", array)
        array = np.atleast_1d(array)
        call = f"all_gather({_describe(array.dtype, ('*', *array.shape[1:]))})"
        counts = self._counts(call, len(array))
        joined = np.empty((sum(counts), *array.shape[1:]), array.dtype)
        row_bytes = joined[:1].nbytes
        self._all_gather(call, _bytes_of(array), _bytes_of(joined), [n * row_bytes for n in counts])
        return joined

    def broadcast_object(self, value: T, root: int = 0) -> T:
        """The value that `root` passed. It travels as a pickle."""
        call = f"broadcast_object[root={self._checked(root)}]"
        pickled = _pickled(value) if self.rank == root else np.empty(0, np.uint8)
        length = self._counts(call, len(pickled))[root]
        if self.rank != root:
            pickled = np.empty(length, np.uint8)
        self._broadcast(call, pickled, root)
        return value if self.rank == root else pickle.loads(pickled.data)

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order. They travel as pickles."""
        call, pickled = "all_gather_object()", _pickled(value)
        lengths = self._counts(call, len(pickled))
        joined = np.empty(sum(lengths), np.uint8)
        self._all_gather(call, pickled, joined, lengths)
        return [pickle.loads(piece.data) for piece in cut(joined, lengths)]

    # What a training engine needs beyond the public collectives.

    def _meet(self, call: str, note: bytes = b"") -> list[bytes]:
        """A barrier that checks that all ranks are making `call`, and returns each one's `note`."""
        header = _header(call)
        records = self._swap_records(header + note.ljust(NOTE_BYTES, b"\0"))
        for record in records:
            if not record.startswith(header):
                raise self._mismatch([r[:CALL_BYTES].rstrip().decode() for r in records])
        return [record[CALL_BYTES : CALL_BYTES + len(note)] for record in records]

    _shares_memory = False

    def _allocate_shared(self, nbytes: int) -> np.ndarray:
        """Zeroed bytes that all ranks see, if `_shares_memory`."""
        raise CollectiveError(f"The {self.backend} backend has no shared memory.")

    # The transport. Arrays are flat and contiguous, and each method meets its peers on `call`.

    @abc.abstractmethod
    def _swap_records(self, record: bytes) -> list[bytes]:
        """Wait for all ranks, and return the RECORD_BYTES that each brought."""

    @abc.abstractmethod
    def _all_reduce(self, call: str, flat: np.ndarray, op: str) -> None: ...

    @abc.abstractmethod
    def _broadcast(self, call: str, data: np.ndarray, root: int) -> None: ...

    @abc.abstractmethod
    def _all_gather(
        self, call: str, mine: np.ndarray, joined: np.ndarray, lengths: Sequence[int]
    ) -> None: ...

    def _mismatch(self, calls: list[str]) -> CollectiveError:
        lines = "".join(f"\n  rank {rank}: {call}" for rank, call in enumerate(calls))
        return CollectiveError(f"All workers must make the same call, but they made:{lines}")

    def _counts(self, call: str, count: int) -> list[int]:
        return [_COUNT.unpack(note)[0] for note in self._meet(call, _COUNT.pack(count))]

    def _checked(self, root: int) -> int:
        root = operator.index(root)
        if not 0 <= root < self.size:
            raise ValueError(f"root={root} is not a rank of this job of {self.size}.")
        return root

    def __repr__(self) -> str:
        return f"Communicator(backend={self.backend!r}, rank={self.rank}, size={self.size})"


class LoneCommunicator(Communicator):
    """A group of one, in which nothing has to move."""

    rank = local_rank = 0
    size = local_size = 1

    def __init__(self, backend: str = "shm") -> None:
        self.backend = backend

    def _swap_records(self, record: bytes) -> list[bytes]:
        return [record]

    def _all_reduce(self, call: str, flat: np.ndarray, op: str) -> None:
        pass

    def _broadcast(self, call: str, data: np.ndarray, root: int) -> None:
        pass

    def _all_gather(
        self, call: str, mine: np.ndarray, joined: np.ndarray, lengths: Sequence[int]
    ) -> None:
        joined[:] = mine


def cut(flat: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """Views of consecutive pieces of `flat`."""
    return np.split(flat, list(itertools.accumulate(lengths[:-1])))


@functools.lru_cache(maxsize=1024)
def _header(call: str) -> bytes:
    text = call.encode("ascii", "backslashreplace")
    if len(text) > CALL_BYTES:  # calls that differ only beyond the cut must still differ
        ending = b"... #" + hashlib.blake2b(text, digest_size=8).hexdigest().encode()
        text = text[: CALL_BYTES - len(ending)] + ending
    return text.ljust(CALL_BYTES)


@functools.lru_cache(maxsize=1024)
def _describe(dtype: np.dtype[Any], shape: tuple[int | str, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _require_array(name: str, array: object) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"{name} takes a NumPy array, not {type(array).__name__}. "
            "Wrap a number in np.array(...), or use all_gather_object or broadcast_object."
        )
    if array.dtype.hasobject:
        raise TypeError(f"{name} cannot send Python objects; use the *_object collectives.")


def _reduction_call(name: str, array: np.ndarray, op: str) -> str:
    _require_array(name, array)
    if op not in REDUCTIONS:
        raise ValueError(f"Unknown reduction {op!r}; choose from {tuple(REDUCTIONS)}.")
    if array.dtype.kind not in "biuf" or not array.dtype.isnative:
        raise TypeError(f"{name} takes real numbers in native byte order, not {array.dtype}.")
    return f"{name}({_describe(array.dtype, array.shape)}, {op})"


def _in_place(array: np.ndarray, change: Callable[[np.ndarray], None]) -> None:
    """Apply `change` to the elements in C order, so that ranks with other layouts still agree."""
    if not array.flags.writeable:
        raise ValueError("This collective works in place, but the array is read-only; copy it.")
    dense = np.asarray(array, order="C")
    change(dense.reshape(-1))
    if dense is not array:
        array[...] = dense


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _pickled(value: object) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
