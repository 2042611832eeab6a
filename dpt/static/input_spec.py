"""Describes an input of a layer that is to be saved."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dpt.tensor import dtypes
from dpt.tensor.tensor import Tensor


class InputSpec:
    """The shape, type and name of one input of a model that is saved or exported.

    A size of -1 or None varies. With `lod_level=1` the input is ragged, as in `static.data`.
    """

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: DTypeLike = "float32",
        name: str | None = None,
        *,
        lod_level: int = 0,
    ) -> None:
        self.shape = tuple(-1 if size is None else operator.index(size) for size in shape)
        self.dtype, self.name, self.lod_level = dtypes.as_dtype(dtype), name, lod_level

    @classmethod
    def from_tensor(cls, tensor: Tensor, name: str | None = None) -> InputSpec:
        """The spec of inputs with that tensor's shape and type."""
        if tensor._lengths is not None:
            return cls([-1, *tensor.shape[1:]], tensor.dtype, name, lod_level=1)
        return cls(tensor.shape, tensor.dtype, name)

    @classmethod
    def from_numpy(cls, ndarray: np.ndarray, name: str | None = None) -> InputSpec:
        """The spec of inputs with that array's shape and type."""
        return cls(ndarray.shape, ndarray.dtype, name)

    def __repr__(self) -> str:
        ragged = f", lod_level={self.lod_level}" if self.lod_level else ""
        return f"InputSpec(shape={self.shape}, dtype={self.dtype}, name={self.name!r}{ragged})"
