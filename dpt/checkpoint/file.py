"""`save` and `load`: one object in one safetensors file. docs/checkpoints.md has the format."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpt.checkpoint.index import DamagedFileError, StoredArrays, bytes_of
from dpt.checkpoint.structure import Encoder, decode
from dpt.checkpoint.writing import write_arrays
from dpt.ir.op import DType
from dpt.tensor import dtypes
from dpt.tensor.lazy import Lazy
from dpt.tensor.mode import mode
from dpt.tensor.state_dicts import Stored
from dpt.tensor.tensor import Tensor

VERSION = 2
"""The newest format. It changed only what a Checkpointer's file holds, so `save` writes 1."""
_FIELDS = ("dpt.version", "dpt.structure", "dpt.sha256")
_LONGEST_STRUCTURE = 40_000_000  # safetensors reads a header of 100 MB, and quoting may double it


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write tensors, arrays, numbers, strings and None, nested in dicts, lists and tuples.

    The file is in the safetensors format. It replaces an old one only once it is whole and on disk.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> dpt.save(model.state_dict(), "model.safetensors")
        >>> list(dpt.load("model.safetensors"))
        ['weight', 'bias']
    """
    save_as_version(1, obj, path)


def save_as_version(version: int, obj: Any, path: str | os.PathLike[str]) -> None:
    encoder = Encoder()
    structure = json.dumps(encoder.encode(obj), separators=(",", ":"))
    if len(structure) > _LONGEST_STRUCTURE:
        raise ValueError(
            f"Cannot save {path}: its Python values take {len(structure):,} bytes, and the limit "
            f"is {_LONGEST_STRUCTURE:,}. Turn long lists of numbers into arrays."
        )
    checksum = _Checksum(structure)
    write_arrays(
        path,
        encoder.arrays,
        lambda: dict(zip(_FIELDS, (str(version), structure, checksum.text()), strict=True)),
        lambda name, x: checksum.passing(name, x.shape, x.dtype, x.pieces()),
    )


def load(path: str | os.PathLike[str], *, return_numpy: bool = False) -> Any:
    """What `save` wrote, or a dict of the tensors in any other safetensors file.

    `path` may also be the index of a model's shards, such as "model.safetensors.index.json". With
    `return_numpy`, tensors come back as NumPy arrays. Under `LazyGuard` they stay in the file,
    which is kept open, until they are read.
    """
    with SavedFile(Path(path).expanduser()) as file:
        if mode.is_lazy and not return_numpy:
            return _load_lazily(file)
        arrays = dict(file)
        if not file.is_ours:
            return {n: x if return_numpy else _tensor_if_possible(x) for n, x in arrays.items()}
        file.verify(arrays)
    tensor = None if return_numpy else lambda name: Tensor(arrays[name])
    return decode(file.contents().structure, arrays.__getitem__, tensor)


def _load_lazily(file: "SavedFile") -> Any:
    def elements(name: str) -> Lazy | np.ndarray:
        return file.lazy(name) if file.shape(name) else file[name]

    if not file.is_ours:
        return {name: _tensor_if_possible(elements(name)) for name in file}
    file.verify()
    return decode(file.contents().structure, file.__getitem__, lambda name: Tensor(elements(name)))


def digest(obj: Any) -> str:
    """Equal for objects that `save` would write alike."""
    encoder = Encoder()
    checksum = _Checksum(json.dumps(encoder.encode(obj)))
    for name, x in sorted(encoder.arrays.items()):
        checksum.add(name, x.shape, x.dtype, x.pieces())
    return checksum.text()


class Contents(NamedTuple):
    """All of a file but its arrays' elements."""

    structure: Any
    types: dict[str, tuple[tuple[int, ...], DType]]


class SavedFile(StoredArrays):
    """A file of `save`'s. Trust nothing in it before `verify`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.is_ours = not self.metadata.keys().isdisjoint(_FIELDS)
        self._version, self._structure, self._checksum = (self.metadata.get(x, "") for x in _FIELDS)
        if self._version.isdecimal() and int(self._version) > VERSION:
            self._stack.close()
            raise ValueError(
                f"{path} has format version {self._version}, but this release of dpt reads up to "
                f"{VERSION}. Upgrade dpt."
            )

    def verify(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        """Unless its `arrays` have been read already, this reads through it and keeps nothing."""
        if not self.is_ours:
            return
        checksum = _Checksum(self._structure)
        for name in sorted(self):
            pieces = self.pieces(name) if arrays is None else [bytes_of(arrays[name])]
            checksum.add(name, *self.type_of(name), pieces)
        is_known = self._version in map(str, range(1, VERSION + 1))
        if not is_known or checksum.text() != self._checksum:
            raise DamagedFileError(
                f"{self.path} is damaged: its contents do not match its checksum."
            )

    def contents(self) -> Contents:
        structure = json.loads(self._structure) if self.is_ours else None
        return Contents(structure, {name: self.type_of(name) for name in self})

    def skim(self) -> Any:
        """The object, with its tensors left in the file, and zeros for arrays of many numbers."""

        def array(name: str) -> np.ndarray:
            shape, dtype = self.type_of(name)
            is_number = math.prod(shape) == 1
            return self[name] if is_number else np.broadcast_to(np.zeros((), dtype), shape)

        def tensor(name: str) -> Tensor:
            return Tensor(Stored(*self.type_of(name), lambda: self[name]))

        return decode(self.contents().structure, array, tensor)


class _Checksum:
    def __init__(self, structure: str) -> None:
        self._hash = hashlib.sha256(structure.encode())

    def passing(
        self, name: str, shape: tuple[int, ...], dtype: DType, pieces: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Adds an array while its pieces go on to another reader."""
        self._hash.update(f"\n{name}\n{dtype.name}\n{list(shape)}\n".encode())
        for piece in pieces:
            self._hash.update(piece.data)
            yield piece

    def add(
        self, name: str, shape: tuple[int, ...], dtype: DType, pieces: Iterable[np.ndarray]
    ) -> None:
        for _ in self.passing(name, shape, dtype, pieces):
            pass

    def text(self) -> str:
        return self._hash.hexdigest()


def _tensor_if_possible(array: Lazy | np.ndarray) -> Tensor | np.ndarray:
    try:
        dtypes.as_dtype(array.dtype)
    except TypeError:
        return array.read() if isinstance(array, Lazy) else array
    return Tensor(array)
