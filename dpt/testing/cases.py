"""A function with its inputs. Inputs and results may nest, but the checkers see flat lists."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.kinds import DType, is_float
from dpt.tensor import dtypes
from dpt.tensor.tensor import Tensor

Inputs: TypeAlias = Sequence[Any] | Mapping[str, Any]
Arrays: TypeAlias = dict[str, np.ndarray]

_ARRAYS = (np.ndarray, np.generic, Tensor)


class Case:
    def __init__(self, inputs: Inputs, attrs: Mapping[str, Any] | None) -> None:
        if not isinstance(inputs, list | tuple | Mapping):
            raise TypeError(
                f"inputs must be a list or a dict, not {type(inputs).__name__}. "
                "Write [x] for one input."
            )
        pairs = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
        self.inputs: dict[Any, Any] = dict(pairs)
        self._attrs = attrs or {}
        self.arrays: Arrays = {
            name: np.array(leaf) for key in self.inputs for name, leaf in self.arrays_in(key)
        }
        self._float_types = [x.dtype for x in self.arrays.values() if is_float(x.dtype)]

    def arrays_in(self, key: int | str) -> list[tuple[str, Any]]:
        """An input that is a list has several, and an optional one may have none."""
        leaves = named_leaves(self.inputs[key], f"input {key!r}")
        return [(name, leaf) for name, leaf in leaves if isinstance(leaf, _ARRAYS)]

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as a function of what stands for `arrays`, one argument each."""
        keys = list(self.inputs)
        by_name = set(keys) <= _parameters(function)

        def call(*operands: Any) -> Any:
            values = _filled(list(self.inputs.values()), iter(operands))
            if by_name:
                return function(**dict(zip(keys, values, strict=True)), **self._attrs)
            return function(*values, **self._attrs)

        return call

    def trial_types(self, asked: Sequence[DTypeLike | None] | None) -> list[DType | None]:
        """None leaves each input's type as it is."""
        if asked is None:
            usual = dict.fromkeys([*self._float_types, dtypes.float32, dtypes.float64])
            return list(usual) if self._float_types else [None]
        chosen = [x if x is None else dtypes.as_dtype(x) for x in choices("dtypes", asked)]
        if wrong := [str(x) for x in chosen if x is not None and not is_float(x)]:
            raise ValueError(f"dtypes are the types to give float inputs, so not {wrong[0]}.")
        return chosen


def choices(name: str, items: Any) -> list[Any]:
    """One item or several, but not none: a check of nothing would pass."""
    chosen = list(items) if isinstance(items, list | tuple | set | range) else [items]
    if not chosen:
        raise ValueError(f"{name} is empty, so nothing would be checked.")
    return chosen


def in_type(arrays: Arrays, dtype: DType | None) -> Arrays:
    return {
        name: x.astype(dtype) if dtype is not None and is_float(x.dtype) else x
        for name, x in arrays.items()
    }


def named_results(returned: Any) -> dict[str, Any]:
    return {name: x for name, x in named_leaves(returned, "result") if x is not None}


def named_leaves(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(item, list | tuple | Mapping):
        yield name, item
        return
    for key, part in item.items() if isinstance(item, Mapping) else enumerate(item):
        yield from named_leaves(part, f"{name} {key!r}" if name == "result" else f"{name}[{key!r}]")


def _filled(item: Any, operands: Iterator[Any]) -> Any:
    if isinstance(item, Mapping):
        return {key: _filled(part, operands) for key, part in item.items()}
    if isinstance(item, list | tuple):
        parts = [_filled(part, operands) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return next(operands) if isinstance(item, _ARRAYS) else item


def _parameters(function: Callable[..., Any]) -> set[Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a function written in C, such as a ufunc
        return set()
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
