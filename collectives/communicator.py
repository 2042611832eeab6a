"""The public collectives. Their checks and layouts live here, and backends supply the transport."""

import abc
import functools
import itertools
import operator
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from collectives import arrays
from collectives.arrays import Array, bytes_of, in_place, is_on_gpu
from collectives.health import recovery

T = TypeVar("T")

REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


class Communicator(abc.ABC):
    """A group of workers. All of them must make the same calls in the same order.

    Arrays are NumPy's or CuPy's. Every rank receives the same bits from a reduction.

    Attributes:
        backend: The name of what carries the data, such as "shm", "mpi" or "nccl".
        rank: This worker's number, from 0.
        size: The number of workers.
        local_rank: This worker's number among those of its host.
        local_size: The number of workers on its host.
    """

    backend: str
    rank: int
    size: int
    local_rank: int
    local_size: int

    def barrier(self) -> None:
        """Wait until every worker has called this."""
        with recovery.dispensable:
            self._agree("barrier()")

    def all_reduce(self, array: Array | list[Array], op: str = "sum") -> None:
        """Combine the ranks' arrays in place. `op` is "sum", "prod", "max" or "min".

        A list of arrays takes one exchange for each dtype in it.
        """
        if (
            type(array) is np.ndarray
            and array.flags.carray
            and (call := _plain_call(array.dtype, array.shape, op))
        ):
            self._all_reduce(call, array.ravel(), op)  # the usual case, in fewer steps
            return
        listed = array if isinstance(array, list | tuple) else [array]
        call = _reduction_call("all_reduce", listed, op)
        in_place(listed, lambda flat: self._combine(call, flat, op))
        if not listed:
            self._agree(call)

    def reduce(self, array: Array, op: str = "sum", root: int = 0) -> None:
        """As `all_reduce`, but only the array of `root` changes."""
        call = _reduction_call(f"reduce[root={self._checked(root)}]", [array], op)
        target = array if self.rank == root else array.copy()
        in_place([target], lambda flat: self._combine(call, flat, op))

    def reduce_scatter(self, array: Array, op: str = "sum") -> Array:
        """This rank's rows of the combined array; the first ranks get any extra rows."""
        call = _reduction_call("reduce_scatter", [array], op)
        combined = arrays.module_of(array).array(array, order="C", ndmin=1)
        self._combine(call, arrays.flattened(combined), op)
        share, extra = divmod(len(combined), self.size)
        start = self.rank * share + min(self.rank, extra)
        return combined[start : start + share + (self.rank < extra)].copy()

    def broadcast(self, array: Array, root: int = 0) -> None:
        """Overwrite `array` with that of `root`."""
        arrays.require("broadcast", array)
        call = f"broadcast[root={self._checked(root)}]({_describe(array, array.shape)})"
        send = self._broadcast_on_gpu if is_on_gpu(array) else self._broadcast
        if self.rank == root:
            with recovery.dispensable:
                send(call, bytes_of(array), root)
        else:
            in_place([array], lambda flat: send(call, bytes_of(flat), root))

    def all_gather(self, array: Array) -> Array:
        """All ranks' rows, joined in rank order. Their row counts may differ."""
        arrays.require("all_gather", array)
        row = array.shape[1:]
        call = f"all_gather({_describe(array, ('*', *row))})"
        counts = self._agree_on_counts(call, len(array) if array.ndim else 1)
        joined = arrays.module_of(array).empty((sum(counts), *row), array.dtype)
        lengths = [count * joined[:1].nbytes for count in counts]
        if is_on_gpu(array):
            self._all_gather_on_gpu(call, bytes_of(array), bytes_of(joined), lengths)
        else:
            self._all_gather(bytes_of(array), bytes_of(joined), lengths)
        return joined

    def broadcast_object(self, value: T, root: int = 0) -> T:
        """The value that `root` passed. It travels as a pickle."""
        call = f"broadcast_object[root={self._checked(root)}]"
        if self.rank == root:
            pickled = _pickled(value)
            with recovery.dispensable:
                self._agree_on_counts(call, len(pickled))
                self._broadcast(call, pickled, root)
            return value
        pickled = np.empty(self._agree_on_counts(call, 0)[root], np.uint8)
        self._broadcast(call, pickled, root)
        return pickle.loads(pickled.data)

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order. They travel as pickles."""
        pickled = _pickled(value)
        lengths = self._agree_on_counts("all_gather_object()", len(pickled))
        joined = np.empty(sum(lengths), np.uint8)
        self._all_gather(pickled, joined, lengths)
        return [pickle.loads(piece.data) for piece in cut(joined, lengths)]

    # The transport. Arrays are flat and contiguous, and ranks must agree on `call`.

    @abc.abstractmethod
    def _agree(self, call: str) -> None:
        """Wait for all ranks, and check that each is making `call`."""

    @abc.abstractmethod
    def _agree_on_counts(self, call: str, count: int) -> list[int]: ...

    @abc.abstractmethod
    def _all_reduce(self, call: str, flat: np.ndarray, op: str) -> None: ...

    @abc.abstractmethod
    def _broadcast(self, call: str, data: np.ndarray, root: int) -> None: ...

    @abc.abstractmethod
    def _all_gather(self, mine: np.ndarray, joined: np.ndarray, lengths: Sequence[int]) -> None: ...

    # The same for arrays on a GPU. Unless a backend can do better, they pass through the host.

    def _all_reduce_on_gpu(self, call: str, flat: Array, op: str) -> None:
        staged = flat.get()
        self._combine(call, staged, op)
        flat.set(staged)

    def _broadcast_on_gpu(self, call: str, data: Array, root: int) -> None:
        staged = data.get() if self.rank == root else np.empty(len(data), np.uint8)
        self._broadcast(call, staged, root)
        if self.rank != root:
            data.set(staged)

    def _all_gather_on_gpu(
        self, call: str, mine: Array, joined: Array, lengths: Sequence[int]
    ) -> None:
        staged = np.empty(len(joined), np.uint8)
        self._all_gather(mine.get(), staged, lengths)
        joined.set(staged)

    def _combine(self, call: str, flat: Array, op: str) -> None:
        if is_on_gpu(flat):
            self._all_reduce_on_gpu(call, flat, op)
        elif arrays.is_bfloat16(flat.dtype):  # too few bits to round after every addition
            wide = flat.astype(np.float32)
            self._all_reduce(call, wide, op)
            with np.errstate(all="ignore"):
                flat[:] = wide
        else:
            self._all_reduce(call, flat, op)

    def _checked(self, root: int) -> int:
        root = operator.index(root)
        if not 0 <= root < self.size:
            raise ValueError(f"root={root} is not a rank of this job of {self.size}.")
        return root

    def __repr__(self) -> str:
        return f"Communicator(backend={self.backend!r}, rank={self.rank}, size={self.size})"


def cut(flat: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """Views of consecutive pieces of `flat`."""
    bounds = itertools.accumulate(lengths, initial=0)
    return [flat[start:stop] for start, stop in itertools.pairwise(bounds)]


def _describe(array: Array, shape: tuple[int | str, ...]) -> str:
    return _describe_type(array.dtype, shape) + " on a GPU" * is_on_gpu(array)


@functools.lru_cache(maxsize=1024)
def _describe_type(dtype: np.dtype[Any], shape: tuple[int | str, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _reduction_call(name: str, listed: Sequence[Array], op: str) -> str:
    if op not in REDUCTIONS:
        raise ValueError(f"Unknown reduction {op!r}; choose from {tuple(REDUCTIONS)}.")
    for array in listed:
        arrays.require(name, array)
        dtype = array.dtype
        if not (dtype.kind in "biuf" or arrays.is_bfloat16(dtype)) or not dtype.isnative:
            raise TypeError(f"{name} takes real numbers in native byte order, not {dtype}.")
    return f"{name}({', '.join([*(_describe(array, array.shape) for array in listed), op])})"


@functools.lru_cache(maxsize=1024)
def _plain_call(dtype: np.dtype[Any], shape: tuple[int, ...], op: str) -> str | None:
    """That of an all-reduce of one NumPy array, unless its type needs converting."""
    call = _reduction_call("all_reduce", [np.broadcast_to(np.empty((), dtype), shape)], op)
    return None if arrays.is_bfloat16(dtype) else call


def _pickled(value: object) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
