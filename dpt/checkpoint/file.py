"""`save` and `load`: one object in one safetensors file. docs/checkpoints.md has the format."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpt.checkpoint.index import DamagedFileError, StoredArrays
from dpt.checkpoint.structure import Encoder, decode
from dpt.files import save_atomically
from dpt.tensor import dtypes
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
    contents = str(version), structure, _checksum(structure, encoder.arrays)
    write_arrays(path, encoder.arrays, dict(zip(_FIELDS, contents, strict=True)))


def write_arrays(
    path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray], metadata: dict[str, str]
) -> None:
    import safetensors.numpy

    def write(draft: Path) -> None:
        try:
            safetensors.numpy.save_file(dict(arrays), draft, metadata)
        except safetensors.SafetensorError as error:  # it keeps a system error only as text
            if code := re.search(r"(?:os error|code:) (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise OSError(f"Cannot write {path}. {error}") from error

    save_atomically(Path(path).expanduser(), write)


def load(path: str | os.PathLike[str], *, return_numpy: bool = False) -> Any:
    """What `save` wrote, or a dict of the tensors in any other safetensors file.

    `path` may also be the index of a model's shards, such as "model.safetensors.index.json". With
    `return_numpy`, tensors come back as NumPy arrays.
    """
    metadata, arrays = _read(Path(path).expanduser())
    if metadata.keys().isdisjoint(_FIELDS):
        return {name: x if return_numpy else _tensor_if_possible(x) for name, x in arrays.items()}
    version, structure, checksum = (metadata.get(field, "") for field in _FIELDS)
    if version not in map(str, range(1, VERSION + 1)) or checksum != _checksum(structure, arrays):
        raise DamagedFileError(f"{path} is damaged: its contents do not match its checksum.")
    return decode(json.loads(structure), arrays, return_numpy)


def digest(obj: Any) -> str:
    """Equal for objects that `save` would write alike."""
    encoder = Encoder()
    return _checksum(json.dumps(encoder.encode(obj)), encoder.arrays)


def _read(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    with StoredArrays(path) as stored:
        version = stored.metadata.get(_FIELDS[0], "")
        if version.isdecimal() and int(version) > VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this release of dpt reads up to "
                f"{VERSION}. Upgrade dpt."
            )
        return stored.metadata, dict(stored)


def _checksum(structure: str, arrays: Mapping[str, np.ndarray]) -> str:
    hashed = hashlib.sha256(structure.encode())
    for name in sorted(arrays):
        array = arrays[name]
        hashed.update(f"\n{name}\n{array.dtype.name}\n{list(array.shape)}\n".encode())
        hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def _tensor_if_possible(array: np.ndarray) -> Tensor | np.ndarray:
    try:
        dtypes.as_dtype(array.dtype)
    except TypeError:
        return array
    return Tensor(array)
