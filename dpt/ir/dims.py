"""Dimensions: integers, or symbols for sizes that are known only when a program runs."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

K = TypeVar("K")
V = TypeVar("V")

COUNTED = "count:"
"""How the name of a counted size begins."""

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Symbol:
    """A size that a feed binds, or, if it has operands, a function of other sizes."""

    name: str
    operands: tuple[Dim, ...] = ()

    def __add__(self, other: Dim) -> Dim:
        return self if _is(other, 0) else derive("+", self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if _is(other, 1) else derive("*", self, other)

    def __sub__(self, other: Dim) -> Dim:
        return self if _is(other, 0) else derive("-", self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return derive("-", other, self)

    def __floordiv__(self, other: Dim) -> Dim:
        return self if _is(other, 1) else derive("//", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return derive("//", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __hash__(self) -> int:
        return hash(self.name)  # see SizeDict

    def __repr__(self) -> str:
        if not self.operands:
            return self.name
        left, right = self.operands
        if self.name.isalpha():
            return f"{self.name}({left}, {right})"
        return f"({left} {self.name} {right})"


class HasSizes:
    """An attribute with dimensions somewhere inside it, such as the body of a loop."""

    symbols: set[Symbol]

    def substitute(self, sizes: Mapping[Symbol, int]) -> HasSizes:
        raise NotImplementedError


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]
_PLAIN = frozenset([int, float, bool, str])
_DIMS = (int, Symbol, numbers.Integral)


class SizeDict(MutableMapping[K, V]):
    """A small dict whose keys hold sizes. It only compares them, since a hash pins a Varying."""

    def __init__(self, pairs: Iterable[tuple[K, V]] = ()) -> None:
        self._keys: list[K] = []
        self._items: list[V] = []
        self.update(pairs)

    def _position(self, key: K) -> int:
        for position, own in enumerate(self._keys):
            if own is key or own == key:
                return position
        raise KeyError(key)

    def __getitem__(self, key: K) -> V:
        return self._items[self._position(key)]

    def __setitem__(self, key: K, item: V) -> None:
        if key in self._keys:
            self._items[self._position(key)] = item
        else:
            self._keys.append(key)
            self._items.append(item)

    def __delitem__(self, key: K) -> None:
        del self._items[position := self._position(key)], self._keys[position]

    def __iter__(self) -> Iterator[K]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def derive(function: str, left: Dim, right: Dim) -> Dim:
    if not (isinstance(left, _DIMS) and isinstance(right, _DIMS)):
        return NotImplemented  # such as a tensor, whose own operator takes over
    if isinstance(left, Symbol) or isinstance(right, Symbol):
        return Symbol(function, (left, right))
    return _FUNCTIONS[function](left, right)


def _is(dim: object, number: int) -> bool:
    return isinstance(dim, int) and dim == number


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def substitute(item: Any, sizes: Mapping[Symbol, int]) -> Any:
    """`item` with its symbols replaced, also inside tuples."""
    if isinstance(item, tuple):
        return tuple(substitute(part, sizes) for part in item)
    if not isinstance(item, Symbol):
        return item.substitute(sizes) if isinstance(item, HasSizes) else item
    if item.operands:
        return derive(item.name, *substitute(item.operands, sizes))
    return sizes.get(item, item)


def bind_symbols(sizes: dict[Symbol, int], shape: Shape, actual: Iterable[int]) -> None:
    """Add to `sizes` the symbols that `shape` is the first to have."""
    for dim, size in zip(shape, actual, strict=False):
        if isinstance(dim, Symbol) and not dim.operands:
            sizes.setdefault(dim, size)


def may_equal(left: Dim, right: Dim) -> bool:
    """A symbol passes here; the check is made again once it is bound."""
    return left == right or isinstance(left, Symbol) or isinstance(right, Symbol)


def equal_shapes(left: Shape, right: Shape) -> bool:
    """As `==`, which would compare sizes that vary even where the ranks differ."""
    return len(left) == len(right) and left == right


def same_shape(left: Shape, right: Shape) -> bool:
    return len(left) == len(right) and all(map(may_equal, left, right))


def with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. A symbol is taken not to be 1, so that it is never the one stretched."""
    result = max(shapes, key=len)
    for shape in shapes:
        if equal_shapes(shape, result):
            continue
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if dim == 1:
                continue
            if result[axis] != 1 and not may_equal(dim, result[axis]):
                shown = " and ".join(str(list(shape)) for shape in shapes)
                raise ValueError(f"shapes {shown} do not broadcast together")
            if result[axis] == 1 or isinstance(dim, int):
                result = with_dim(result, axis, dim)
    return result


def is_bound(item: Any) -> bool:
    """Whether it has no symbols, also inside tuples."""
    if isinstance(item, tuple):
        return _PLAIN.issuperset(map(type, item)) or all(map(is_bound, item))
    return not item.symbols if isinstance(item, HasSizes) else not isinstance(item, Symbol)


def symbols_in(item: Any) -> set[Symbol]:
    """Those that a feed or a run binds, also inside tuples and formulas."""
    if isinstance(item, Symbol):
        return symbols_in(item.operands) or {item}
    if isinstance(item, HasSizes):
        return set(item.symbols)
    return set().union(*map(symbols_in, item)) if isinstance(item, tuple) else set()


def estimate(dim: Dim) -> int:
    """For weighing costs: a size that only a run can tell is taken to be large."""
    if isinstance(dim, int):
        return dim
    return _FUNCTIONS[dim.name](*map(estimate, dim.operands)) if dim.operands else 4096


def is_counted(item: Any) -> bool:
    """Whether it depends on a count of elements, such as how many a mask selects."""
    return any(symbol.name.startswith(COUNTED) for symbol in symbols_in(item))
