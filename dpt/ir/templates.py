"""Makes a program, or other data with Varyings in it, again for other sizes."""

import dataclasses
import enum
import functools
import gc
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from dpt.ir.body import Body
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program, Value
from dpt.ir.varying import VARYING, Derivation, Varying, is_of, plain

_ATOMS = {int, float, bool, str, bytes, type(None), range, np.ndarray, Op}
_OPERATION_PARTS = operator.attrgetter(*Operation.__match_args__)
_ATOM_BASES = (np.dtype, np.generic, enum.Enum, type, types.ModuleType)
_Step = tuple[int, Callable[..., Any], Callable[..., Any], bool]
"""A slot, what builds its content, what picks the parts, and whether those go one by one."""


class Template:
    """The constructor calls that build an object's parts that vary. Its other parts are shared."""

    def __init__(
        self,
        derivation: Derivation,
        item: Any,
        replacements: Mapping[int, Any] = types.MappingProxyType({}),
        skips: Callable[[object], bool] = lambda _: False,
    ) -> None:
        """`replacements` stand in for some parts, by id. It does not look into what it `skips`.

        Those in an object that cannot be built anew, such as a closure, are pinned.
        """
        writer = _Writer(derivation, replacements, skips)
        self._result = writer.slot_of(item)
        self._slots, self._inputs, self._steps = writer.slots, writer.inputs, writer.steps
        self._sizes_behind = writer.sizes_behind
        self._last: tuple[Sequence[int], list[Any]] | None = None

    def fill(self, values: Sequence[Any] | Mapping[int, Any]) -> Any:
        """`values` has the contents of the derivation's slots."""
        return self._build(self._slots.copy(), values, self._steps)

    def refill(self, values: Sequence[Any], sizes: Sequence[int]) -> Any:
        """As `fill`, but a part whose sizes are as at the last call is the same object again."""
        slots, steps = self._slots.copy(), self._steps
        if self._last:
            changed = {i for i, size in enumerate(self._last[0]) if size != sizes[i]}
            slots = self._last[1].copy()
            steps = [x for x in steps if not changed.isdisjoint(self._sizes_behind[x[0]])]
        result = self._build(slots, values, steps)
        self._last = sizes, slots
        return result

    def _build(self, slots: list[Any], values: Any, steps: Sequence[_Step]) -> Any:
        for slot, source in self._inputs:
            slots[slot] = values[source]
        for slot, build, parts_from, is_spread in steps:
            slots[slot] = build(*parts_from(slots)) if is_spread else build(parts_from(slots))
        return slots[self._result]

    @property
    def sources(self) -> list[int]:
        """The derivation's slots that it reads."""
        return [source for _, source in self._inputs]


def varyings_in(item: object, skips: Callable[[object], bool]) -> Iterator[Varying]:
    """All that it holds in any way, but for those in what it `skips`, and in a module's globals."""
    pending, seen = [item], {}
    while pending:
        kind: Any = type(item := pending.pop())
        if kind in VARYING:
            yield item  # type: ignore[misc]
        elif not (_is_atom(kind) or id(item) in seen or skips(item)):
            seen[id(item)] = item
            if type(item) is types.FunctionType:
                pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
            else:
                pending += gc.get_referents(item)


class _Writer:
    def __init__(
        self,
        derivation: Derivation,
        replacements: Mapping[int, Any],
        skips: Callable[[object], bool],
    ) -> None:
        self.slots: list[Any] = []
        self.inputs: list[tuple[int, int]] = []
        self.steps: list[_Step] = []
        self._derivation, self._skips = derivation, skips
        self.sizes_behind: dict[int, frozenset[int]] = {}
        """For each slot that is filled in, the positions of the sizes that it follows from."""
        self._known: dict[Any, int] = {}
        self._seen: dict[int, tuple[object, int | None]] = {
            key: (None, self._add(item)) for key, item in replacements.items()
        }

    def slot_of(self, item: Any) -> int:
        slot = self._changing_slot(item)
        return self._constant(item) if slot is None else slot

    def _constant(self, item: Any) -> int:
        key = (type(item), item if type(item) in (int, str) else id(item))
        if key not in self._known:
            self._known[key] = self._add(item)
        return self._known[key]

    def _add(self, item: Any = None) -> int:
        self.slots.append(item)
        return len(self.slots) - 1

    def _changing_slot(self, item: Any) -> int | None:
        """None if the item itself serves for all sizes."""
        kind: Any = type(item)
        if _is_atom(kind):
            return None
        if (seen := self._seen.get(id(item))) is None:
            self._seen[id(item)] = item, None  # in case it holds itself
            seen = self._seen[id(item)] = item, self._write(item)
        return seen[1]

    def _write(self, item: Any) -> int | None:
        kind: Any = type(item)
        if is_of(item, self._derivation):
            self.inputs.append((slot := self._add(), item._slot))
            self.sizes_behind[slot] = item._sizes
            return slot
        if kind in VARYING:
            return self._constant(plain(item))
        if (recipe := _recipe_for(kind)) is None or self._skips(item):
            plain(list(varyings_in(item, self._skips)))
            return None
        parts_of, build, is_spread = recipe
        parts = parts_of(item)
        found = list(map(self._changing_slot, parts))
        if found.count(None) == len(found):
            return None
        slots = [self._constant(x) if i is None else i for x, i in zip(parts, found, strict=True)]
        # Equal shapes are built once. Values and operations are told apart by their identity.
        key = (build, id(item) if kind in (Value, Operation, list) else None, *slots)
        sizes = frozenset[int]().union(*(self.sizes_behind.get(slot, ()) for slot in slots))
        if key not in self._known and not sizes:  # only a part was replaced
            given = [self.slots[slot] for slot in slots]
            self._known[key] = self._add(build(*given) if is_spread else build(given))
        elif key not in self._known:
            self._known[key] = self._add()
            self.sizes_behind[self._known[key]] = sizes
            keys = slots if len(slots) > 1 else [slice(slots[0], slots[0] + 1)]  # always a sequence
            self.steps.append((self._known[key], build, operator.itemgetter(*keys), is_spread))
        return self._known[key]


@functools.cache
def _is_atom(kind: Any) -> bool:
    return kind in _ATOMS or issubclass(kind, _ATOM_BASES)


@functools.cache
def _recipe_for(kind: Any) -> tuple[Callable[[Any], Any], Callable[..., Any], bool] | None:
    """How to take one apart and to build it, and whether its parts are passed one by one."""
    if kind in (tuple, list, set, frozenset):
        return tuple, kind, False
    if kind is dict:
        return lambda item: (tuple(item), tuple(item.values())), _dict_of, True
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return tuple, kind._make, False
    if kind is slice:
        return operator.attrgetter("start", "stop", "step"), slice, True
    if kind is Operation:
        return lambda item: (item.is_dynamic, *_OPERATION_PARTS(item)), _operation_of, True
    if kind is Body:
        return operator.attrgetter("inputs", "work", "outputs"), Body, True
    if kind is Program:
        return operator.attrgetter("operations"), Program, False
    if dataclasses.is_dataclass(kind) and kind.__module__.startswith("dpt."):
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        return lambda item: [getattr(item, name) for name in names], cast(type, kind), True
    return None


def _operation_of(is_dynamic: bool, *parts: Any) -> Operation:
    operation = Operation(*parts)
    operation._is_dynamic = is_dynamic  # which is slow to find, and the same at all sizes
    return operation


def _dict_of(keys: Sequence[Any], values: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))
