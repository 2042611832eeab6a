"""The GPU's backend: generated kernels, cuBLAS and NCCL, replayed as a graph where sizes allow."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from collectives.group import ProcessGroup
from collectives.nccl.group import NcclGroup
from dpt.backends.base import Backend, Call, Task
from dpt.backends.cuda import convolution, kernels, loops, pooling, segments, traffic
from dpt.backends.cuda.bodies import Body, loop_body
from dpt.backends.cuda.device import Gpu
from dpt.backends.cuda.graph import Graph, in_graphs
from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.loops import Calls, Job
from dpt.backends.cuda.products import Products
from dpt.backends.cuda.transfers import STEPS_AHEAD, FeedUpload, Report
from dpt.backends.exchange import gathered_from, split_of
from dpt.backends.scans import BoundScan
from dpt.compiler.casts import ROUNDED
from dpt.compiler.fuse import reduction_of
from dpt.compiler.horizontal_fusion import closing_operations
from dpt.compiler.pipeline import Loops
from dpt.ir.body import flattened
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program
from dpt.ir.structural import COLLECTIVES, FUSED, REDUCE_SCATTER
from dpt.ops.checks import REQUIRE
from dpt.ops.indexing import SCATTER_ADD
from dpt.ops.linalg import ADD_PRODUCT, AFFINE, MATMUL, MIXED_MATMUL
from dpt.ops.scan import SCAN
from dpt.ops.slicing import CONCAT
from dpt.tensor.device import Array


def _concat_jobs(*arrays: Array, axis: int) -> list[Job]:
    """CuPy would copy a table of the parts from the host, which a graph cannot record."""
    *parts, joined = (array.swapaxes(0, axis) for array in arrays)
    starts = itertools.accumulate(map(len, parts), initial=0)
    pairs = zip(parts, starts, strict=False)
    return [job for x, at in pairs for job in loops.copy_jobs(x, joined[at : at + len(x)])]


_KERNELS: dict[Op, Callable[..., Calls]] = {
    **pooling.NATIVE,
    CONCAT: _concat_jobs,
    SCATTER_ADD: segments.scatter_add_calls,
}
"""For an op, (*inputs, *outputs, **attrs) -> better calls than its array kernel, or None."""
_PRODUCTS: dict[Op, Callable[..., Calls]] = {
    **convolution.NATIVE,
    MATMUL: Products.calls,
    MIXED_MATMUL: lambda products, a, b, out, sources: products.calls(a, b, out),
    ADD_PRODUCT: Products.adding_calls,
    AFFINE: lambda products, a, b, addend, out: products.adding_calls(addend, a, b, out),
}
"""Likewise, but they take the plan's `Products` first, and no graph can record CuPy's own."""


class CudaBackend(Backend):
    """A GPU's backend. Its calls are Jobs, Queued calls, host functions, and lists of those."""

    loops = Loops(takes_halves=True, launch_together=True, adds_products=True, spares_memory=True)
    device: Gpu

    def __init__(self, device: Gpu, comm: ProcessGroup) -> None:
        super().__init__(device, comm)
        self._nccl = comm if isinstance(comm, NcclGroup) else None
        self._report: Report | None = None

    def defers_checks(self, program: Program) -> bool:
        """With sizes that depend on the data, the host waits for the GPU anyway."""
        checks, is_dynamic = program.of(REQUIRE), any(x.is_dynamic for x in program)
        return bool(checks) and not is_dynamic and all(map(Report.can_note, checks))

    def build(self, program: Program) -> None:
        self._bodies = {x.attrs["body"]: loop_body(x) for x in flattened(program).of(FUSED)}
        closing = [x for x in closing_operations(program) if x.op is FUSED and not reduction_of(x)]
        self._fusible = tuple(sorted({self._bodies[loop.attrs["body"]] for loop in closing}))
        self._communicates = bool(program.of(*COLLECTIVES))
        self._report = Report() if self.defers_checks(program) else None
        kernels.load_singles(filter(loops.fits_an_argument, self._bodies.values()))

    def prepare(self, task: Task) -> Call:
        operation, attrs, inputs, outputs, writes_state = task
        op = operation.op
        if op is ROUNDED:
            attrs = dict(attrs)
            product = operation.replace(op=attrs.pop("product"), attrs=attrs)
            return self.prepare(task._replace(operation=product, attrs=attrs))
        if op is FUSED:
            body, unless = self._bodies[attrs["body"]], self._unless(writes_state)
            if reduction_of(operation):
                return loops.fold_jobs(body, loops.Folding.of(operation), inputs, outputs, unless)
            return loops.map_jobs(body, inputs, outputs, unless)
        if op is SCAN:
            return _scan_calls(BoundScan(self, task))
        if op is REDUCE_SCATTER and self._nccl and not attrs["is_ordered"]:
            split = split_of(operation.output)
            return traffic.reduce_scatter(self._nccl, inputs[0], split, outputs[0])
        if op in _PRODUCTS:
            calls = _PRODUCTS[op](Products(self.allows_tf32), *inputs, *outputs, **attrs)
            return super().prepare(task) if calls is None else calls
        if op in _KERNELS and (calls := _KERNELS[op](*inputs, *outputs, **attrs)) is not None:
            return calls
        call = super().prepare(task)
        return call if op.waits else Queued(call)

    def copy(self, source: Array, target: Array, writes_state: bool = False) -> Call:
        return loops.copy_jobs(source, target, self._unless(writes_state))

    def check(self, operation: Operation, inputs: Sequence[Array]) -> list[Call]:
        if self._report is None:
            return super().check(operation, inputs)
        by_shard = zip(inputs[0::3], inputs[1::3], inputs[2::3], strict=True)
        return [self._report.note(operation, *arrays) for arrays in by_shard]

    def all_gather(self, operation: Operation, parts: Sequence[Array], whole: Array) -> list[Call]:
        placement = gathered_from(operation)
        is_even = len(parts) * self.comm.size == len(placement.split)
        if self._nccl and is_even and not operation.is_dynamic:
            return [traffic.all_gather(self._nccl, parts, placement, whole)]
        return super().all_gather(operation, parts, whole)

    def all_reduce(self, bucket: Array) -> tuple[list[Call], list[Call]]:
        if self.comm.size == 1:  # micro-batches make buckets even then
            return [], []
        if self._nccl is None:
            return super().all_reduce(bucket)
        start, wait = traffic.all_reduce(self._nccl, bucket)
        return [start], [wait]

    def feeder(self, targets: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        return FeedUpload(targets)

    def make(self, call: Call) -> None:
        for part in _flat([call]):
            (loops.launch(part) if isinstance(part, Job) else part)()

    def link(self, calls: Sequence[Call]) -> list[Callable[[], object]]:
        opening: list[Call] = [self._report.clear()] if self._report else []
        linked = list(in_graphs([*opening, *self._launches(_flat(calls))]))
        # The host's next call may wait for these, so the step's end is too late to watch them.
        early = {id(x) for x in linked[:-1] if isinstance(x, Graph) and x.communicates}

        def run() -> None:
            self.device.await_checks(keeping=STEPS_AHEAD)
            for call in linked:
                call()
                if self._nccl and id(call) in early:
                    traffic.watch(self._nccl, ends_step=False)
            if self._nccl and self._communicates:
                traffic.watch(self._nccl)
            if self._report:  # only now, since pinning its memory may wait for the GPU
                self.device.defer_checks(self._report.send())

        return [run]

    def _launches(self, calls: Iterator[Call]) -> Iterator[Any]:
        """Horizontal fusion: adjacent, independent loops of the update share a launch."""
        fused: list[Job] = []
        for call in calls:
            is_fusible = isinstance(call, Job) and call.body in self._fusible
            if fused and not (is_fusible and all(map(call.is_independent_of, fused))):
                yield _launch(fused, self._fusible)
                fused = []
            if is_fusible:
                fused.append(call)
            else:
                yield loops.launch(call) if isinstance(call, Job) else call
        if fused:
            yield _launch(fused, self._fusible)

    def _unless(self, writes_state: bool) -> int:
        return self._report.address if self._report and writes_state else 0


def _scan_calls(scan: BoundScan) -> list[Call]:
    """A graph has no loops, so each step has its own launches, of the same few kernels."""
    repeated = [loops.launch(x) if isinstance(x, Job) else x for x in _flat(scan.calls)]
    calls = [Queued(lambda: scan), *scan.before]  # the first only keeps the memory alive
    for step in scan.steps:
        calls += (loops.copy_jobs(sequence[:, step], buffer) for sequence, buffer in scan.loads)
        calls += repeated
        calls += (loops.copy_jobs(buffer, stack[:, step]) for stack, buffer in scan.stores)
    return list(_flat(calls))


def _launch(fused: list[Job], bodies: tuple[Body, ...]) -> Queued:
    return loops.launch(fused[0]) if len(fused) == 1 else loops.launch_together(fused, bodies)


def _flat(calls: Sequence[Call]) -> Iterator[Call]:
    for call in calls:
        yield from call if isinstance(call, list) else [call]
