"""Warns of a step that has data but splits none, so that every worker computes all of it."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from collectives.group import ProcessGroup
from dpt.compiler.specialize import prune
from dpt.ir.program import Program, describe
from dpt.ir.roles import Role
from dpt.ir.structural import CONSTANT, FEED, LOAD, STORE
from dpt.runtime.nesting import has_rows, holds, is_batch
from dpt.runtime.records import is_record
from dpt.tensor.tensor import Tensor


def unsplit_data(program: Program, state: Mapping[str, Tensor]) -> str | None:
    """What the step works on in place of a batch. None if it has one, or only updates state."""
    if _reads_rows(program):
        return None
    program = prune(program)
    if any(not feed.attrs["rows"] for feed in program.of(FEED)):
        return None  # it applies gradients that other steps left
    stored = {store.attrs["name"]: store.inputs[0].shape for store in program.of(STORE)}
    for operation in program.of(CONSTANT, LOAD):
        value = operation.output
        # What has the shape of updated state, as a pruning mask does, is not a batch.
        if not value.shape or value.shape[0] == 1 or value.shape in stored.values():
            continue
        if operation.op is CONSTANT or not state[operation.attrs["name"]].persistable:
            return f"{describe(value)} at {operation.source}, which is not one of its inputs"
    draws = any(state[name]._role is Role.RANDOM_STATE for name in stored)
    return "random numbers alone" if draws else None


def _reads_rows(program: Program) -> bool:
    rows = {x.output for x in program.of(FEED) if x.attrs["rows"] and x.output.shape}
    return any(not rows.isdisjoint(operation.inputs) for operation in program)


def warn_unsplit(
    name: str, group: ProcessGroup, data: str, objects: Iterable[object], stacklevel: int
) -> None:
    """Rank 0 speaks for the job."""
    if group.rank or group.size == 1:
        return
    remedy = next(filter(None, map(_why_whole, objects)), "")
    warnings.warn(
        f"No input of {name} is split, so each of the {group.size} workers computes all of it. It "
        f"works on {data}. {remedy}Pass the batch as arrays, or in a tuple, a mapping or a "
        "dataclass of them.",
        RuntimeWarning,
        stacklevel=stacklevel,
    )


def _why_whole(argument: Any) -> str:
    kind = type(argument).__name__
    if isinstance(argument, Tensor):
        return "" if argument.persistable else "A tensor that has a gradient is taken whole. "
    if not is_record(argument):
        attributes = list(getattr(argument, "__dict__", {}).values())
        is_data = not hasattr(argument, "set_state_dict") and is_batch(attributes)
        return f"A {kind} is not a mapping or a dataclass. " if is_data else ""
    if is_batch(argument):
        return f"The {kind} is taken whole, since the body writes to it or needs its values. "
    holds_arrays = holds(argument, has_rows, None)
    return f"The {kind} is taken whole, since it holds state, such as a layer. " * holds_arrays
