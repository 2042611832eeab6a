"""Compiles a step into one worker's plan."""

from dataclasses import dataclass

from collectives.group import ProcessGroup
from dpt.backends.base import Backend, backend_for
from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.explain import explain
from dpt.compiler.memory import BufferAssignment, Sharing, plan_memory
from dpt.compiler.pipeline import Target, passes
from dpt.compiler.sharing import Division, common_operations, divide
from dpt.compiler.specialize import size_assumptions
from dpt.ir.placement import Sharded
from dpt.ir.program import Operation, Program
from dpt.ir.structural import LOAD, STORE
from dpt.runtime.execution.buckets import Buckets
from dpt.runtime.left_gradients import warn_of_whole_gradients
from dpt.runtime.step import Step
from dpt.tensor.device import HOST, Device


@dataclass(frozen=True)
class Plan:
    """One worker's compiled step. It holds no state and no memory."""

    program: Program
    memory: BufferAssignment
    backend: Backend
    buckets: Buckets
    assignment: ShardAssignment
    sharded_state: dict[str, Sharded]
    """The state of which this worker keeps only its shards."""
    assumptions: list[Operation]
    """The operations that hold only for some of the sizes that a run may find."""
    threads: int | None
    report: str
    shared_state: frozenset[str] = frozenset()
    """The state of which each host has one copy."""
    division: Division | None = None
    """How a host's workers update that, if the step does."""


def compile_step(step: Step, group: ProcessGroup, device: Device) -> Plan:
    """It does not communicate, and workers whose steps have one digest get plans that match."""
    options = step.options
    assignment, backend = options.assignment(group), backend_for(device, group, options.is_compiled)
    shared = _shared_state(step, group, device)
    streams = bool(shared) and group.most_on_a_host == group.size
    buckets = Buckets(backend, assignment, options.is_bitwise, streams)
    weights = step.sharded_state if options.shards_weights and assignment.shards > 1 else []
    if weights and group.size > 1 and group.rank == 0:
        warn_of_whole_gradients(step.program)
    target = Target(
        assignment,
        options.bucket_bytes(group, bool(shared)),
        backend.loops,
        buckets.sums_on_read,
        options.gradient_dtype,
        backend.rewrite,
        sharded_weights=weights,
        is_bitwise=options.is_bitwise,
    )
    moments = [] if options.shards_weights or shared else step.sharded_state
    stages = dict(passes(step.program, step.presplit, target, [*moments, *step.gradient_terms]))
    program = stages["localize"]
    report = explain(stages["gather" if weights else "schedule"], group.size)
    with device.working():
        backend.build(program)
    common = common_operations(program, shared)
    sharing = Sharing(shared, common, buckets.streamed_from(target.bucket_bytes))
    memory = plan_memory(program, options.reuses_memory, backend.defers_checks, sharing)
    division = None if common is None else divide(program, common, memory, shared)
    if shared:
        report += (
            f"\nstate: {len(shared)} of {len(step.state)} tensors are shared by a host's workers"
        )
    accesses = stages["partition"].of(STORE, LOAD)
    placements = {x.attrs["name"]: (x.outputs or x.inputs)[0].placement for x in accesses}
    sharded = {name: x for name, x in placements.items() if isinstance(x, Sharded)}
    sharded |= {name: assignment.split(step.state[name].shape[0]) for name in weights}
    assumptions = size_assumptions(step.program)
    return Plan(
        program,
        memory,
        backend,
        buckets,
        assignment,
        sharded,
        assumptions,
        options.threads,
        report,
        shared,
        division,
    )


def _shared_state(step: Step, group: ProcessGroup, device: Device) -> frozenset[str]:
    """Sharing does all that `Reduce` does on one host, but for rounding a norm as that does."""
    is_on_one_host = group.most_on_a_host == group.size
    options = step.options
    must_shard = options.shards_weights or (
        step.sharded_state and (options.is_bitwise or not is_on_one_host)
    )
    can_share = device is HOST and group.most_on_a_host > 1 and not must_shard
    return frozenset(step.large_state if can_share else ())
