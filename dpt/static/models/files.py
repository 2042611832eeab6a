"""A saved model's two files, and the checksums that tie them together."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from dpt.files import save_atomically, write_atomically
from dpt.static.models import format
from dpt.static.models.format import ModelError, Saved
from dpt.static.models.reader import Model, field, read_model
from dpt.tensor import dtypes

PROGRAM_SUFFIX, WEIGHTS_SUFFIX = ".program.json", ".weights.safetensors"


class Paths(NamedTuple):
    program: Path
    weights: Path

    @classmethod
    def of(cls, path_prefix: str | os.PathLike[str]) -> "Paths":
        """Either file's path may stand for the prefix."""
        prefix = os.fspath(path_prefix).removesuffix(PROGRAM_SUFFIX).removesuffix(WEIGHTS_SUFFIX)
        return cls(with_suffix(prefix, PROGRAM_SUFFIX), with_suffix(prefix, WEIGHTS_SUFFIX))


def with_suffix(path_prefix: str | os.PathLike[str], suffix: str) -> Path:
    prefix = os.fspath(path_prefix)
    if os.path.basename(prefix) in ("", ".", ".."):
        raise ValueError(f"{prefix!r} names no file. Give a prefix such as 'folder/model'.")
    return Path(prefix.removesuffix(suffix) + suffix).expanduser()


def save(saved: Saved, paths: Paths) -> None:
    text = _layout(sealed(saved)).encode()
    try:  # what could not be loaded must not replace what can
        _check_size("program", len(text), format.MOST_PROGRAM_BYTES)
        weight_bytes = sum(array.nbytes for array in saved.weights.values())
        _check_size("weights", weight_bytes + len(text), format.MOST_WEIGHT_BYTES)
        read_model(saved, math.inf)
    except ModelError as error:
        raise ModelError(f"Cannot save the model. {error}") from None

    def write_both(draft: Path) -> None:
        """Neither file is replaced until both are written."""
        draft.write_bytes(text)
        write_atomically(paths.weights, lambda x: safetensors.numpy.save_file(saved.weights, x))

    save_atomically(paths.program, write_both)


def load(paths: Paths, memory_limit: float) -> Model:
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no file {path}. A model saved as PREFIX has two: "
                f"PREFIX{PROGRAM_SUFFIX} and PREFIX{WEIGHTS_SUFFIX}."
            )
    try:
        _check_size("program", paths.program.stat().st_size, format.MOST_PROGRAM_BYTES)
        _check_size("weights", paths.weights.stat().st_size, format.MOST_WEIGHT_BYTES)
        document = _read_program(paths.program)
        weights = _read_weights(paths.weights)
        if document.get("weights_checksum") != _weights_checksum(weights):
            raise ModelError(
                f"{paths.weights} is damaged, or comes from another save. Save or copy both again."
            )
        return read_model(Saved(document, weights), memory_limit)
    except ModelError as error:
        raise ModelError(f"Cannot load the model {paths.program}. {error}") from None


def sealed(saved: Saved) -> dict[str, Any]:
    document = {**saved.document, "weights_checksum": _weights_checksum(saved.weights)}
    return {**document, "checksum": _checksum(document)}


def _checksum(document: dict[str, Any]) -> str:
    """Of the content, so that new line ends or indentation do no harm."""
    content = {key: item for key, item in document.items() if key != "checksum"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _weights_checksum(weights: Mapping[str, np.ndarray]) -> str:
    """Of the arrays as they were read, since the file may be replaced meanwhile."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _layout(document: dict[str, Any]) -> str:
    """One line for each entry."""

    def shown(item: object) -> str:
        if not isinstance(item, list):
            return json.dumps(item)
        return "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in item) + "\n ]"

    return "{\n" + ",\n".join(f' "{key}": {shown(x)}' for key, x in document.items()) + "\n}\n"


def _check_size(part: str, size: int, limit: int) -> None:
    if size > limit:
        raise ModelError(f"The {part} file has {size:,} bytes; the limit is {limit:,}.")


def _read_program(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        is_model = isinstance(document, dict) and document.get("format") == format.FORMAT
        checksum = _checksum(document) if is_model else None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"It is cut short, or is not JSON: {error}.") from None
    if not is_model:
        raise ModelError("It is not a program that dpt saved.")
    if not 1 <= (version := field(document, "version", int)) <= format.VERSION:
        raise ModelError(
            f"It has format version {version}, and this release reads up to version "
            f"{format.VERSION}. Upgrade dpt."
        )
    if document.get("checksum") != checksum:
        raise ModelError("It does not match its checksum, so it was damaged or edited.")
    return document


def _read_weights(path: Path) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, framework="np") as file:
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                dtypes.as_dtype("bfloat16")  # which makes the type known to NumPy
            return {name: file.get_tensor(name) for name in names}
    # The last three come from NumPy, for a dtype or a shape that it lacks.
    except (safetensors.SafetensorError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(f"{path} is cut short or damaged: {error}.") from None
