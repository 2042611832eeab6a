"""Decides what a trace's guards check, from what its body read and changed."""

import contextlib
import functools
import pickle
from typing import Any

from collectives import cores, environment
from dpt.ir.program import Value
from dpt.runtime.accumulation import deferred_terms
from dpt.runtime.guards.checks import Guards, is_at
from dpt.runtime.guards.footprint import Depth, Footprint
from dpt.runtime.guards.locations import MISSING, Location
from dpt.runtime.guards.observer import Observer
from dpt.runtime.guards.trust import Unguardable
from dpt.runtime.tracing.tracer import TraceError, Tracer, has_sparse_gradient
from dpt.tensor.tensor import Tensor


def guards_of(observer: Observer, tracer: Tracer) -> Guards:
    guards, footprint = Guards(), observer.footprint
    guards.unguardable = observer.unguardable
    footprint.settle()
    _read_what_was_set(footprint, guards)
    for location in footprint.locations.values():
        if id(location.owner) in footprint.caches:
            guards.add(location.label, location.read, location.read())
        else:
            _guard_location(guards, tracer, location)
    for (_, field), (tensor, content) in tracer.observed.items():
        _guard_field(guards, tensor, field, content)
    for tensor in tracer.state.values():
        if tensor.persistable and tensor._role is None:
            storage = functools.partial(getattr, tensor, "_data", MISSING)  # a cast replaces it
            guards.add("a layer's dtype", storage, tensor._data)
    if tracer.python_ops:
        _guard_python_ops(guards, tracer.python_ops)
    if not observer.is_complete:
        guards.unrepeatable = "a debugger or another thread hides what it reads."
    return guards


def _read_what_was_set(footprint: Footprint, guards: Guards) -> None:
    """Each call assigns the same object again, which is right only while it is as new."""
    for location in list(footprint.locations.values()):
        is_kept = location.is_set and id(location.owner) not in footprint.caches
        if is_kept and not footprint.is_outside(content := location.content()):
            footprint.mark(content, location.label)
            try:
                footprint.read(content, depth=Depth.ATTRIBUTES)
            except Unguardable:
                guards.unrepeatable = _keeps_changing(location.label)


def _guard_location(guards: Guards, tracer: Tracer, location: Location) -> None:
    label, before = location.label, location.before
    if location.write is None:
        if location.is_read and is_at(location.read, before):
            guards.add(label, location.read, before)
        elif location.is_read:
            guards.unrepeatable = _keeps_changing(label)
        return
    after = location.content()
    if location.is_read and _is_traced(before):
        guards.add(label, lambda: _is_traced(location.read()), True)
    elif location.is_read:
        # If it changed, the next call is traced again, and fails if it wants a tensor left there.
        guards.add(label, location.read, before)
    if _is_traced(after):
        if not location.is_set or (isinstance(before, Tensor) and before in tracer.state_names):
            location.write(before)
            raise TraceError(
                f"The step rebinds {label} to a tensor that it computed, which later calls would "
                f"not see. Keep a tensor there and write {label}.set_value(...), or return the "
                "value."
            )
    elif after is MISSING and before is MISSING:
        guards.add(label, location.read, MISSING)
    elif after is MISSING:
        guards.unrepeatable = _keeps_changing(label)
    elif location.is_set or location.is_read:  # a count that nothing reads counts only traces
        guards.assignments.append((location.write, after))


def _guard_field(guards: Guards, tensor: Tensor, field: str, content: Any) -> None:
    label = f"{field.lstrip('_')} of {tensor.name}"
    if isinstance(content, Tensor):
        guards.add(label, lambda: tensor._grad is not None, True)
        is_sparse = functools.partial(has_sparse_gradient, tensor)
        guards.add(label, is_sparse, is_sparse())
        guards.add(label, functools.partial(deferred_terms, tensor), deferred_terms(tensor))
    else:
        guards.add(label, functools.partial(getattr, tensor, field, MISSING), content)


def _guard_python_ops(guards: Guards, names: dict[object, str]) -> None:
    """Kernels read live values here, but a pool's workers have those that they were sent."""
    guards.add("CPU_NUM", _has_pool, _has_pool())
    for op, name in names.items() if _has_pool() else ():
        with contextlib.suppress(Exception):  # the pool reports what cannot be sent
            sent = functools.partial(pickle.dumps, op)
            guards.add(f"a value that {name} reads", sent, sent())


def _has_pool() -> bool:
    return (cores.cpu_num() or 1) > 1 and environment.membership() is None


def _keeps_changing(label: str) -> str:
    return f"it reads {label} and changes it. Change it between steps, and pass in what is needed."


def _is_traced(item: object) -> bool:
    return isinstance(item, Tensor) and isinstance(item._data, Value)
