"""Reads the arrays of a safetensors file, or of the shards that a JSON index lists."""

import contextlib
import functools
import json
import math
import os
import re
import struct
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from dpt.ir.op import DType
from dpt.tensor import dtypes
from dpt.tensor.lazy import Lazy, LazyRows

LARGEST_JSON = 32 * 2**20
MOST_SHARDS = 1000
PIECE_BYTES = 2**20
DTYPES = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "C64": "complex64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
"""By the format's name, in the order in which the library lays arrays out."""


class DamagedFileError(ValueError):
    """The file is cut short, has changed since it was written, or never was safetensors."""


class StoredArrays(Mapping[str, np.ndarray]):
    """The arrays by name. Opening reads only the headers, and an array is read when asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self.metadata = path, dict[str, str]()
        self._files: dict[str, _File] = {}
        with contextlib.ExitStack() as stack:
            if path.name.endswith(".index.json"):
                self._open_shards(stack)
            else:
                file = _File(stack.enter_context(path.open("rb", buffering=0)))
                self._files, self.metadata = dict.fromkeys(file.entries, file), file.metadata
            self._stack = stack.pop_all()

    def _open_shards(self, stack: contextlib.ExitStack) -> None:
        names = shard_names(self.path)
        for shard in sorted(set(names.values())):
            file = _File(stack.enter_context(file_in(self.path, shard).open("rb", buffering=0)))
            for key in file.entries:
                if names.get(key, shard) == shard:
                    self._files[key] = file
        if lost := names.keys() - self._files.keys():
            raise DamagedFileError(
                f"{self.path} says that {names[min(lost)]} holds {min(lost)[:200]!r}, "
                "but it does not."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> np.ndarray:
        array = np.empty(*self.type_of(name))
        self.read_into(name, array)
        return array

    def read_into(self, name: str, array: np.ndarray) -> None:
        self._files[name].read_into(name, 0, array)

    def rows(self, name: str, span: slice) -> np.ndarray:
        (_, *row), dtype = self.type_of(name)
        rows = np.empty((span.stop - span.start, *row), dtype)
        self._files[name].read_into(name, span.start * math.prod(row) * dtype.itemsize, rows)
        return rows

    def lazy(self, name: str) -> Lazy:
        """An array with at least one axis, for whose sake the files then stay open."""
        weakref.finalize(self, self._stack.pop_all().close)
        return LazyRows(*self.type_of(name), functools.partial(self.rows, name))

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        """Its bytes. Each piece is overwritten by the next."""
        shape, dtype = self.type_of(name)
        nbytes = math.prod(shape) * dtype.itemsize
        room = np.empty(min(nbytes, PIECE_BYTES), np.uint8)
        for start in range(0, nbytes, PIECE_BYTES):
            self._files[name].read_into(name, start, piece := room[: nbytes - start])
            yield piece

    def type_of(self, name: str) -> tuple[tuple[int, ...], DType]:
        if (kind := self.dtype(name)) not in DTYPES:
            raise ValueError(
                f"{self.path} holds {name!r} as {kind}; dpt reads floats of 16 bits or more."
            )
        dtype = dtypes.as_dtype("bfloat16") if kind == "BF16" else np.dtype(DTYPES[kind])
        return tuple(self.shape(name)), dtype

    def floats(self, name: str, transposed: bool = False) -> np.ndarray:
        """The array, dense, with bfloat16 as float32. Teaching NumPy that type takes a second."""
        if self.dtype(name) != "BF16":
            return np.asarray(self[name].T if transposed else self[name], order="C")
        self.read_into(name, bits := np.empty(self.shape(name), "<u2"))
        wide = np.left_shift(bits.T if transposed else bits, 16, dtype=np.uint32, order="C")
        return wide.view(np.float32)

    def shape(self, name: str) -> list[int]:
        return list(self._files[name].entries[name]["shape"])

    def dtype(self, name: str) -> str:
        """As the format spells it, such as "F32"."""
        return self._files[name].entries[name]["dtype"]


class _File:
    """The library checks the header. It would map the data, so that what is read counts twice."""

    def __init__(self, file: IO[bytes]) -> None:
        import safetensors

        self._file, self._opened_as = file, _stamp(file)
        try:  # by its descriptor, since a save may have replaced the path
            with safetensors.safe_open(f"/proc/self/fd/{file.fileno()}", "np") as checked:
                names, self.metadata = checked.keys(), checked.metadata() or {}
        except safetensors.SafetensorError as error:
            raise DamagedFileError(
                f"{file.name} is damaged, or is not a safetensors file; dpt never reads pickles. "
                f"{error}."
            ) from None
        (length,) = struct.unpack("<Q", os.pread(file.fileno(), 8, 0))
        read_exactly(file, 8, header := np.empty(length, np.uint8))
        entries, self._start = json.loads(header.tobytes()), 8 + length
        self.entries: dict[str, Any] = {name: entries[name] for name in names}

    def read_into(self, name: str, skipped: int, array: np.ndarray) -> None:
        offset = self._start + self.entries[name]["data_offsets"][0] + skipped
        read_exactly(self._file, offset, array)
        if _stamp(self._file) != self._opened_as:
            raise DamagedFileError(f"{self._file.name} is damaged: it changed while it was read.")


def read_exactly(file: IO[bytes], offset: int, array: np.ndarray) -> None:
    rest = bytes_of(array)
    while rest.size:
        if not (count := os.preadv(file.fileno(), [rest.data], offset)):
            raise DamagedFileError(f"{file.name} is damaged: it was cut short while it was read.")
        rest, offset = rest[count:], offset + count


def bytes_of(contiguous: np.ndarray) -> np.ndarray:
    return contiguous.reshape(-1).view(np.uint8)


def _stamp(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_JSON or not path.is_file():
        raise ValueError(f"{path} must be a file of at most {LARGEST_JSON >> 20} MiB.")
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged, or is not JSON: {error}.") from None
    if not isinstance(contents, dict):
        raise DamagedFileError(f"{path} must hold a JSON object, not {type(contents).__name__}.")
    return contents


def shard_names(index: Path) -> dict[str, str]:
    """The file that holds each array."""
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(x, str) for x in names.values()):
        raise DamagedFileError(f"{index} has no weight_map from names of weights to files.")
    if len(shards := set(names.values())) > MOST_SHARDS:
        raise ValueError(f"{index} lists {len(shards):,} files, and the limit is {MOST_SHARDS:,}.")
    for shard in shards:
        if not re.fullmatch(r"\w[\w .+-]{0,250}", shard):
            raise ValueError(
                f"{index} names {shard[:200]!r}, which is not a file of its own folder."
            )
    return names


def file_in(anchor: Path, name: str) -> Path:
    """The file of that name beside `anchor`. A link may not lead it out of the folder.

    In the Hub's cache all files are links to one other folder, so that of `anchor` counts too.
    """
    path = anchor.with_name(name)
    homes = anchor.parent.resolve(), anchor.resolve().parent
    if Path(os.path.realpath(path)).parent not in homes:
        raise ValueError(f"{path} is a link that leads out of its folder, so dpt does not read it.")
    return path
