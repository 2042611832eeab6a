"""What flows through a graph as it runs.

Whatever follows from constants and shapes alone is an array, or `Sizes` if some are free. A Reshape
thus gets plain sizes, as in code written by hand, and its rows stay with their workers.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import dpt
from dpt import Tensor
from dpt.ir.dims import Symbol, is_bound
from dpt.ir.op import DType
from dpt.onnx.importing.limits import MOST_KNOWN
from dpt.tensor.dtypes import parse_dtype
from dpt.tensor.mode import can_read

Value: TypeAlias = Any
"""A Tensor, an array, Sizes, a list of those for a sequence, a sublayer, or None if absent."""

_TYPE_NAMES = {  # by their numbers in TensorProto.DataType
    1: "float32",
    2: "uint8",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    16: "bfloat16",
}


class FreeSizeError(ValueError):
    """A converter needs a number where there is still a symbol."""


@dataclass(frozen=True)
class Sizes:
    """Integers or booleans of which some are symbols, as in a static program or an export."""

    dims: np.ndarray
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.dims.shape


def sizes(dims: Any, dtype: DType | str = "int64") -> np.ndarray | Sizes:
    """A plain array, unless there is a symbol among `dims`."""
    array = np.array(dims, object)
    if any(isinstance(dim, Symbol) for dim in array.flat):
        return Sizes(array, np.dtype(dtype))
    return array.astype(dtype)


def dtype_of(number: int) -> DType:
    if number not in _TYPE_NAMES:
        from onnx import TensorProto

        names = {code: name for name, code in TensorProto.DataType.items()}
        raise TypeError(f"dpt has no tensors of the type {names.get(number, number)}")
    return parse_dtype(_TYPE_NAMES[number])


def as_tensor(value: Value) -> Any:
    if isinstance(value, list):
        return list(map(as_tensor, value))
    if isinstance(value, Sizes):
        numbers = [dpt.cast(dim, value.dtype) for dim in value.dims.flat]
        return dpt.stack(numbers).reshape(value.shape)
    return dpt.to_tensor(value) if isinstance(value, np.ndarray) else value


def are_known(values: list[Value]) -> bool:
    """Whether all follow from constants and shapes alone."""
    return all(isinstance(x, np.ndarray | Sizes | None) for x in values)


def as_known(value: Value) -> Any:
    """As a Python number or nested lists, which may hold symbols."""
    if value is None:
        return None
    if isinstance(value, Tensor) and not can_read():
        raise TypeError(
            "a size or a choice depends on a tensor's elements, so it cannot be traced. Call the "
            "model eagerly, or in a step with @dpt.data_parallel(trace=False)"
        )
    if math.prod(value.shape) > MOST_KNOWN:
        raise ValueError(f"sizes and options may have at most {MOST_KNOWN:,} elements")
    return (value.dims if isinstance(value, Sizes) else value).tolist()


def one(known: Any) -> Any:
    """The number that a scalar holds. Exporters also write it as a list of one."""
    while isinstance(known, list):
        if len(known) != 1:
            raise ValueError(f"{len(known)} numbers stand where one belongs")
        (known,) = known
    return known


def fixed(known: Any, what: str) -> Any:
    """Raise if it holds a symbol."""
    if not is_bound(tuple(known) if isinstance(known, list) else known):
        raise FreeSizeError(f"{what} must be fixed before the program runs; give the inputs' sizes")
    return known


def bytes_in(value: Value) -> int:
    """Sizes that are still free count as nothing."""
    if isinstance(value, list):
        return sum(map(bytes_in, value))
    if isinstance(value, Tensor):
        return math.prod(value.shape) * value.dtype.itemsize if is_bound(value.dims) else 0
    return value.nbytes if isinstance(value, np.ndarray) else 0
