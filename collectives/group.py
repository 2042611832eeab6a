"""The process group: what a training engine needs of its workers, beyond the public collectives."""

import abc
import contextlib
import enum
import functools
import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives.arrays import Array, bytes_of
from collectives.communicator import Communicator
from collectives.handshake import HEADER_BYTES, NOTE_BYTES, CollectiveError, SharedMemoryError
from collectives.health import recovery
from collectives.mappings import Mapping
from collectives.segment import Segment


class Tag(enum.StrEnum):
    """What a handshake is for. A value is only its wording in a message, before any detail."""

    COLLECTIVE = ""
    STEP = "a step"
    STEP_END = "a step's end"
    BUCKET = "a step's all_reduce of"
    SHARED_UPDATE = "an update of shared state"
    LOAD = "an untraced step's read of state"
    LOCAL_ROWS = "a step on local rows of"
    LOADED_ROWS = "a step on a DataLoader's batch"
    LOCAL_BATCH = "the next batch of a DataLoader(local=True)"
    POOL_COMMAND = "a command to the local pool"
    PROFILE_WAIT = "a profile's wait"
    PROFILE_END = "the end of a profile"
    SHARDED_READ = "a read of the sharded weight"
    LEAVE = "exit"


_TAGS = list(Tag)  # a header begins with its tag's index
_STEP_TAGS = {Tag.STEP, Tag.STEP_END}  # a traced step has just the first, an untraced the second
_COUNT = struct.Struct("q")


class ProcessGroup(Communicator):
    """A communicator as the engine sees it. What this class adds is not public."""

    shares_memory = False
    """Whether all ranks share a host's memory, and exchange arrays through it."""
    most_on_a_host = 1
    """The greatest length that `host_ranks` has on any rank."""
    _steps = 0

    @property
    def host_ranks(self) -> Sequence[int]:
        """The ranks that can map this one's memory, itself included, in order."""
        return [self.rank]

    def handshake(self, tag: Tag, note: bytes = b"", detail: str = "") -> list[bytes]:
        """A barrier that checks that all ranks bring the same `tag` and `detail`.

        Returns each rank's `note`. Notes have one length, of at most NOTE_BYTES.
        """
        if recovery.is_alone and self.size > 1:
            recovery.refuse_collective()
        own = record_of(tag, note, detail)
        records = self._exchange(own)
        if records.count(own) == len(records):
            notes = [note] * len(records)
        else:
            self._require_same_header(own, records)
            notes = [record[HEADER_BYTES : HEADER_BYTES + len(note)] for record in records]
        if tag in _STEP_TAGS:
            self._steps += 1
        return notes

    def _require_same_header(self, own: bytes, records: Sequence[bytes]) -> None:
        if not all(record.startswith(own[:HEADER_BYTES]) for record in records):
            calls = [record[1:HEADER_BYTES].decode().strip() for record in records]
            raise self._mismatch([_TAGS[record[0]] for record in records], calls)

    def gather_counts(self, tag: Tag, count: int, detail: str = "") -> list[int]:
        """A handshake that returns each rank's `count`."""
        return [_COUNT.unpack(note)[0] for note in self.handshake(tag, _COUNT.pack(count), detail)]

    def start_all_reduce(self, array: Array) -> Callable[[], None]:
        """Start to sum `array` in place, and return a function that waits for the sum.

        It counts as a call made now, so later collectives follow it. Either half may raise.
        """
        self.all_reduce(array)
        return lambda: None

    def all_gather_into(self, own: np.ndarray, whole: np.ndarray) -> None:
        """As `all_gather`, straight into a dense array that has room for all ranks' rows."""
        lengths = self._agree_on_counts(_all_gather_call(whole.dtype), own.nbytes)
        self._all_gather(bytes_of(own), bytes_of(whole), lengths)

    def all_to_all(self, sent: Sequence[np.ndarray], lengths: Sequence[int]) -> list[np.ndarray]:
        """Send each rank its own rows, and return those from each, who sends `lengths[rank]`."""
        own, empty = sent[self.rank], np.empty(0, np.uint8)
        received = [np.empty((length, *own.shape[1:]), own.dtype) for length in lengths]
        outgoing, incoming = list(map(bytes_of, sent)), list(map(bytes_of, received))
        received[self.rank], outgoing[self.rank], incoming[self.rank] = own, empty, empty
        if self.size > 1:
            self._all_to_all(outgoing, incoming)
        return received

    def _all_to_all(self, sent: Sequence[np.ndarray], received: Sequence[np.ndarray]) -> None:
        """Bytes for and from each rank. It makes its own handshake."""
        raise CollectiveError(f"The {self.backend} backend has no all_to_all.")

    def allocate_shared(self, nbytes: int) -> np.ndarray:
        """Zeroed bytes that all of `host_ranks` see. If any host lacks them, all ranks raise."""
        first, address, fault = self.host_ranks[0], "", None
        with contextlib.ExitStack() as stack:
            try:
                if self.rank == first:
                    address = stack.enter_context(contextlib.closing(Segment(nbytes))).address
            except OSError as error:
                fault = error.strerror
            address = self.all_gather_object(address)[first]
            try:
                memory = Mapping.of_segment(address) if address else None
                if memory and self.rank == first:
                    memory.use_huge_pages()
            except OSError as error:
                fault = error.strerror
            if any(self.gather_counts(Tag.COLLECTIVE, bool(fault), f"allocate_shared({nbytes})")):
                rank, fault = next(x for x in enumerate(self.all_gather_object(fault)) if x[1])
                raise SharedMemoryError(
                    f"Rank {rank} could not get {nbytes / 1e6:,.1f} MB of shared memory: {fault}. "
                    "Give the job more memory, or use fewer workers on a host or a smaller model."
                )
        return np.asarray(memory)[:nbytes]

    @abc.abstractmethod
    def _exchange(self, record: bytes) -> list[bytes]:
        """Wait for all ranks, and return the record that each brought."""

    def _agree(self, call: str) -> None:
        self.handshake(Tag.COLLECTIVE, b"", call)

    def _agree_on_counts(self, call: str, count: int) -> list[int]:
        return self.gather_counts(Tag.COLLECTIVE, count, call)

    def _mismatch(self, tags: list[Tag], calls: list[str]) -> CollectiveError:
        lines = "".join(f"\n  rank {rank}: {call}" for rank, call in enumerate(calls))
        return CollectiveError(f"All workers must make the same call, but they made:{lines}")


class LoneGroup(ProcessGroup):
    """A group of one, in which nothing has to move."""

    rank = local_rank = 0
    size = local_size = 1

    def __init__(self, backend: str = "shm") -> None:
        self.backend = backend

    def _exchange(self, record: bytes) -> list[bytes]:
        return [record]

    def _keep(self, *arguments: Any, **keywords: Any) -> None:
        """A reduction or a broadcast leaves the array as it is."""

    _all_reduce = _all_reduce_on_gpu = _broadcast = _broadcast_on_gpu = _keep

    def _all_gather(self, mine: Array, joined: Array, lengths: Sequence[int]) -> None:
        joined[:] = mine

    def _all_gather_on_gpu(self, call: str, mine: Array, joined: Array, _: Sequence[int]) -> None:
        joined[:] = mine


def record_of(tag: Tag, note: bytes = b"", detail: str = "") -> bytes:
    """What a rank brings to a handshake."""
    return _header(tag, detail) + note.ljust(NOTE_BYTES, b"\0")


def all_gather_record(dtype: np.dtype[Any], own_bytes: int) -> bytes:
    """The one with which `all_gather_into` begins."""
    return record_of(Tag.COLLECTIVE, _COUNT.pack(own_bytes), _all_gather_call(dtype))


@functools.cache
def _all_gather_call(dtype: np.dtype[Any]) -> str:
    return f"a step's all_gather of {dtype}"


@functools.lru_cache(maxsize=1024)
def _header(tag: Tag, detail: str) -> bytes:
    text = bytes([_TAGS.index(tag)]) + f"{tag} {detail}".encode("ascii", "backslashreplace")
    if len(text) > HEADER_BYTES:  # calls that differ only beyond the cut must still differ
        ending = b"... #" + hashlib.blake2b(text, digest_size=8).hexdigest().encode()
        text = text[: HEADER_BYTES - len(ending)] + ending
    return text.ljust(HEADER_BYTES)
