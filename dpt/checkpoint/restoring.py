"""Gives the parts a file's state one tensor at a time, on all workers or on none.

Only trying shows whether a user's part takes its state, and a disk may fail halfway. So the state
from before must be kept, and memory has no room for both. Its large tensors wait on disk.
"""

import contextlib
import copy
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from dpt.checkpoint import sharded
from dpt.checkpoint.dicts import tensors_in
from dpt.checkpoint.file import Contents, SavedFile
from dpt.checkpoint.index import read_exactly
from dpt.checkpoint.names import Names
from dpt.checkpoint.parts import Parts
from dpt.checkpoint.ranks import Handover, from_rank_0, storage_of
from dpt.checkpoint.structure import decode, elements_of
from dpt.distributed import get_rank, get_world_size
from dpt.optimizer.matching import checksum
from dpt.tensor.tensor import Tensor

_LEAST_SPILLED_BYTES = 2**16


def restore(
    parts: Parts, contents: Contents, file: SavedFile | None, folder: Path
) -> tuple[Any, Names]:
    """Only rank 0 has `file`. Returns the state, whose tensors are spent, and its names."""
    tensors: dict[Tensor, str] = {}

    def read_into(name: str, array: np.ndarray) -> None:
        assert file is not None
        file.read_into(name, array)

    def tensor(name: str) -> Tensor:
        tensors[made := handover.tensor(name, *contents.types[name])] = name
        return made

    with _together(handover := Handover(read_into)):
        state = decode(contents.structure, lambda x: handover.array(x, *contents.types[x]), tensor)
        parts.outline().require_fit(state)
    lazies = sharded.leave_in_file(parts, state, tensors, file)
    with contextlib.closing(_Undo(parts, folder)) as undo:
        try:
            with _together(handover):
                streamed = parts.streamed_tensors(state)
                for x in (x for x in tensors if x not in streamed):
                    x._storage()
                names = parts.set_state(state)
        except BaseException:
            undo.apply()
            raise
    sharded.deal_out(parts, lazies)
    return state, names


@contextlib.contextmanager
def _together(handover: Handover) -> Iterator[None]:
    try:
        yield
        handover.finish()
    except BaseException as error:
        handover.fail(error)
        raise


class _Undo:
    """The parts' state as it is now. A rank leaves it to rank 0 to keep what both have alike."""

    def __init__(self, parts: Parts, folder: Path) -> None:
        self._parts, self._folder = parts, folder
        self._spill: IO[bytes] | None = None
        self._kept: dict[Hashable, int | np.ndarray] = {}
        """An offset in the spill file, or else the elements."""
        self._handover = Handover(self._read_into)
        state = parts.state()
        streamed = parts.streamed_tensors(state)
        self._shards = sharded.UntouchedShards(parts, list(streamed))
        stand_ins = self._shards.stand_ins()
        found = (pair for pair in tensors_in(state["parts"]) if pair[1] not in stand_ins)
        large = {repr(keys): x for keys, x in found if x in streamed and _is_large(x)}
        checksums = from_rank_0(lambda: self._keep(large))
        # Gradients are replaced and never written to, so they need no copy.
        copies = {id(x): x for _, x in tensors_in(state["gradients"])}
        copies |= {id(x): stand_in for x, stand_in in stand_ins.items()}
        for key, x in large.items():
            if key in checksums and (get_rank() == 0 or _matches(x, checksums[key])):
                copies[id(x)] = self._handover.tensor(key, tuple(x.shape), x.dtype)
        self._state = copy.deepcopy(state, copies)

    def apply(self) -> None:
        with _together(self._handover):
            self._parts.set_state(self._state)
        self._shards.put_back()

    def close(self) -> None:
        if self._spill:
            with contextlib.suppress(OSError):  # what a full disk did not take is in memory
                self._spill.close()
        self._kept.clear()
        self._state = {}

    def _keep(self, tensors: Mapping[str, Tensor]) -> dict[str, object]:
        kept: dict[Tensor, tuple[str, object]] = {}
        for key, x in tensors.items():
            if x not in kept:
                is_compared = get_world_size() > 1 and not _is_sharded(x)
                kept[x] = key, (x.shape, x.dtype, checksum(x)) if is_compared else None
                try:
                    self._kept[key] = self._spilled(x)
                except OSError:  # a process that only restores may be unable to write
                    self._kept[key] = np.array(x._peek())
            self._kept[key] = self._kept[kept[x][0]]
        return {key: kept[x][1] for key, x in tensors.items()}

    def _spilled(self, tensor: Tensor) -> int:
        if self._spill is None:
            self._spill = tempfile.TemporaryFile(dir=self._folder, prefix=".")  # noqa: SIM115
        offset = self._spill.tell()
        self._spill.writelines(piece.data for piece in elements_of(tensor).pieces())
        self._spill.flush()
        return offset

    def _read_into(self, key: Hashable, array: np.ndarray) -> None:
        if isinstance(kept := self._kept[key], np.ndarray):
            array[...] = kept
        else:
            assert self._spill
            read_exactly(self._spill, kept, array)


def _is_large(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    if storage is None or storage.lazy or tensor._lengths is not None:
        return False
    return _is_sharded(tensor) or tensor.size * tensor.dtype.itemsize >= _LEAST_SPILLED_BYTES


def _is_sharded(tensor: Tensor) -> bool:
    return bool((storage := storage_of(tensor)) and storage.sharded_in)


def _matches(own: Tensor, rank_0s: object) -> bool:
    is_sharded = rank_0s is None or _is_sharded(own)
    return is_sharded or rank_0s == (own.shape, own.dtype, checksum(own))
