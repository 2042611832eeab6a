"""Reads the tensors that an ONNX file holds, or that lie in files beside it."""

import math
import os
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from dpt.ir.op import DType
from dpt.onnx.importing.graph import shown
from dpt.onnx.importing.values import dtype_of
from dpt.static.models.format import MOST_AXES, ModelError


class TensorReader:
    def __init__(self, path: Path | None, memory_limit: float) -> None:
        self._path, self._limit, self._total = path, memory_limit, 0

    def reserve(self, nbytes: int, name: str) -> None:
        self._total += nbytes
        if self._total > self._limit:
            raise ModelError(
                f"With {shown(name)} the weights would take {self._total:,} bytes, and "
                f"memory_limit is {self._limit:,}."
            )

    def read(self, proto: TensorProto, name: str) -> np.ndarray:
        try:
            return self._read(proto, name)
        except ModelError:
            raise
        except (ValueError, TypeError, OverflowError, OSError) as error:
            raise ModelError(f"The tensor {shown(name)} cannot be read: {error}.") from None

    def _read(self, proto: TensorProto, name: str) -> np.ndarray:
        dtype, shape = dtype_of(proto.data_type), list(proto.dims)
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"{shown(shape)} is no shape of at most {MOST_AXES} axes")
        count = math.prod(shape)
        self.reserve(count * dtype.itemsize, name)
        if proto.data_location == TensorProto.EXTERNAL:
            return _viewed(self._external(proto, count * dtype.itemsize), dtype, shape)
        if proto.HasField("raw_data"):
            return _viewed(proto.raw_data, dtype, shape)
        held = sum(map(len, [proto.float_data, proto.double_data]))
        held += sum(map(len, [proto.int32_data, proto.int64_data]))
        if held != count:
            raise ValueError(f"its shape {shape} has {count:,} elements, but it holds {held:,}")
        return np.asarray(numpy_helper.to_array(proto), dtype)

    def _external(self, proto: TensorProto, nbytes: int) -> bytes:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
        if length != nbytes or offset < 0:
            raise ValueError(
                f"its shape {list(proto.dims)} needs {nbytes:,} bytes, but it is given {length:,} "
                f"at offset {offset:,}"
            )
        path = self._beside(location)
        if not path.is_file():
            raise ValueError(f"its data file {shown(location)} is missing, or is no plain file")
        if offset + length > path.stat().st_size:
            raise ValueError(f"its data file {shown(location)} is truncated")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def _beside(self, location: str) -> Path:
        assert self._path is not None
        if not (Path(location).is_absolute() or ".." in Path(location).parts):
            folder, model, target = (
                Path(os.path.realpath(path))
                for path in (self._path.parent, self._path, self._path.parent / location)
            )
            # In Hugging Face's cache, all of a model's files are links into one folder of blobs.
            is_blob = target.parent == model.parent and model.parent.name == "blobs"
            if is_blob or target.is_relative_to(folder):
                return target
        raise ValueError(f"its data file {shown(location)} lies outside the model's folder")


def _viewed(content: bytes, dtype: DType, shape: list[int]) -> np.ndarray:
    if len(content) != (nbytes := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"its shape {shape} needs {nbytes:,} bytes, but it has {len(content):,}")
    if dtype.kind == "b":  # kernels count on 0 and 1
        return np.frombuffer(content, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(content, dtype).reshape(shape)
