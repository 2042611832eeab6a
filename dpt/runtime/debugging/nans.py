"""Stops a step that would return or store a NaN, and finds the op that first produced it.

The step itself only looks at its results, so a NaN that is masked on the way raises no alarm. The
search runs the whole batch again, op by op, from the state that the failed step left untouched.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from dpt.ir.kinds import is_float
from dpt.ir.program import Operation, Program, Value, describe
from dpt.ir.structural import FEED, FETCH, LOAD, STORE
from dpt.ops.checks import DataError, forbid
from dpt.ops.logic import isnan
from dpt.runtime.execution.interpreter import interpret
from dpt.runtime.feeds import Feed, ShardedBatch
from dpt.runtime.step import Step
from dpt.runtime.tracing.tracer import Tracer
from dpt.runtime.workers.group import Workers
from dpt.tensor.device import Array, to_host
from dpt.tensor.mode import mode
from dpt.tensor.provenance import attributed_to
from dpt.tensor.tensor import Tensor

_FOUND = "The step gave a NaN, and changed nothing."

_guarded: weakref.WeakKeyDictionary[Step, Step] = weakref.WeakKeyDictionary()


class NanError(DataError, FloatingPointError):
    """A step would have returned or stored a NaN. No state was changed."""


def run_checked(
    execute: Callable[..., list[Array]], workers: Workers, step: Step, feeds: Mapping[str, Feed]
) -> list[Array]:
    if step not in _guarded:
        _guarded[step] = dataclasses.replace(step, program=_forbidding_nans(step.program))
    try:
        results = execute(workers, _guarded[step], feeds)
        workers.device.download(workers.device.empty((), np.dtype(bool)))  # a GPU reports at a read
    except NanError:
        gather = workers.group.all_gather
        whole = {n: gather(x.own) if isinstance(x, ShardedBatch) else x for n, x in feeds.items()}
        raise NanError(f"{_FOUND} {_cause(step, whole)}") from None
    return results


def _forbidding_nans(program: Program) -> Program:
    tracer = Tracer()
    tracer.values.update(program.producers())
    for ending in program.of(FETCH, STORE):
        if is_float((value := ending.inputs[0]).dtype):
            with mode.using(recorder=tracer), attributed_to(ending.source):
                forbid(isnan(Tensor(value)), Tensor(value), _FOUND, value.dtype, error=NanError)
    return Program([*program, *tracer.program])


def _cause(step: Step, feeds: Mapping[str, Feed]) -> str:
    """Each value with a NaN inherits the cause of its first input that has one."""
    causes: dict[Value, str] = {}

    def observe(operation: Operation, arrays: Mapping[Value, Array]) -> None:
        inherited = next((causes[x] for x in operation.inputs if x in causes), None)
        for value in operation.outputs:
            if is_float(value.dtype) and np.isnan(to_host(arrays[value])).any():
                causes[value] = inherited or _describe(operation, arrays)

    state = {name: storage.gathered().read() for name, storage in step.state.items()}
    with contextlib.suppress(DataError):
        interpret(step.program, feeds, state.__getitem__, observe)
    endings = [ending.inputs[0] for ending in step.program.of(FETCH, STORE)]
    unrepeated = "It does not arise op by op on the whole batch, so look for a value near overflow."
    return next((cause for value, cause in causes.items() if value in endings), unrepeated)


def _describe(operation: Operation, arrays: Mapping[Value, Array]) -> str:
    if operation.op in (FEED, LOAD):
        kind = "input" if operation.op is FEED else "state"
        return f"It was already in the {kind} {operation.attrs['name']!r}."
    ranges = [
        f"{describe(x)} from {float(x.min()):g} to {float(x.max()):g}"
        for x in (to_host(arrays[value]) for value in operation.inputs)
        if x.size
    ]
    return (
        f"The first op to produce it was {operation.op}, for the line {operation.source} or its "
        f"gradient. Its inputs were {' and '.join(ranges) or 'none'}."
    )
