"""Holds a loaded program to what the compiler and the C kernels take for granted.

Tensor functions never emit an op with a wrong attribute or type, but a file can hold anything.
"""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dpt.compiler.specialize import specialize
from dpt.ir.body import body_of, flattened
from dpt.ir.dims import Dim, Symbol
from dpt.ir.kinds import is_float
from dpt.ir.op import Op, Type, Typed
from dpt.ir.program import Operation, Program, Value, describe
from dpt.ir.structural import FEED, LOAD
from dpt.ops.families import cuts_across
from dpt.static.models import format
from dpt.static.models.format import ModelError

REFUSALS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""What an op's rules raise when they are given what they were not written for."""
_signature = functools.cache(inspect.signature)


def is_size(item: object) -> bool:
    return type(item) in (int, Symbol)


def terms_of(items: Iterable[object]) -> Iterator[object]:
    """The items, and all that their lists and formulas are made of."""
    waiting = list(items)
    while waiting:
        yield (term := waiting.pop())
        waiting += term if isinstance(term, tuple) else getattr(term, "operands", ())


def result_types(op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> list[Type]:
    """The op's own rule decides them. What the file declares is only compared with that."""
    _check_attributes(op, inputs, attrs)
    if op.elementwise:
        _check_operands(op, inputs, attrs)
    kinds = op.result_types(inputs, attrs)
    for shape, dtype in kinds:
        is_shape = len(shape) <= format.MOST_AXES and all(map(is_size, shape))
        if not is_shape or not isinstance(dtype, np.dtype):
            raise ModelError(f"the attributes of {op} do not describe a tensor")
    return kinds


def check_symbols(op: Op, finds_none: bool, attrs: dict[str, Any], known: Collection[Dim]) -> None:
    """Only an op that computes from inputs can find a size that nothing has bound yet."""
    for term in terms_of(attrs.values() if op.view or finds_none else ()):
        if isinstance(term, Symbol) and not term.operands and term not in known:
            raise ModelError(f"nothing gives the size {term.name!r}")


def check_run(
    operations: Sequence[Operation],
    results: Sequence[Value],
    memory_limit: float,
    sizes: Iterable[tuple[Symbol, int]],
) -> None:
    """Raise ValueError unless the program is sound, and small enough, with these sizes."""
    try:
        program = specialize(Program(operations), dict(sizes))
        for operation in flattened(program):
            _check_shapes(operation)
    except REFUSALS as error:
        raise ValueError(str(error)) from None
    bound = dict(zip(_values(operations), _values(program), strict=True))
    if (needed := _peak_bytes(program, [bound[value] for value in results])) > memory_limit:
        raise ModelError(
            f"A run of the model needs {min(needed, 2**80) / 2**20:,.0f} MiB, over the limit of "
            f"{memory_limit / 2**20:,.0f} MiB. Use smaller inputs, or raise the memory limit."
        )


def finds_sizes(program: Program) -> bool:
    """Whether some size comes from an op's result, and not from a feed."""
    fed = {dim for feed in program.of(FEED) for dim in feed.output.shape}
    terms = terms_of(value.shape for value in _values(program))
    return any(isinstance(x, Symbol) and not x.operands and x not in fed for x in terms)


def _values(operations: Iterable[Operation]) -> list[Value]:
    return [value for operation in operations for value in operation.outputs]


def _check_attributes(op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> None:
    """An attribute is of the kind that the op's samples show, and an axis is one of its input."""
    filled = _signature(op.infer).bind_partial(*inputs).arguments if op.infer else {}
    if any(key in filled for sample in op.samples for key in sample.attrs):
        raise ModelError(f"{op} has an input in the place of an attribute")
    for key, item in attrs.items():
        kinds = {_kind(sample.attrs[key]) for sample in op.samples if key in sample.attrs}
        if (kinds or op.elementwise) and _kind(item) not in kinds:
            raise ModelError(f"the attribute {key!r} of {op} cannot be a {_kind(item)}")
    if op.folds or op.view or op.cuts is cuts_across:
        for axis in (*attrs.get("axes", ()), *([attrs["axis"]] if "axis" in attrs else ())):
            if type(axis) is not int or not 0 <= axis < len(inputs[0].shape):
                raise ModelError(f"{op} names an axis that {describe(inputs[0])} lacks")


def _kind(item: object) -> str:
    if isinstance(item, np.dtype):
        return "dtype"
    if isinstance(item, int | float | Symbol):
        return "number"
    return "list" if isinstance(item, tuple | list) else type(item).__name__


def _check_operands(op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> None:
    """The op's C must be valid for these types, and may not divide integers."""
    draws = op.samples[0].inputs if op.samples else None
    fits = draws is None or len(draws) == len(inputs)
    if draws and fits and op.expression:
        pairs = [(draw.kind, x.dtype) for draw, x in zip(draws, inputs, strict=True)]
        fits = len({dtype for kind, dtype in pairs if kind is float}) < 2 and all(
            kind is float or dtype == np.dtype(kind) for kind, dtype in pairs
        )
    if fits and op.expression:
        natural = op.evaluate([np.ones(1, x.dtype) for x in inputs], attrs, None)  # type: ignore[arg-type]
        fits = not is_float(natural.dtype) or is_float(op.result_type(inputs, attrs).dtype)
    if not fits:
        raise ModelError(f"{op} cannot take {list(map(describe, inputs))}")


def _check_shapes(operation: Operation) -> None:
    for value in operation.outputs:
        if any(isinstance(dim, int) and not 0 <= dim < 2**63 for dim in value.shape):
            raise ValueError(f"{operation.op}: a size is out of range (at {operation.source})")
    # Other kernels' results are copied into planned memory, but C is handed a view as it is.
    if operation.is_view:
        empty = [np.broadcast_to(np.zeros((), x.dtype), x.sizes) for x in operation.inputs]
        view = operation.op.evaluate(empty, operation.attrs, operation.output.dtype)
        if view.shape != operation.output.shape:
            raise ValueError(
                f"{operation.op}: its attributes do not fit {describe(operation.inputs[0])} "
                f"(at {operation.source})"
            )


def _peak_bytes(program: Program, results: Sequence[Value]) -> int:
    """The most that is alive at once, weights aside. A view counts in full: it may be copied."""
    end = len(program.operations)
    last_use = dict.fromkeys(results, end)
    for position, operation in reversed(list(enumerate(program))):
        for value in operation.outputs:
            last_use.setdefault(value, position)
        until = last_use[operation.output] if operation.op.view else position
        for value in operation.inputs:
            last_use[value] = max(last_use.get(value, 0), until)
    freed: Counter[int] = Counter()
    alive = peak = sum(_bytes(value) for value in results)  # each is returned as a copy
    for position, operation in enumerate(program):
        for value in () if operation.op is LOAD else operation.outputs:
            alive += _bytes(value)
            is_folded = not operation.inputs and operation.op is not FEED
            freed[end if is_folded else last_use[value]] += _bytes(value)
        body = body_of(operation)
        peak = max(peak, alive + (_peak_bytes(body, body.outputs) if body else 0))
        alive -= freed[position]
    return peak


def _bytes(value: Typed) -> int:
    """With 1 for a size that is 0 or unknown, so that it cannot hide the others."""
    sizes = [max(dim, 1) for dim in value.shape if isinstance(dim, int)]
    return math.prod(sizes) * value.dtype.itemsize
