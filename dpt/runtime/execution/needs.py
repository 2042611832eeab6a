"""The memory that a plan needs, and the refusal of a step for which there is not enough.

Only what the step is sure to hold at once counts, and whatever it might reuse or free is taken off.
So a step that is refused could not have run.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from collectives.free_memory import Limit, free_by_limit
from collectives.group import ProcessGroup, Tag
from dpt.compiler.localize import part_name
from dpt.ir.structural import FETCH, LOAD, STORE
from dpt.runtime.execution.binding import Executable, scratch_of
from dpt.runtime.execution.plan import Plan
from dpt.runtime.shared_state import SharedTensor
from dpt.runtime.step import Step
from dpt.tensor.device import HOST

_NEGLIGIBLE_BYTES = 8 * 2**20


class StepTooLargeError(MemoryError):
    """A step would have run out of memory. It has not started, and no state was changed."""


class Sizes(NamedTuple):
    weights: int
    optimizer_state: int
    activations: int
    """With the gradients and the results."""

    def __str__(self) -> str:
        names = "weights", "optimizer state", "activations and gradients"
        return ", ".join(f"{name} {_shown(size)}" for name, size in zip(names, self, strict=True))


class Needs(NamedTuple):
    own: Sizes
    shared: Sizes
    """Once for each host."""

    @classmethod
    def of(cls, step: Step, plan: Plan) -> "Needs":
        """Values whose size depends on the data are left out."""
        own, shared = [0, 0, _transient_bytes(plan)], [0, 0, plan.memory.common_bytes]
        accesses = plan.program.of(LOAD, STORE)
        sizes = {x.attrs["name"]: (x.outputs or x.inputs)[0].nbytes for x in accesses}
        kinds = dict.fromkeys(step.optimizer_state, 1) | dict.fromkeys(step.gradient_terms, 2)
        for name in step.state:
            parts = name, *(part_name(name, i) for i in plan.assignment.own_shards)
            holder = shared if name in plan.shared_state else own
            holder[kinds.get(name, 0)] += sum(sizes.get(part, 0) for part in parts)
        return cls(Sizes(*own), Sizes(*shared))

    def __str__(self) -> str:
        shared = f"\nmemory that a host's workers share: {self.shared}" * any(self.shared)
        return f"memory of a worker: {self.own}{shared}"


class _Claim(NamedTuple):
    """What a worker has yet to get. It may give back more than it takes, if its state moves."""

    needs: Needs
    own: int
    shared: int
    host_ranks: Sequence[int]


def may_not_fit(step: Step, executable: Executable, group: ProcessGroup) -> bool:
    """If no worker says so, the step will not be refused. It does not communicate."""
    if executable.plan.backend.device is not HOST:
        return False
    claim = _claim(step, executable, group)
    most = claim.own * len(claim.host_ranks) + claim.shared
    return most > _NEGLIGIBLE_BYTES and any(most > free for free in free_by_limit().values())


def require_room(step: Step, executable: Executable, group: ProcessGroup, doubts: bool) -> None:
    """All workers must call this, and if any host lacks the memory, all raise."""
    if not any(group.gather_counts(Tag.COLLECTIVE, doubts, "a check of memory")):
        return
    reports = group.all_gather_object((_claim(step, executable, group), free_by_limit()))
    under: defaultdict[tuple[int, Limit], list[int]] = defaultdict(list)
    for rank, (claim, limits) in enumerate(reports):
        for limit in limits:
            under[claim.host_ranks[0], limit].append(rank)
    for (_, limit), ranks in under.items():
        claims = [reports[rank][0] for rank in ranks]
        wanted = sum(claim.own for claim in claims)
        if len(ranks) == len(claims[0].host_ranks):  # or else another's group might be charged
            wanted += claims[0].shared
        if wanted > (free := max(reports[rank][1][limit] for rank in ranks)):
            who = f"rank {ranks[0]}" if len(ranks) == 1 else f"{len(ranks)} workers"
            options = _advice(step, claims[0].needs, len(ranks), group)
            advice = "".join(f"\n  - {x}" for x in options)
            raise StepTooLargeError(
                f"The step cannot fit: it needs {_shown(wanted)} more for {who}, and "
                f"{limit.name} of rank {ranks[0]} has {_shown(free)} left.\n{claims[0].needs}\n"
                f"What would help:{advice}"
            )


def _transient_bytes(plan: Plan) -> int:
    return plan.memory.scratch_bytes + _bucket_bytes(plan) + _result_bytes(plan)


def _bucket_bytes(plan: Plan) -> int:
    return plan.memory.bucket_bytes * len(plan.assignment.own_pieces)


def _result_bytes(plan: Plan) -> int:
    return sum(x.inputs[0].nbytes for x in plan.program.of(FETCH) if not x.is_dynamic)


def _claim(step: Step, executable: Executable, group: ProcessGroup) -> _Claim:
    plan, needs = executable.plan, Needs.of(step, executable.plan)
    held = {*step.state.values(), *executable.state.values()}
    common = executable.common_memory
    own = (
        sum(needs.own)
        - sum(x.held_bytes for x in held if not isinstance(x, SharedTensor))
        - min(plan.memory.scratch_bytes, scratch_of(HOST).nbytes)
        - min(_bucket_bytes(plan), executable.bucket_memory.nbytes)
    )
    shared = (
        sum(needs.shared)
        - sum(x.held_bytes for x in held if isinstance(x, SharedTensor))
        - min(plan.memory.common_bytes, common.nbytes if common else 0)
    )
    return _Claim(needs, own, shared, list(group.host_ranks))


def _advice(step: Step, needs: Needs, workers: int, group: ProcessGroup) -> Iterator[str]:
    """For each figure that is a tenth of the whole or more."""
    totals = Sizes(*(own * workers + shared for own, shared in zip(*needs, strict=True)))
    matters = Sizes(*(10 * size >= sum(totals) for size in totals))
    if matters.activations:
        yield "a smaller batch, or the same one in parts, with data_parallel(micro_batches=...)"
        yield "dpt.recompute around each block, or model.gradient_checkpointing_enable()"
        if not step.options.reuses_memory:
            yield "BuildStrategy(memory_optimize=True)"
    if matters.optimizer_state:
        yield "an optimizer with less state, or training fewer weights, as with LoRA"
        if workers > 1 and needs.own.optimizer_state > needs.shared.optimizer_state:
            yield "BuildStrategy(reduce_strategy=ReduceStrategy.Reduce)"
    has_copies = group.size > (group.most_on_a_host if needs.shared.weights else 1)
    if (
        (matters.weights or matters.optimizer_state)
        and has_copies
        and not step.options.shards_weights
    ):
        yield "BuildStrategy(shard_parameters=True), with the model built under dpt.LazyGuard()"
    if matters.weights:
        yield "a smaller model"
    if workers > 1:
        yield "fewer workers on each host, or more hosts"


def _shown(nbytes: float) -> str:
    return f"{nbytes / 1e6:,.1f} MB"
