"""Compiles a step into one worker's plan."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from collectives.group import ProcessGroup
from dpt.backends.base import Backend, backend_for
from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.explain import explain
from dpt.compiler.lifetimes import Arena, Reducers, Sharing, find_lifetimes
from dpt.compiler.memory import BufferAssignment, begin_assignment, finish_assignment
from dpt.compiler.pipeline import Target, passes
from dpt.compiler.sharing import Division, common_operations, divide
from dpt.compiler.specialize import size_assumptions
from dpt.ir.body import flattened
from dpt.ir.dims import Symbol
from dpt.ir.placement import Sharded
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import CONSTANT, FETCH, FUSED, LOAD, STORE
from dpt.ir.templates import Template
from dpt.ir.varying import VARYING, Derivation, Stencil
from dpt.runtime.collection import pausing_collection
from dpt.runtime.execution.buckets import Buckets
from dpt.runtime.left_gradients import warn_of_whole_gradients
from dpt.runtime.step import Family, Member, Step
from dpt.tensor.device import HOST, Device

_MOST_TEMPLATES = 12
_MOST_APART_BYTES = 16 * 1024
_templates: "weakref.WeakKeyDictionary[Family, list[PlanTemplate]]" = weakref.WeakKeyDictionary()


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
    template: "PlanTemplate | None" = None
    """What it was made from. Plans from one template share the operations that do not vary."""


class _Draft(NamedTuple):
    """What the passes make of a step. Most addresses are yet to be chosen."""

    program: Program
    memory: tuple[BufferAssignment, Arena, Reducers]
    division: Division | None
    sharded_state: dict[str, Sharded]
    assumptions: list[Operation]


@pausing_collection()
def compile_step(step: Step, group: ProcessGroup, device: Device) -> Plan:
    """It does not communicate, and workers whose steps have one digest get plans that match."""
    if step.member and device is HOST and (plan := _from_template(step, step.member, group)):
        return plan
    compiler = _Compiler(step, group, device)
    draft, report = compiler.draft(step)
    return compiler.plan(draft, report())


def _from_template(step: Step, member: Member, group: ProcessGroup) -> Plan | None:
    templates = _templates.setdefault(member.family, [])
    for template in templates:
        if template.serves(step, group) and (plan := template.plan(member.sizes)):
            break
    else:
        try:
            template = PlanTemplate(step, member, group)
        except Exception:  # if it is not the Varyings' fault, it will come again
            return None
        plan = template.plan(member.sizes)
    templates[:] = [template, *(x for x in templates if x is not template)][:_MOST_TEMPLATES]
    return plan


class PlanTemplate:
    """A family's plans, for all the sizes at which the passes would make the same choices."""

    def __init__(self, step: Step, member: Member, group: ProcessGroup) -> None:
        self._compiler = _Compiler(step, group, HOST)
        self._derivation = derivation = Derivation(member.sizes)
        family, slots = member.family, member.family.derivation.replay(derivation.sizes)
        varying = replace(
            step, program=family.program.fill(slots), presplit=family.presplit.fill(slots)
        )
        draft, report = self._compiler.draft(varying, _is_small_and_fixed)
        with derivation.marking():
            self._report = Stencil(report())
        self._draft = Template(derivation, draft, _without_sizes(derivation, draft.program))
        derivation.close()
        program = self._draft.fill(derivation.evaluate(member.sizes) or ()).program
        self.work = [
            position
            for position, (varying, own) in enumerate(zip(draft.program, program, strict=True))
            if own.op not in (FETCH, STORE)
            and (own is not varying or own.op not in (CONSTANT, LOAD))
        ]
        """The positions of the operations that a binding cannot simply take from another."""

    def serves(self, step: Step, group: ProcessGroup) -> bool:
        return self._compiler.group is group and self._compiler.options == step.options

    def plan(self, sizes: Sequence[int]) -> Plan | None:
        if (slots := self._derivation.evaluate(sizes)) is None:
            return None
        draft = self._draft.refill(slots, sizes)
        return self._compiler.plan(draft, self._report.fill(slots), self)


def _is_small_and_fixed(value: Value) -> bool:
    """Such values keep their places at all sizes, so calls on them alone are prepared once."""
    return VARYING.isdisjoint(map(type, value.shape)) and value.nbytes <= _MOST_APART_BYTES


def _without_sizes(derivation: Derivation, program: Program) -> dict[int, Program]:
    """The bodies of its loops, by id, with symbols for what varies. All plans share them."""
    bodies = [loop.attrs["body"] for loop in flattened(program).of(FUSED)]
    template = Template(derivation, bodies)
    unsized = template.fill({slot: Symbol(f"size{slot}") for slot in template.sources})
    return {id(old): new for old, new in zip(bodies, unsized, strict=True) if new is not old}


class _Compiler:
    """All that a step's plan depends on, but for its program."""

    def __init__(self, step: Step, group: ProcessGroup, device: Device) -> None:
        self.options, self.group, self._device = step.options, group, device
        self._assignment = self.options.assignment(group)
        self._backend = backend_for(device, group, self.options.is_compiled)
        self._backend.allows_tf32 = self.options.allows_tf32
        self._shared = _shared_state(step, group, device)
        streams = bool(self._shared) and group.most_on_a_host == group.size
        self._buckets = Buckets(self._backend, self._assignment, self.options.is_ordered, streams)
        self._is_built = False

    def draft(
        self, step: Step, is_apart: Callable[[Value], bool] = lambda _: False
    ) -> tuple[_Draft, Callable[[], str]]:
        """With a function that gives the plan's report."""
        options, group, assignment = self.options, self.group, self._assignment
        backend, buckets, shared = self._backend, self._buckets, self._shared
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
        program, scheduled = stages["localize"], stages["gather" if weights else "schedule"]
        common = common_operations(program, shared)
        sharing = Sharing(shared, common, buckets.streamed_from(target.bucket_bytes))
        lifetimes = find_lifetimes(
            program, options.reuses_memory, backend.defers_checks(program), sharing, is_apart
        )
        memory = begin_assignment(lifetimes)
        division = None if common is None else divide(program, common, memory[0], shared)
        accesses = stages["partition"].of(STORE, LOAD)
        placements = {x.attrs["name"]: (x.outputs or x.inputs)[0].placement for x in accesses}
        sharded = {name: x for name, x in placements.items() if isinstance(x, Sharded)}
        sharded |= {name: assignment.split(step.state[name].shape[0]) for name in weights}
        note = f"\nstate: {len(shared)} of {len(step.state)} tensors are shared by a host's workers"
        draft = _Draft(program, memory, division, sharded, size_assumptions(step.program))
        return draft, lambda: explain(scheduled, group.size) + note * bool(shared)

    def plan(self, draft: _Draft, report: str, template: PlanTemplate | None = None) -> Plan:
        if not self._is_built:
            with self._device.working():
                self._backend.build(draft.program)
            self._is_built = True
        return Plan(
            draft.program,
            finish_assignment(*draft.memory),
            self._backend,
            self._buckets,
            self._assignment,
            draft.sharded_state,
            draft.assumptions,
            self.options.threads,
            report,
            self._shared,
            draft.division,
            template,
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
