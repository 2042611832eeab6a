"""Compiles a step into one worker's plan."""

from dataclasses import dataclass

from collectives.group import ProcessGroup
from dpt.backends.base import Backend, backend_for
from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.explain import explain
from dpt.compiler.memory import BufferAssignment, plan_memory
from dpt.compiler.pipeline import Target, passes
from dpt.compiler.specialize import size_assumptions
from dpt.ir.placement import Sharded
from dpt.ir.program import Operation, Program
from dpt.ir.structural import LOAD
from dpt.runtime.execution.buckets import Buckets
from dpt.runtime.left_gradients import warn_of_whole_gradients
from dpt.runtime.step import Step
from dpt.tensor.device import Device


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


def compile_step(step: Step, group: ProcessGroup, device: Device) -> Plan:
    """It does not communicate, and workers whose steps have one digest get plans that match."""
    options = step.options
    assignment, backend = options.assignment(group), backend_for(device, group, options.is_compiled)
    buckets = Buckets(backend, assignment, options.is_bitwise)
    weights = step.sharded_state if options.shards_weights and assignment.shards > 1 else []
    if weights and group.size > 1 and group.rank == 0:
        warn_of_whole_gradients(step.program)
    target = Target(
        assignment,
        options.bucket_bytes(group),
        backend.loops,
        buckets.sums_on_read,
        options.gradient_dtype,
        backend.rewrite,
        sharded_weights=weights,
        is_bitwise=options.is_bitwise,
    )
    moments = [] if options.shards_weights else step.sharded_state
    stages = dict(passes(step.program, step.presplit, target, moments))
    program = stages["localize"]
    report = explain(stages["gather" if weights else "schedule"], group.size)
    with device.working():
        backend.build(program)
    memory = plan_memory(program, options.reuses_memory, backend.defers_checks)
    placements = {x.attrs["name"]: x.output.placement for x in stages["partition"].of(LOAD)}
    sharded = {name: x for name, x in placements.items() if isinstance(x, Sharded)}
    sharded |= {name: assignment.split(step.state[name].shape[0]) for name in weights}
    assumptions = size_assumptions(step.program)
    return Plan(
        program, memory, backend, buckets, assignment, sharded, assumptions, options.threads, report
    )
