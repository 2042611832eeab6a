"""Decides what a trace's guards check, from what its body read and changed."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.ir.program import Program, Value
from dpt.ir.structural import CONSTANT
from dpt.runtime.feeds import full_digest
from dpt.runtime.guards.bytecode import Access
from dpt.runtime.guards.checks import Guards, same
from dpt.runtime.guards.locations import Location
from dpt.runtime.tracing.recording import Recording
from dpt.runtime.tracing.tracer import TraceError, Tracer, has_sparse_gradient
from dpt.tensor.foreign import as_array
from dpt.tensor.tensor import Tensor

_STORAGE = operator.attrgetter("_data")


def guards_of(
    before: Sequence[tuple[Location, Any]], tracer: Tracer, program: Program, recording: Recording
) -> Guards:
    """`before` has what each location held. What the body set there becomes an effect."""
    guards = Guards()
    # A large array that became a constant is compared in full: the step reads that much anyway.
    sizes = {np.size(constant.attrs["value"]) for constant in program.of(CONSTANT)}
    for location, content in before:
        _guard_location(guards, tracer, recording, location, content)
        if location.sampled is not None and location.sampled.size in sizes:
            guards.watch(location.label, functools.partial(full_digest, location.sampled))
    for (_, field), (tensor, content) in tracer.observed.items():
        _guard_field(guards, tensor, field, content)
    for item in tracer.foreign_constants:
        guards.watch(f"a captured {type(item).__name__}", functools.partial(_summary, item))
    weights = [x for x in tracer.state.values() if x.persistable and x._role is None]
    guards.watch("a layer's dtype", lambda: tuple(map(_STORAGE, weights)))  # a cast replaces them
    return guards


def _guard_location(
    guards: Guards, tracer: Tracer, recording: Recording, location: Location, before: Any
) -> None:
    label, read, after = location.label, location.read, location.read()
    if location.is_generator:
        if before != after:  # each call needs draws of its own, so this trace serves only one
            guards.add(f"the draw from {label}", object, None)
    elif same(before, after):
        if location.access is not Access.BUMP:
            guards.add(label, read, before)
    elif _is_traced(after):
        was_input = isinstance(before, Tensor) and before in tracer.state_names
        if was_input or location.access is Access.BUMP:
            assert location.write is not None
            location.write(before)
            raise TraceError(
                f"The step rebinds {label} to a tensor that it computed, which later calls would "
                f"not see. Keep a tensor there and write {label}.set_value(...), or return the "
                "value."
            )
        if location.access is Access.READ and not _is_traced(before):
            # The next call is traced again, and fails if it wants what this one left there.
            guards.add(label, read, before)
    elif location.is_cache:
        guards.add(label, read, after)
    elif location.access is not Access.BUMP:  # a count that nothing reads counts only traces
        guards.add(label, read, before)
        if location.write:
            recording.effects.append((location.write, after))


def _guard_field(guards: Guards, tensor: Tensor, field: str, content: Any) -> None:
    label = f"{field.lstrip('_')} of {tensor.name}"
    if isinstance(content, Tensor):
        guards.add(label, lambda: tensor._grad is not None, True)
        guards.watch(label, functools.partial(has_sparse_gradient, tensor))
    else:
        guards.add(label, functools.partial(getattr, tensor, field), content)


def _summary(item: object) -> int:
    array = as_array(item)
    return hash((array.shape, array.dtype, full_digest(array)))


def _is_traced(item: object) -> bool:
    return isinstance(item, Tensor) and isinstance(item._data, Value)
