"""The backend interface: a plan's operations as prepared calls, and a way to make them."""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from collectives.group import ProcessGroup, Tag
from dpt.backends import exchange, sharded
from dpt.compiler.expand import expand
from dpt.compiler.pipeline import Loops
from dpt.ir.dims import Symbol
from dpt.ir.op import DType, Op
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import LOOKUP, REDUCE_SCATTER
from dpt.tensor.device import HOST, Array, Device

Call: TypeAlias = Any
"""A prepared call: a function of no arguments, or what else its backend can `make` and `link`."""

Resizable: TypeAlias = Callable[[Sequence[Array]], None]
"""A call that is prepared but for its sizes. It is given its inputs and then its outputs."""


class Frame(NamedTuple):
    """Where an operation finds a run's arrays and sizes, and the values that it is last to read."""

    values: dict[Value, Array]
    sizes: Mapping[Symbol, int]
    ended: Sequence[Value]


class Summed(NamedTuple):
    """The sum of `count` dense arrays that lie `stride` bytes apart. Only a loop can read it."""

    first: Array
    count: int  # type: ignore[assignment]
    stride: int


class Task(NamedTuple):
    """An operation, and the arrays on which it is to run."""

    operation: Operation
    attrs: dict[str, Any]
    """The operation's, with their symbols bound."""
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    writes_state: bool


class Backend:
    """One plan's backend. This one runs array kernels in turn; the others improve on it."""

    loops: Loops | None = None
    """Which fused loops it can build."""
    summable: tuple[DType, ...] = ()
    """The types of bucket that its loops can add up as they read them."""
    allows_tf32 = False
    """The user lets it round the factors of float32 products to 11 bits."""

    def __init__(self, device: Device, comm: ProcessGroup) -> None:
        self.device, self.comm = device, comm

    @classmethod
    def is_available(cls) -> bool:
        return True

    def rewrite(self, program: Program) -> Program:
        """The whole-batch program, with composite ops written out unless it has their kernels."""
        return expand(program)

    def defers_checks(self, program: Program) -> bool:
        """Whether a failed check lets the run go on, while loops and copies leave state alone."""
        return False

    def build(self, program: Program) -> None:
        """Get ready for this worker's program, before any other call."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """For a value whose size is found at each run."""
        return self.device.empty(shape, dtype)

    def evaluate(
        self, op: Op, arrays: Sequence[Array], attrs: dict[str, Any], dtypes: Sequence[DType]
    ) -> list[Array]:
        """For an op that makes its own results, since nothing else can tell their sizes."""
        return self.device.evaluate(op, arrays, attrs, dtypes)

    def prepare(self, task: Task) -> Call:
        operation, attrs, inputs, outputs, _ = task
        op, device, dtypes = operation.op, self.device, [x.dtype for x in outputs]
        if op is REDUCE_SCATTER:
            split = exchange.split_of(operation.outputs[0])
            return functools.partial(sharded.reduce_scatter, self.comm, inputs, outputs, split)
        if op is LOOKUP:
            split, is_bag = exchange.split_of(operation.inputs[0]), attrs["is_bag"]
            return functools.partial(sharded.look_up, self.comm, inputs, outputs, split, is_bag)
        if op.updates and op.kernel and inputs[0] is outputs[0]:
            return functools.partial(op.kernel, device.xp, *inputs, **attrs)
        return lambda: list(map(_copy, device.evaluate(op, inputs, attrs, dtypes), outputs))

    def prepare_resizable(self, task: Task, sizes: Mapping[Symbol, int]) -> Resizable | None:
        """For a task that has None for the arrays whose size each run finds, and puts in `sizes`.

        None if each run must prepare it anew.
        """
        return None

    def prepare_staged(self, task: Task, frame: Frame) -> Call | None:
        """Like `prepare_resizable`, but the call itself reads and keeps the frame's values."""
        return None

    def copy(self, source: Array, target: Array, writes_state: bool = False) -> Call:
        return functools.partial(_copy, source, target)

    def unless_zero(self, number: Array, call: Callable[[], object]) -> Call:
        """`call` has nothing to do while the scalar `number` is 0, and may then be left out."""
        return call

    def check(self, operation: Operation, inputs: Sequence[Array]) -> list[Call]:
        require = functools.partial(exchange.require, self.comm, operation, inputs)
        return [self.unless_zero(inputs[0], require)]

    def barrier(self, tag: Tag, detail: str = "") -> Call:
        return functools.partial(self.comm.handshake, tag, b"", detail)

    def all_gather(self, operation: Operation, parts: Sequence[Array], whole: Array) -> list[Call]:
        axis = (placement := exchange.gathered_from(operation)).axis
        if axis == 0 and len(placement.split) == self.comm.size and self.device is HOST:
            return [functools.partial(self.comm.all_gather_into, parts[0], whole)]
        return [lambda: _copy(exchange.all_gather(self.comm, parts, axis), whole)]

    def all_reduce(self, bucket: Array) -> tuple[list[Call], list[Call]]:
        """The calls that start to sum it in place, and those that wait for the sum."""
        is_host = isinstance(bucket, np.ndarray)
        staged = bucket if is_host else np.empty(bucket.shape, bucket.dtype)
        arrival: Callable[[], None]

        def start() -> None:
            nonlocal arrival
            if not is_host:
                staged[...] = self.device.download(bucket)
            arrival = self.comm.start_all_reduce(staged)

        def wait() -> None:
            arrival()
            if not is_host:
                bucket[...] = self.device.upload(staged)

        return [start], [wait]

    def feeder(self, targets: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        """A function that fills the targets from arrays that may be anywhere, and of any type."""
        take, own_kind = self.device.take, self.device.xp.ndarray

        def feed(sources: Sequence[Array]) -> None:
            for source, target in zip(sources, targets, strict=True):
                target[...] = source if type(source) is own_kind else take(source)

        return feed

    def make(self, call: Call) -> None:
        call()

    def link(self, calls: Sequence[Call]) -> Sequence[Callable[[], object]]:
        """Functions that make these calls, at every run. The caller keeps the calls alive."""
        return calls


def backend_for(device: Device, comm: ProcessGroup, is_compiled: bool) -> Backend:
    tuned: type[Backend] = pkgutil.resolve_name(device.backend)
    return (tuned if is_compiled and tuned.is_available() else Backend)(device, comm)


def _copy(source: Array, target: Array) -> None:
    target[...] = source
