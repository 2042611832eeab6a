"""Builds a program from a model's saved form, none of which is trusted."""

import functools
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dpt.ir.body import Body, leading_to
from dpt.ir.dims import Dim, Symbol, derive, same_shape
from dpt.ir.op import REGISTRY, DType, Op, Type
from dpt.ir.program import Operation, Value, describe
from dpt.ir.structural import CONSTANT, LOAD, STORE
from dpt.ops import random
from dpt.ops.scan import SCAN
from dpt.static.models import format, validation
from dpt.static.models.format import ModelError, Saved
from dpt.static.program import Program, data
from dpt.tensor import dtypes
from dpt.tensor.mode import mode
from dpt.tensor.provenance import attributed_to
from dpt.tensor.tensor import Tensor

_VARIES = Symbol("?")

_ROLES = {x.name: x._role for x in (random._seed, random._counter)}
"""A file knows the random state by its names."""


class Model(NamedTuple):
    program: Program
    """It holds its weights itself, not in a scope."""
    outputs: dict[str, Tensor]


def read_model(saved: Saved, memory_limit: float) -> Model:
    reader = _Reader(saved.weights)
    document = saved.document
    with mode.using(recorder=reader.recorder), attributed_to("the model"):
        _each(document, "inputs", reader.add_input)
        _each(document, "weights", reader.add_weight)
        _each(document, "operations", reader.add_operation)
        _each(document, "outputs", reader.add_output)
    if not reader.outputs:
        raise ModelError("It has no outputs.")
    for name, output in reader.outputs.items():
        reader.recorder.latest[name] = reader.recorder.value_of(output)
    results = [reader.recorder.value_of(output) for output in reader.outputs.values()]
    check = functools.partial(
        validation.check_run, list(reader.recorder.program), results, memory_limit
    )
    try:
        check(())
    except ValueError as error:
        raise ModelError(str(error)) from None
    reader.recorder.check_run = functools.lru_cache(maxsize=4096)(check)
    return Model(reader.program, reader.outputs)


def field(entry: object, key: str, kind: type) -> Any:
    if not isinstance(entry, dict) or type(entry.get(key)) is not kind:
        raise ModelError(f"{key!r} is missing, or is not of type {kind.__name__}")
    return entry[key]


def _each(document: dict[str, Any], key: str, add: Callable[[Any], None]) -> None:
    if len(entries := field(document, key, list)) > format.MOST_ENTRIES:
        raise ModelError(f"It has {len(entries):,} {key}; the limit is {format.MOST_ENTRIES:,}.")
    for position, entry in enumerate(entries):
        try:
            add(entry)
        except validation.REFUSALS as error:
            raise ModelError(f"Entry {position} of its {key}: {str(error).rstrip('.')}.") from None


class _Reader:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.program = Program()
        self.recorder = self.program._recorder
        self.outputs: dict[str, Tensor] = {}
        self._arrays = weights
        self._weights: dict[str, np.ndarray] = {}
        self._values: list[Value] = []
        self._sizes: set[Dim] = set()
        self._terms = 0
        self._open_bodies: list[list[Operation]] = []
        """The operations so far of the body that is being read, and of those around it."""

    def add_input(self, entry: Any) -> None:
        name, kind = _name(entry), _type(entry)
        shape = [dim if isinstance(dim, int) else None for dim in kind.shape]
        variable = data(name, shape, kind.dtype, field(entry, "ragged", bool))
        parts = [variable] if variable._lengths is None else [variable, variable._lengths]
        self._define(list(map(self.recorder.value_of, parts)))

    def add_weight(self, entry: Any) -> None:
        name, kind = _name(entry), _type(entry)
        array = self._arrays.get(name)
        if array is None or (array.shape, array.dtype) != kind:
            found = "nothing" if array is None else describe(array)
            raise ModelError(f"{name!r} is {describe(kind)}, but the weights hold {found} for it")
        self._weights[name] = array

    def add_operation(self, entry: Any) -> None:
        op = _op(field(entry, "op", str))
        inputs = tuple(map(self._value, field(entry, "inputs", list)))
        attrs = {key: self._decoded(item) for key, item in field(entry, "attributes", dict).items()}
        if op is CONSTANT and not isinstance(attrs.get("value"), np.ndarray):
            raise ModelError("a constant's value must be an array")
        if self._open_bodies and (op.effect or op is LOAD):
            raise ModelError(f"a body may not hold the op {op.name!r}")
        if op in (LOAD, STORE):
            kinds = self._access(op, inputs, attrs)
        else:
            finds_none = not inputs or op is SCAN or bool(self._open_bodies)
            validation.check_symbols(op, finds_none, attrs, self._sizes)
            kinds = validation.result_types(op, inputs, attrs)
        declared = list(map(_type, field(entry, "outputs", list)))
        if len(declared) != len(kinds) or not all(map(_agree, declared, kinds)):
            raise ModelError(
                f"{op} gives {list(map(describe, kinds))}, not {list(map(describe, declared))}"
            )
        if self._open_bodies:
            outputs = self._define_in_body(op.name, kinds)
            self._open_bodies[-1].append(Operation(op, inputs, outputs, attrs, "the model's loop"))
            return
        with attributed_to(f"the model's value {len(self._values)}"):
            name = attrs["name"] if op is LOAD else None
            self._define(self.recorder.record_all(op, inputs, attrs, kinds, name))

    def add_output(self, entry: Any) -> None:
        if (name := _name(entry)) in self.outputs:
            raise ModelError(f"another output is named {name!r}")
        self.outputs[name] = Tensor(self._value(field(entry, "value", int)))
        self.outputs[name]._name = name

    def _define(self, values: list[Value]) -> None:
        # Each op can double the length of a size's formula.
        for _ in validation.terms_of(dim for value in values for dim in value.shape):
            self._count_term()
        self._values += values
        self._sizes.update(dim for value in values for dim in value.shape)

    def _body(self, entry: Any) -> Body:
        if len(self._open_bodies) == format.MOST_BODY_DEPTH:
            raise ModelError(f"bodies may be nested {format.MOST_BODY_DEPTH} deep")
        outer, self._values = self._values, []
        self._open_bodies.append([])
        _each(entry, "inputs", self._add_body_input)
        inputs = list(self._values)
        _each(entry, "operations", self.add_operation)
        outputs = list(map(self._value, field(entry, "outputs", list)))
        self._values = outer
        return Body(inputs, leading_to(outputs, self._open_bodies.pop()), outputs)

    def _add_body_input(self, entry: Any) -> None:
        shape = self._decoded(field(entry, "sizes", list))
        if len(shape) > format.MOST_AXES or not all(map(validation.is_size, shape)):
            raise ModelError(f"{reprlib.repr(shape)} is not a shape")
        validation.check_symbols(SCAN, True, {"shape": shape}, self._sizes)
        self._define_in_body("feed", [Type(shape, _dtype(entry))])

    def _define_in_body(self, stem: str, kinds: list[Type]) -> tuple[Value, ...]:
        values = [Value(f"{stem}_{i}", *kind) for i, kind in enumerate(kinds, len(self._values))]
        self._define(values)
        return tuple(values)

    def _access(self, op: Op, inputs: tuple[Value, ...], attrs: dict[str, Any]) -> list[Type]:
        """Check a load or a store, and give the types of its results."""
        name, state = field(attrs, "name", str), self.recorder.state
        array = self._weight(name)
        given = [(x.shape, x.dtype) for x in inputs]
        kinds = [Type(array.shape, array.dtype)]
        if len(attrs) > 1 or given != (kinds if op is STORE else []):
            raise ModelError(f"its inputs or attributes do not fit a {op} of {describe(array)}")
        if (name in state) != (op is STORE):
            raise ModelError(f"{name!r} must be loaded once, and before it is stored")
        if op is STORE:
            return []
        weight = state[name] = Tensor(array)
        weight._name, weight._role = name, _ROLES.get(name)
        weight._persist()
        self.recorder.state_names[weight] = name
        return kinds

    def _value(self, number: object) -> Value:
        if type(number) is not int or not 0 <= number < len(self._values):
            raise ModelError(f"value {reprlib.repr(number)} is not defined before it is used")
        return self._values[number]

    def _weight(self, name: str) -> np.ndarray:
        if name not in self._weights:
            raise ModelError(f"there is no weight named {reprlib.repr(name)}")
        return self._weights[name]

    def _count_term(self) -> None:
        self._terms += 1
        if self._terms > format.MOST_TERMS:
            raise ModelError(f"sizes and attributes may have {format.MOST_TERMS:,} terms in all")

    def _decoded(self, item: Any, depth: int = 0) -> Any:
        self._count_term()
        if depth > format.MOST_ATTRIBUTE_DEPTH:
            raise ModelError(f"an attribute may be nested {format.MOST_ATTRIBUTE_DEPTH} deep")
        match item:
            case None | float() | str():
                return item
            case int() if -(2**63) <= item < 2**63:
                return item
            case list():
                return tuple([self._decoded(part, depth + 1) for part in item])
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"dtype": _}:
                return _dtype(item)
            case {"array": str(name)}:
                return self._weight(name)
            case {"body": dict(entry)}:
                return self._body(entry)
            case {"size": _}:
                return Symbol(_name(item, "size", 2 * format.MOST_NAME_LENGTH))
            case {"function": "+" | "-" | "*" | "//" | "min" | "max" as function, "of": [_, _]}:
                operands = self._decoded(item["of"], depth)
                if all(map(validation.is_size, operands)):
                    return derive(function, *operands)
        raise ModelError(f"{reprlib.repr(item)} is not an attribute")


def _op(name: str) -> Op:
    if (op := REGISTRY.get(name)) is None:
        raise ModelError(
            f"the op {name[: format.MOST_NAME_LENGTH]!r} is not registered. If it is a custom op, "
            "load its library or declare it first; otherwise upgrade dpt"
        )
    if op not in (LOAD, STORE) and not format.can_be_saved(op):
        raise ModelError(f"a saved model may not hold the op {name!r}")
    return op


def _name(entry: Any, key: str = "name", longest: int = format.MOST_NAME_LENGTH) -> str:
    name = field(entry, key, str)
    if not 0 < len(name) <= longest or not name.isprintable():
        raise ModelError(f"a name has 1 to {longest} printable characters: {reprlib.repr(name)}")
    return name


def _dtype(entry: Any) -> DType:
    """By name alone: NumPy would read other text as the layout of a record."""
    name = field(entry, "dtype", str)
    if name not in format.DTYPES:
        raise ModelError(f"{reprlib.repr(name)} is not a dtype")
    return dtypes.as_dtype(name)


def _type(entry: Any) -> Type:
    sizes = field(entry, "shape", list)
    if len(sizes) > format.MOST_AXES or not all(
        size is None or (type(size) is int and 0 <= size < 2**63) for size in sizes
    ):
        raise ModelError(f"{reprlib.repr(sizes)} is not a shape of up to {format.MOST_AXES} axes")
    return Type(tuple(_VARIES if size is None else size for size in sizes), _dtype(entry))


def _agree(declared: Type, inferred: Type) -> bool:
    return declared.dtype == inferred.dtype and same_shape(declared.shape, inferred.shape)
