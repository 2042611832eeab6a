"""Numbers that follow from the sizes of a step's inputs, and remember how.

A `Varying` acts as the number that it is in this run, so code takes the path that it would take
anyway. Arithmetic on it is noted. Whatever lets its value out, such as a comparison or `range`,
*pins* that result. Other sizes that give the same pinned results would take the same path.

It is no subclass of `int`, whose value C code could read unnoticed. Symbols, in `dims.py`, are
another thing: sizes that are not known at all until a program runs.
"""

from __future__ import annotations

import contextlib
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np

_MARK = re.compile("⟦(\\d+):(.*?)⟧")


class Derivation:
    """All that one run computes from some sizes. Each size, constant and result has a slot."""

    def __init__(self, sizes: Sequence[int], place: Callable[[], str] = str) -> None:
        """`place` says where in the source the run is."""
        self.is_open = True
        """Once it is closed, its Varyings are mere stand-ins for the values that they had."""
        self.is_marking = False
        self.conversions: dict[int, str] = {}
        """For each size, the first place that needed a plain number which follows from it."""
        self._place = place
        self._slots: list[Any] = list(sizes)
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self._pinned: set[int] = set()
        self._constants: dict[Any, int] = {}
        self._results: dict[Hashable, Any] = {}
        self._varyings = {
            i: VaryingInt(self, i, size, frozenset([i])) for i, size in enumerate(sizes)
        }
        self.sizes: list[Any] = list(self._varyings.values())

    def close(self) -> None:
        self.is_open, self._place = False, str
        self._constants, self._results, self._varyings, self.sizes = {}, {}, {}, []

    def evaluate(self, sizes: Sequence[int]) -> list[Any] | None:
        """The slots for other sizes, or None if the run might then have gone another way."""
        found, pinned = self._slots, self._pinned
        slots = [*sizes, *found[len(sizes) :]]
        if any(slots[i] != found[i] for i in pinned.intersection(range(len(sizes)))):
            return None
        for slot, function, operands in self._steps:
            try:
                result = slots[slot] = function(*map(slots.__getitem__, operands))
            except (ArithmeticError, ValueError):  # a run would meet the error itself
                return None
            if type(result) is not type(found[slot]):
                return None
            if slot in pinned and not _is_same(result, found[slot]):
                return None
        return slots

    def replay(self, sizes: Sequence[Any]) -> list[Any]:
        """As `evaluate`, for sizes that fit, and that are Varyings of another derivation."""
        slots = [*sizes, *self._slots[len(sizes) :]]
        for slot, function, operands in self._steps:
            slots[slot] = derived(function, *map(slots.__getitem__, operands))
        return slots

    def pin(self, item: Varying) -> None:
        self._pinned.add(item._slot)
        for size in item._sizes - self.conversions.keys():
            self.conversions[size] = self._place()

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """A block in which a Varying is formatted as a mark, for a `Stencil`."""
        self.is_marking = True
        try:
            yield
        finally:
            self.is_marking = False

    def _apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if function in _SIMPLIFIED and all(map(is_int, operands)):
            simpler = self._simplified(function, *operands)
            if simpler is not None:
                return simpler
        return self._step(function, operands)

    def _step(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        slots = tuple(map(self._slot_of, operands))
        if (key := (function, slots)) not in self._results:
            result = function(*map(self._slots.__getitem__, slots))
            self._steps.append((slot := len(self._slots), function, slots))
            self._slots.append(result)
            if kind := _KINDS.get(type(result)):
                sizes = frozenset().union(*(x._sizes for x in operands if type(x) in VARYING))
                result = self._varyings[slot] = kind(self, slot, result, sizes)
            else:
                self._pinned.add(slot)
            self._results[key] = result
        return self._results[key]

    def _slot_of(self, item: Any) -> int:
        if type(item) in VARYING:
            return item._slot
        key = type(item), repr(item) if type(item) in (int, float, str) else id(item)
        if key not in self._constants:
            self._constants[key] = len(self._slots)
            self._slots.append(item)
        return self._constants[key]

    def _simplified(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Equal products are one object, and factors cancel: `6 * n // (2 * n)` is a plain 3."""
        terms = [x._term if type(x) is VaryingInt else (x, ()) for x in operands]
        if function is _multiply:
            return self._product(math.prod(n for n, _ in terms), [x for _, xs in terms for x in xs])
        (number, factors), (divisor, below) = terms
        if function is operator.add or function is operator.sub:
            is_left = function is operator.add and not number
            return operands[1] if is_left else None if divisor else operands[0]
        if not operands[1] or number % divisor or Counter(below) - Counter(factors):
            return None
        rest = (Counter(factors) - Counter(below)).elements()
        return 0 if function is operator.mod else self._product(number // divisor, list(rest))

    def _product(self, number: int, slots: list[int]) -> Any:
        if not (number and slots):
            return number
        factors = [self._varyings[slot] for slot in sorted(slots)]
        if number == 1 and len(factors) == 1:
            return factors[0]
        result = self._step(_multiply, [number, *factors])
        result._term = number, tuple(sorted(slots))
        return result


def derived(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, which varies if they do. The function must be pure, and pickle."""
    if VARYING.isdisjoint(map(type, operands)):
        return function(*operands)
    derivation = next(x._derivation for x in operands if type(x) in VARYING)
    if not derivation.is_open:
        return derived(function, *(plain(x) if is_of(x, derivation) else x for x in operands))
    own = [
        x if type(x) not in VARYING or x._derivation is derivation else plain(x) for x in operands
    ]
    return derivation._apply(function, own)


def plain(item: Any) -> Any:
    """With each Varying pinned and replaced by its value, also inside tuples, lists and dicts."""
    kind = type(item)
    if kind in VARYING:
        if item._derivation.is_open:
            item._derivation.pin(item)
        return item._value
    if kind is dict:
        return {key: plain(part) for key, part in item.items()}
    return kind(map(plain, item)) if kind in (tuple, list) else item


def is_of(item: Any, derivation: Derivation) -> bool:
    return type(item) in VARYING and item._derivation is derivation


def is_int(item: object) -> TypeGuard[int]:
    """What `type(item) is int` would say in a run with plain sizes."""
    return type(item) is int or type(item) is VaryingInt


def as_index(item: Any) -> int:
    """As `operator.index`, but it pins nothing."""
    return item if type(item) is VaryingInt else operator.index(item)  # type: ignore[return-value]


def shown_sizes(sizes: Sequence[Any]) -> str:
    """As a list, for a message that goes in a program. It pins nothing."""
    return derived(_as_list, *sizes)


def _as_list(*sizes: Any) -> str:
    return str(list(sizes))


class Stencil:
    """Text that was formatted under `Derivation.marking`, to be filled in for other sizes."""

    def __init__(self, text: str) -> None:
        pieces = _MARK.split(text)
        self._texts = pieces[::3]
        self._marks = list(zip(map(int, pieces[1::3]), pieces[2::3], strict=True))

    def fill(self, slots: Sequence[Any]) -> str:
        shown = {(slot, spec): format(slots[slot], spec) for slot, spec in set(self._marks)}
        pieces = [""] * (2 * len(self._texts) - 1)
        pieces[::2], pieces[1::2] = self._texts, map(shown.__getitem__, self._marks)
        return "".join(pieces)


def _multiply(first: Any, *others: Any) -> Any:
    return math.prod(others, start=first)


def _is_same(first: Any, second: Any) -> bool:
    if type(first) in (np.ndarray, float):  # 0.0 is not -0.0, and NaN is NaN
        first, second = np.asarray(first), np.asarray(second)
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    return bool(first == second)


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: Varying, other: Any) -> Any:
        operands = (other, self) if is_reflected else (self, other)
        is_text = type(other) is str and type(self) is VaryingText
        if type(other) in _PLAIN_OPERANDS or type(other) in VARYING or is_text:
            return derived(function, *operands)
        if isinstance(other, int | float | complex | np.generic | np.ndarray):
            return function(*plain(operands))
        return NotImplemented  # such as a tensor or a symbol, whose own operator takes over

    return method


def _unary(function: Any) -> Any:
    return lambda self, *others: derived(function, self, *others)


def _converted(function: Any) -> Any:
    return lambda self: function(plain(self))


class Varying:
    """A number, an array or a text. `isinstance` takes it for one, through its `__class__`."""

    __slots__ = ("_derivation", "_sizes", "_slot", "_term", "_value")

    def __init__(
        self, derivation: Derivation, slot: int, value: Any, sizes: frozenset[int]
    ) -> None:
        self._derivation, self._slot, self._value = derivation, slot, value
        self._sizes = sizes
        """The positions of those that it follows from."""
        self._term: tuple[int, tuple[int, ...]] = 1, (slot,)
        """An integer as a product: of a number, and of the contents of some slots."""

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(_multiply), _binary(_multiply, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __and__, __rand__ = _binary(operator.and_), _binary(operator.and_, True)
    __or__, __ror__ = _binary(operator.or_), _binary(operator.or_, True)
    __xor__, __rxor__ = _binary(operator.xor), _binary(operator.xor, True)
    __lshift__, __rlshift__ = _binary(operator.lshift), _binary(operator.lshift, True)
    __rshift__, __rrshift__ = _binary(operator.rshift), _binary(operator.rshift, True)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __neg__, __pos__, __invert__ = map(_unary, (operator.neg, operator.pos, operator.invert))
    __floor__, __ceil__, __trunc__ = map(_unary, (math.floor, math.ceil, math.trunc))
    __abs__, __round__, __bool__ = map(_unary, (abs, round, bool))
    __int__, __float__, __hash__ = map(_converted, (int, float, hash))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __format__(self, spec: str) -> str:
        if self._derivation.is_marking:
            return f"⟦{self._slot}:{spec}⟧"
        return format(plain(self), spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return format(derived(repr, self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        return getattr(plain(self), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ([plain(self)], 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(plain(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **named: Any) -> Any:
        return getattr(ufunc, method)(*plain(given), **plain(named))


class VaryingInt(Varying):
    __slots__ = ()
    __class__ = int  # type: ignore[assignment]
    __index__ = Varying.__int__
    bit_length = _unary(int.bit_length)


class VaryingFloat(Varying):
    __slots__ = ()
    __class__ = float  # type: ignore[assignment]


class VaryingText(Varying):
    """A message of a program."""

    __slots__ = ()
    __class__ = str  # type: ignore[assignment]


class VaryingArray(Varying):
    """A constant of a program."""

    __slots__ = ()
    __class__ = np.ndarray  # type: ignore[assignment]
    dtype = property(operator.attrgetter("_value.dtype"))
    ndim = property(operator.attrgetter("_value.ndim"))
    shape = property(lambda self: derived(np.shape, self))
    size = property(lambda self: math.prod(self.shape))
    item, tolist = _unary(np.ndarray.item), _unary(np.ndarray.tolist)


_KINDS: dict[type, type[Any]] = {
    int: VaryingInt,
    float: VaryingFloat,
    str: VaryingText,
    np.ndarray: VaryingArray,
}
VARYING = frozenset(_KINDS.values())
_PLAIN_OPERANDS = (int, float, bool)
_SIMPLIFIED = {_multiply, operator.add, operator.sub, operator.floordiv, operator.mod}
