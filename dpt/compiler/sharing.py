"""Divides the update of state that a host's workers share, so that they do it once between them.

The update is what follows a program's last collective or check, and is the same on every worker.
Its *common* operations write to shared memory. No arithmetic changes, so neither does any bit.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from dpt.compiler.fuse import reduction_of
from dpt.compiler.lifetimes import computes
from dpt.compiler.memory import BufferAssignment
from dpt.compiler.schedule import is_joint
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FUSED, STORE
from dpt.ops.indexing import SCATTER_ADD
from dpt.ops.linalg import MATMUL


@dataclass(frozen=True)
class ByElements:
    """Each worker computes a slice of the results, which have this shape."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class ByRows:
    """Each worker updates the tables' rows for its share of these ids."""

    ids: Value


@dataclass(frozen=True)
class ByTurn:
    """It cannot be cut, so the workers take turns at such operations."""

    number: int


Share: TypeAlias = ByElements | ByRows | ByTurn


@dataclass
class Division:
    shares: dict[Operation, Share] = field(default_factory=dict)
    opening: Operation | None = None
    """The first that writes any state. All workers must have stopped reading the old by then."""
    barriers: set[Operation] = field(default_factory=set)
    """The others before which the workers wait for each other."""


def common_operations(program: Program, shared: Collection[str]) -> set[Operation] | None:
    """Those that make new shared state, or handle as much. None if no shared state is stored."""
    stored = {store.inputs[0]: store.attrs["name"] for store in program.of(STORE)}
    sizes = [_size(x.inputs[0]) for x in program.of(STORE) if x.attrs["name"] in shared]
    if not sizes:
        return None
    large = min(sizes)

    def is_common(operation: Operation) -> bool:
        outputs = operation.outputs
        if operation.op.measures or any(x.is_dynamic for x in outputs):
            return False
        if names := [stored[x] for x in outputs if x in stored]:
            return any(name in shared for name in names)
        is_large = any(_size(x) >= large for x in (*operation.inputs, *outputs))
        return is_large and _is_arithmetic(operation.op)

    return set(filter(is_common, _update_of(program)))


def divide(
    program: Program,
    common: Collection[Operation],
    memory: BufferAssignment,
    shared: Collection[str],
) -> Division:
    """A barrier goes wherever a worker may touch what another has touched, and either writes."""
    division, turns = Division(), itertools.count()
    touched: defaultdict[str | None, list[_Access]] = defaultdict(list)
    for operation in _update_of(program):
        share = None
        if operation in common:
            share = division.shares[operation] = _share_of(operation, memory, turns)
        accesses = list(_accesses(operation, share, memory, shared))
        if not division.opening and not memory.state.keys().isdisjoint(operation.outputs):
            division.opening = operation
            touched.clear()
        elif any(new.conflicts_with(old) for new in accesses for old in touched[new.state]):
            division.barriers.add(operation)
            touched.clear()
        for access in accesses:
            touched[access.state].append(access)
    return division


class _Access(NamedTuple):
    state: str | None
    """None for the common scratch memory."""
    start: int
    stop: int
    share: Share | None
    """Which of those bytes each worker touches. None if any may touch all."""
    writes: bool

    def conflicts_with(self, other: "_Access") -> bool:
        overlaps = self.start < other.stop and other.start < self.stop
        is_by_same_workers = self.share is not None and self[:-1] == other[:-1]
        return overlaps and (self.writes or other.writes) and not is_by_same_workers


def _update_of(program: Program) -> list[Operation]:
    """Without its stores and fetches, which take effect when it has ended."""
    backwards = itertools.takewhile(lambda x: not is_joint(x), reversed(program.operations))
    return [x for x in backwards if x.outputs and computes(x)][::-1]


def _is_arithmetic(op: Op) -> bool:
    """Other kernels may refuse their inputs, and then all workers must raise."""
    return op in (FUSED, MATMUL, SCATTER_ADD) or op.elementwise or op.updates or bool(op.folds)


def _size(value: Value) -> int:
    return math.prod(value.sizes) if value.shape and not value.is_dynamic else 0


def _share_of(operation: Operation, memory: BufferAssignment, turns: Iterator[int]) -> Share:
    inputs, outputs = operation.inputs, operation.outputs
    if tables := operation.attrs.get("tables"):
        olds = [memory.state.get(inputs[position]) for position in tables]
        if None not in olds and olds == [memory.state.get(x) for x in outputs]:
            return ByRows(inputs[-1])
    elif outputs[0].shape and not operation.is_dynamic:
        is_loop = operation.op is FUSED and not reduction_of(operation)
        if is_loop or (operation.op.elementwise and "shape" not in operation.attrs):
            return ByElements(outputs[0].sizes)
    return ByTurn(next(turns))


def _accesses(
    operation: Operation, share: Share | None, memory: BufferAssignment, shared: Collection[str]
) -> Iterator[_Access]:
    for value in (*operation.inputs, *operation.outputs):
        owner = memory.owners[value]
        state = memory.state.get(owner)
        if state in shared or owner in memory.common:
            start = memory.common.get(owner, 0)
            is_cut = value is owner and isinstance(share, ByElements) and share.shape == value.shape
            stop = start + owner.nbytes
            yield _Access(state, start, stop, share if is_cut else None, value in operation.outputs)
