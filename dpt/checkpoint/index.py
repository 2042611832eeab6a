"""Reads the arrays of a safetensors file, or of the shards that a JSON index lists."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from dpt.tensor import dtypes

LARGEST_JSON = 32 * 2**20
MOST_SHARDS = 1000


class DamagedFileError(ValueError):
    """The file is cut short, has changed since it was written, or never was safetensors."""


class StoredArrays(Mapping[str, np.ndarray]):
    """The arrays by name. Opening reads only the headers, and an array is read when asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self.metadata = path, dict[str, str]()
        self._files: dict[str, Any] = {}
        self._raw: dict[Any, _RawFile] = {}
        with contextlib.ExitStack() as stack:
            if path.name.endswith(".index.json"):
                self._open_shards(stack)
            else:
                file = self._enter(stack, path)
                self._files, self.metadata = dict.fromkeys(file.keys(), file), file.metadata() or {}
            self._stack = stack.pop_all()

    def _enter(self, stack: contextlib.ExitStack, path: Path) -> Any:
        raw = stack.enter_context(path.open("rb"))  # also for Python's errors, which have the cause
        file = stack.enter_context(_open(path))
        self._raw[file] = _RawFile(raw)
        return file

    def _open_shards(self, stack: contextlib.ExitStack) -> None:
        names = shard_names(self.path)
        for shard in sorted(set(names.values())):
            file = self._enter(stack, file_in(self.path, shard))
            for key in file.keys():  # noqa: SIM118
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
        if (kind := self.dtype(name)).startswith(("F4", "F6_", "F8_")):
            raise ValueError(
                f"{self.path} holds {name!r} as {kind}; dpt reads floats of 16 bits or more."
            )
        if kind == "BF16":
            dtypes.as_dtype("bfloat16")  # teaches NumPy the name, by an import that is slow
        return self._files[name].get_tensor(name)

    def floats(self, name: str, transposed: bool = False) -> np.ndarray:
        """The array, dense, with bfloat16 as float32. Teaching NumPy that type takes a second."""
        if self.dtype(name) != "BF16":
            return np.asarray(self[name].T if transposed else self[name], order="C")
        bits = self._raw[self._files[name]].bytes_of(name).view("<u2").reshape(self.shape(name))
        wide = np.left_shift(bits.T if transposed else bits, 16, dtype=np.uint32, order="C")
        return wide.view(np.float32)

    def shape(self, name: str) -> list[int]:
        return self._files[name].get_slice(name).get_shape()

    def dtype(self, name: str) -> str:
        """As the format spells it, such as "F32"."""
        return self._files[name].get_slice(name).get_dtype()


class _RawFile:
    """The bytes of a file whose header `safetensors` has checked."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    @functools.cached_property
    def _header(self) -> tuple[dict[str, Any], int]:
        """Its entries, and where the arrays begin."""
        size = int.from_bytes(os.pread(self._file.fileno(), 8, 0), "little")
        return json.loads(os.pread(self._file.fileno(), size, 8)), 8 + size

    def bytes_of(self, name: str) -> np.ndarray:
        entries, origin = self._header
        start, stop = entries[name]["data_offsets"]
        found, done = np.empty(stop - start, np.uint8), 0
        while done < len(found):
            count = os.preadv(self._file.fileno(), [found[done:].data], origin + start + done)
            if not count:
                raise DamagedFileError(f"{self._file.name} was cut short while it was read.")
            done += count
        return found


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


def _open(path: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "np")
    except safetensors.SafetensorError as error:
        raise DamagedFileError(
            f"{path} is damaged, or is not a safetensors file; dpt never reads pickles. {error}."
        ) from None
