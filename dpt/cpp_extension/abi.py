"""The C ABI of include/dpt/extension.h. A structure keeps alive the ones that it points to."""

import ctypes
import operator
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_char, c_char_p, c_double, c_int64, c_void_p
from typing import Any

import numpy as np

from dpt.ir.dims import Dim, Symbol
from dpt.ir.op import DType, Type

VERSION = 1
_INPUT, _OUTPUT, _INTEGERS, _FLOATS, _TEXT = range(5)
_MOST_AXES = 64
_UNKNOWN = -(2**62)
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
_DTYPES: list[DType] = [np.dtype(name) for name in _NAMES]
_OPERATIONS = {b"+": operator.add, b"-": operator.sub, b"*": operator.mul, b"/": operator.floordiv}

_Derive = ctypes.CFUNCTYPE(c_int64, c_char, c_int64, c_int64)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int64),
        ("ndim", c_int64),
        ("shape", POINTER(c_int64)),
    )


class _Argument(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kind", c_int64), ("count", c_int64), ("items", c_void_p))


class Invocation(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("count", c_int64),
        ("arguments", POINTER(_Argument)),
        ("stream", c_void_p),
        ("derive", _Derive),
        ("error", c_void_p),
        ("error_size", c_int64),
    )


class Declaration(ctypes.Structure):
    _fields_ = (
        ("next", c_void_p),
        *((name, c_char_p) for name in ("name", "signature", "whole", "summed")),
        ("row_wise", c_int64),
        ("infer", c_void_p),
        ("kernels", c_void_p * 2 * 2 * 2),
    )


def c_array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def tensor_of(array: Any) -> Tensor:
    """For a dense array of NumPy or CuPy, which the caller keeps alive."""
    data = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return Tensor(data, _DTYPES.index(array.dtype), array.ndim, c_array(c_int64, array.shape))


def invocation_of(
    function: int,
    inputs: Mapping[str, Sequence[Any]],
    outputs: Mapping[str, Sequence[Any]],
    attributes: Mapping[str, Any],
    as_tensor: Callable[[Any], Tensor] = tensor_of,
) -> Invocation:
    named = [
        (name, kind, c_array(Tensor, list(map(as_tensor, group))))
        for kind, groups in ((_INPUT, inputs), (_OUTPUT, outputs))
        for name, group in groups.items()
    ]
    named += [(name, *_attribute(value)) for name, value in attributes.items()]
    arguments = [_Argument(n.encode(), kind, len(x), ctypes.addressof(x)) for n, kind, x in named]
    invocation = Invocation(function, len(arguments), c_array(_Argument, arguments))
    invocation.kept = named
    return invocation


def _attribute(value: Any) -> tuple[int, Any]:
    if isinstance(value, str):
        return _TEXT, ctypes.create_string_buffer(value.encode())
    items = value if isinstance(value, tuple) else (value,)
    if any(isinstance(item, float) for item in items):
        return _FLOATS, c_array(c_double, items)
    return _INTEGERS, c_array(c_int64, items)


class Inference:
    """A call of a shape rule. Symbols cross as codes, and the rule's arithmetic is done here."""

    def __init__(
        self,
        rule: int,
        inputs: Mapping[str, Sequence[Any]],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
        dtype: DType,
    ) -> None:
        self._symbols: list[Symbol] = []
        given = {name: list(map(self._encoded, group)) for name, group in inputs.items()}
        blank = {
            n: [Tensor(None, _DTYPES.index(dtype), -1, (c_int64 * _MOST_AXES)())] for n in outputs
        }
        self.invocation = invocation_of(rule, given, blank, attributes, lambda tensor: tensor)
        self.invocation.derive = _Derive(self._derive)

    def results(self) -> list[Type | None]:
        outputs = [items[0] for _, kind, items in self.invocation.kept if kind == _OUTPUT]
        return [
            None if y.ndim < 0 else Type(tuple(map(self._dim, y.shape[: y.ndim])), _DTYPES[y.dtype])
            for y in outputs
        ]

    def _encoded(self, x: Any) -> Tensor:
        shape = c_array(c_int64, list(map(self._code, x.shape)))
        return Tensor(None, _DTYPES.index(x.dtype), len(shape), shape)

    def _derive(self, operation: bytes, left: int, right: int) -> int:
        return self._code(_OPERATIONS[operation](self._dim(left), self._dim(right)))

    def _code(self, dim: Dim) -> int:
        if not isinstance(dim, Symbol):
            return dim
        self._symbols.append(dim)
        return _UNKNOWN - len(self._symbols) + 1

    def _dim(self, code: int) -> Dim:
        return code if code > _UNKNOWN else self._symbols[_UNKNOWN - code]
