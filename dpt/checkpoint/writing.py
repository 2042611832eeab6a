"""Writes a safetensors file one array at a time. The library's own writer needs all at once."""

import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpt.checkpoint.index import DTYPES, PIECE_BYTES, bytes_of
from dpt.files import save_atomically
from dpt.ir.op import DType

_KINDS = {name: kind for kind, name in DTYPES.items()}


class Elements(NamedTuple):
    """An array that is fetched only when its turn comes."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[], np.ndarray]
    read_blocks: Callable[[], Iterator[np.ndarray]] | None = None
    """Gives the same in runs of rows."""

    @classmethod
    def of(cls, array: np.ndarray) -> "Elements":
        return cls(array.shape, array.dtype.newbyteorder("="), lambda: array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> Iterator[np.ndarray]:
        """Its bytes in C order. Each piece is a copy, so what is hashed is what is written."""
        for block in self.read_blocks() if self.read_blocks else [self.read()]:
            for rows in _cut(block):
                yield bytes_of(np.array(rows, self.dtype, order="C"))


def write_arrays(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Elements],
    metadata: Callable[[], dict[str, str]],
    pieces: Callable[[str, Elements], Iterator[np.ndarray]] = lambda _, x: x.pieces(),
) -> None:
    """Arrays are read in order of name, and laid out as the library does: the widest types first.

    `metadata` is asked again after the last, and must keep its length.
    """
    order, entries, offsets, end = list(_KINDS), {}, {}, 0
    for name in sorted(arrays, key=lambda name: (order.index(arrays[name].dtype.name), name)):
        array = arrays[name]
        offsets[name], end = end, end + array.nbytes
        kind, span = _KINDS[array.dtype.name], [offsets[name], end]
        entries[name] = {"dtype": kind, "shape": array.shape, "data_offsets": span}

    def header() -> bytes:
        fields = {"__metadata__": metadata(), **entries}
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return struct.pack("<Q", len(text)) + text

    def write(draft: Path) -> None:
        start = len(header())
        with draft.open("wb") as file:
            for name in sorted(arrays):
                file.seek(start + offsets[name])
                file.writelines(piece.data for piece in pieces(name, arrays[name]))
            file.seek(0)
            file.write(header())

    save_atomically(Path(path).expanduser(), write)


def _cut(array: np.ndarray) -> Iterator[np.ndarray]:
    if array.nbytes <= PIECE_BYTES:
        yield array
    elif count := PIECE_BYTES * len(array) // array.nbytes:
        yield from (array[start : start + count] for start in range(0, len(array), count))
    else:
        for row in array:
            yield from _cut(row)
