"""A program: a list of operations, each of which defines new values."""

from __future__ import annotations

import math
import operator
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dpt.ir.dims import Shape, Symbol, estimate, is_bound, product, symbols_in
from dpt.ir.op import DType, Op, Typed, with_inputs
from dpt.ir.placement import Placement
from dpt.ir.roles import Role


@dataclass(eq=False, slots=True)
class Value:
    """Like an operation it is never changed, but to freeze it would make it slow to build."""

    name: str
    shape: Shape
    dtype: DType
    placement: Placement | None = None
    role: Role | None = None
    is_dynamic: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_dynamic = not is_bound(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, in a program whose symbols are bound."""
        return self.shape  # type: ignore[return-value]

    @property
    def nbytes(self) -> int:
        """An estimate, if the value is dynamic."""
        count = estimate(product(self.shape)) if self.is_dynamic else math.prod(self.sizes)
        return count * self.dtype.itemsize

    def mark(self, role: Role | None) -> None:
        """A role may come to light only once the value has been recorded."""
        self.role = role

    def replace(self, **changes: Any) -> Value:
        """A new value, like this one but for `changes`."""
        return Value(**dict(zip(_VALUE_FIELDS, _value_fields(self), strict=False), **changes))

    def __repr__(self) -> str:
        placement = f" {self.placement}" if self.placement else ""
        return f"{self.name}: {describe(self)}{placement}"


class Block(NamedTuple):
    """The call of `recompute` that an operation belongs to."""

    path: tuple[int, ...]
    """A number for each call around it, the outermost first, and one for itself."""
    is_gradient: bool = False


@dataclass(eq=False, slots=True)
class Operation:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    """The user's file and line. It is for people: no decision may depend on it."""
    sequence_number: int = 0
    """A forward operation shares it with the operations of its gradient, and with no others."""
    block: Block | None = None
    _is_dynamic: bool | None = field(init=False, default=None)

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    @property
    def type(self) -> str:
        return self.op.name

    @property
    def is_dynamic(self) -> bool:
        """Whether it involves a size that is found anew at each run."""
        if self._is_dynamic is None:
            has_dynamic_values = any(map(_IS_DYNAMIC, (*self.inputs, *self.outputs)))
            self._is_dynamic = has_dynamic_values or not is_bound(tuple(self.attrs.values()))
        return self._is_dynamic

    @property
    def symbols(self) -> set[Symbol]:
        """It may use a size that a run finds, and nothing else of the operation that finds it."""
        if not self.is_dynamic:
            return set()
        return symbols_in((*(value.shape for value in self.outputs), *self.attrs.values()))

    @property
    def is_view(self) -> bool:
        """Whether its output can be laid over its input's memory once and for all."""
        return self.op.view and not self.is_dynamic

    def all_attrs(self) -> dict[str, Any]:
        """An attribute that was given as a tensor is that input, or a list that holds it."""
        return {
            key: with_inputs(item, self.inputs) if key in self.op.tensor_attrs else item
            for key, item in self.attrs.items()
        }

    def replace(self, **changes: Any) -> Operation:
        own = zip(_OPERATION_FIELDS, _operation_fields(self), strict=False)
        return Operation(**dict(own, **changes))

    def __repr__(self) -> str:
        attrs = self.all_attrs()
        # Inputs that are attributes come last, and are shown as attributes only.
        hidden = sum(len(_values_in(item)) for item in attrs.values())
        arguments = [value.name for value in self.inputs[: len(self.inputs) - hidden]]
        arguments += [f"{key}={_show(item)}" for key, item in attrs.items()]
        call = f"{self.op.name}({', '.join(arguments)})"
        return f"{', '.join(map(repr, self.outputs))} = {call}" if self.outputs else call


# Passes replace thousands of each, for which `dataclasses.replace` is slow.
_VALUE_FIELDS, _OPERATION_FIELDS = Value.__match_args__, Operation.__match_args__
_value_fields = operator.attrgetter(*_VALUE_FIELDS)
_operation_fields = operator.attrgetter(*_OPERATION_FIELDS)
_IS_DYNAMIC = operator.attrgetter("is_dynamic")


class Program:
    def __init__(self, operations: Iterable[Operation] = ()) -> None:
        self.operations = list(operations)

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.operations)

    def add(
        self,
        op: Op,
        inputs: Sequence[Value] = (),
        output: Value | None = None,
        source: str = "",
        /,
        **attrs: Any,
    ) -> Value:
        """Append an operation. Returns its output, or its input if it has none."""
        outputs = (output,) if output else ()
        self.operations.append(Operation(op, tuple(inputs), outputs, attrs, source))
        return output or inputs[0]

    def of(self, *ops: Op) -> list[Operation]:
        return [operation for operation in self.operations if operation.op in ops]

    def producers(self) -> dict[Value, Operation]:
        return {value: operation for operation in self for value in operation.outputs}

    def measurers(self) -> dict[Symbol, Operation]:
        return {size: x for x in self if x.op.measures for size in x.attrs["dims"]}

    def consumers(self) -> defaultdict[Value, list[Operation]]:
        """The operations that read each value, in program order and once each."""
        users = defaultdict(list)
        for operation in self:
            for value in dict.fromkeys(operation.inputs):
                users[value].append(operation)
        return users

    def last_reads(self) -> defaultdict[Operation, list[Value]]:
        """For each operation, the inputs that no later one reads."""
        ending = defaultdict(list)
        for value, users in self.consumers().items():
            ending[users[-1]].append(value)
        return ending

    def verify(self) -> None:
        """Raise unless each value is defined once, before its use, with the type its op infers."""
        defined: set[Value] = set()
        for operation in self:
            if not defined.issuperset(operation.inputs):
                raise ValueError(f"`{operation}` uses a value before it is defined")
            if not defined.isdisjoint(operation.outputs):
                raise ValueError(f"`{operation}` defines a value again")
            defined.update(operation.outputs)
            if operation.op.infer:
                inferred = operation.op.result_types(operation.inputs, operation.attrs)
                if inferred != [(value.shape, value.dtype) for value in operation.outputs]:
                    types = ", ".join(map(describe, inferred))
                    raise ValueError(f"`{operation}` should give {types}")

    def __repr__(self) -> str:
        return "\n".join(map(repr, self))


def describe(typed: Typed) -> str:
    return f"{typed.dtype}{list(typed.shape)}"


def _values_in(attribute: object) -> list[Value]:
    parts = attribute if isinstance(attribute, list) else [attribute]
    return [part for part in parts if isinstance(part, Value)]


def _show(attribute: object) -> str:
    if isinstance(attribute, Value):
        return f"Var[{attribute.name!r}]"
    if isinstance(attribute, list) and _values_in(attribute):
        return f"Vars{[x.name if isinstance(x, Value) else x for x in attribute]}"
    if isinstance(attribute, Program):
        return "{\n" + textwrap.indent(repr(attribute), "    ") + "\n}"
    if isinstance(attribute, np.ndarray):
        return str(attribute.tolist()) if attribute.size <= 4 else "..."
    return str(attribute) if isinstance(attribute, np.dtype) else repr(attribute)
