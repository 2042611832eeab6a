"""The path of a step: trace, compile, bind and run. All but the last are cached."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from collectives import CollectiveError, cores, environment
from collectives.health import recovery
from collectives.health.status_page import STEPS, page
from collectives.world import connect
from dpt import settings
from dpt.runtime.accumulation import DeferredGradient
from dpt.runtime.balancing import balanced
from dpt.runtime.debugging import nans, timeline
from dpt.runtime.debugging.timing import timed_calls, timed_step
from dpt.runtime.execution.binding import Executable, run
from dpt.runtime.execution.needs import Needs, may_not_fit, require_room
from dpt.runtime.execution.plan import compile_step
from dpt.runtime.execution.rebinding import bind, needs_nothing_new
from dpt.runtime.feeds import Feed
from dpt.runtime.shared_state import drop_copies_for_fork
from dpt.runtime.state import Claim, Layout, state_store
from dpt.runtime.step import Step
from dpt.runtime.strategies import Options
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.cache import TraceCache
from dpt.runtime.tracing.recording import Recording
from dpt.runtime.tracing.trace import Trace, trace
from dpt.runtime.tracing.tracer import Tracer
from dpt.runtime.unsplit import warn_unsplit
from dpt.runtime.workers import signals
from dpt.runtime.workers.agreement import MixedBackendsError
from dpt.runtime.workers.group import Workers, launched_workers
from dpt.runtime.workers.interruption import salvage
from dpt.runtime.workers.pool import JOINT_ERRORS, LocalPool, PoolLostError, PoolWorker
from dpt.runtime.workers.survivor import survivor
from dpt.tensor.device import HOST, Array
from dpt.tensor.mode import current_device, mode
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Tensor

_checks_nan = settings.checks_nan()
_is_launched = functools.cache(lambda: environment.membership() is not None)
_pools: dict[int, LocalPool] = {}
one_step_at_a_time = threading.RLock()  # all plans share their scratch memory


def call_step(
    function: Callable[..., Any], arguments: Arguments, options: Options, traces: TraceCache
) -> Any:
    """A call of a decorated function."""
    traced = find_trace(function, arguments, options, traces)
    results = run_step(traced.step, traced.feeds(arguments))
    if traced.recording.unsplit:
        warn_once_if_unsplit(function, arguments, traced.recording, current_workers())
    return traced.recording.deliver(results, arguments)


def find_trace(
    function: Callable[..., Any], arguments: Arguments, options: Options, traces: TraceCache
) -> Trace:
    """One that stands for this call. Either way, the body's Python assignments are made."""
    if traced := traces.find(arguments):
        for assign, content in traced.guards.assignments:
            assign(content)
        return traced
    size = current_workers().size if options.defers_gradients else 1
    run_body = functools.partial(trace, function, arguments, options.in_this_process(), size)
    new = traces.trace(arguments, run_body)
    arguments.note_use_of_metadata()
    return traces.add(arguments, new)


def warn_once_if_unsplit(
    function: Callable[..., Any], arguments: Arguments, recording: Recording, workers: Workers
) -> None:
    if recording.unsplit and workers.group.size > 1 and not arguments.usage.has_warned:
        arguments.usage.has_warned = True
        name = getattr(function, "__name__", "a step")
        warn_unsplit(name, workers.group, recording.unsplit, arguments.objects, stacklevel=6)


def run_step(step: Step, feeds: Mapping[str, Feed], count: int | None = None) -> list[Array]:
    """Static programs join here."""
    if signals.before_step:
        signals.before_step(step)
    with one_step_at_a_time:
        workers = current_workers(count)
        if workers.size > 1 and workers.device is HOST:  # a GPU compiles each plan anew
            step = balanced(step, feeds, workers.size)
        if not (_checks_nan or timeline.active):
            results = execute(workers, step, feeds)
        else:
            with timed_step(workers.group, waits=_is_launched()):
                checked = functools.partial(nans.run_checked, execute) if _checks_nan else execute
                results = checked(workers, step, feeds)
        page.words[STEPS] += 1
        return results


def execute(workers: Workers, step: Step, feeds: Mapping[str, Feed]) -> list[Array]:
    """One worker's part in a step. Binding may allocate shared memory, so agreeing comes first."""
    executable, claim = compiled(workers, step)
    updates = 0
    if executable.host:
        drop_copies_for_fork()
        updates = executable.host.updates
    try:
        with workers.running():
            is_new = executable.binding is None and not needs_nothing_new(executable)
            # Before a plan first points into shared state, workers check that theirs is the same.
            is_unsure = is_new and executable.host is not None
            doubts = is_new and may_not_fit(step, executable, workers.group)
            own, is_stale = workers.agree(step, feeds, is_unsure or doubts or claim.is_stale())
            if is_stale:
                require_room(step, executable, workers.group, doubts)
                state_store.reshard(workers, claim.layouts)
            link = timed_calls if timeline.active else None
            return run(executable.binding or bind(executable, link), own)
    except MixedBackendsError as cause:
        workers.use_array_kernels(cause)
        results = None
    except (recovery.LostWorkerError, PoolLostError) as error:
        results = salvage(error, workers, step, executable, updates)
    return execute(current_workers(workers.size), step, feeds) if results is None else results


def compiled(workers: Workers, step: Step) -> tuple[Executable, Claim]:
    found = workers.compiled.get(step)
    if found is None:
        plan = compile_step(workers.step_to_compile(step), workers.group, workers.device)
        splits, stays_sharded = plan.sharded_state, step.options.shards_weights
        claim = workers.claims.get(plan.template or step) or state_store.claim(
            workers, step.state, splits, plan.assignment, stays_sharded, plan.shared_state
        )
        workers.claims[plan.template or step] = claim
        found = workers.compiled[step] = workers.executable(plan, claim), claim
    return found


def current_workers(count: int | None = None) -> Workers:
    """`count` takes the place of CPU_NUM. A launcher overrides both, and so does a GPU."""
    device = current_device()
    if _is_launched() or device is not HOST or (size := count or cores.cpu_num() or 1) == 1:
        return survivor() if recovery.is_alone else launched_workers(device)
    pool = _pools.get(size)
    if pool is None or not pool.is_open or pool.owner != os.getpid():
        pool = _pools[size] = LocalPool(size)
    return pool


def _sum_terms(terms: Tensor) -> Storage:
    """Its step is kept with the terms, and holds only their storage."""
    options, steps = Options.of().in_this_process(), vars(terms).setdefault("_summing_steps", {})
    if options not in steps:
        with mode.using(recorder=(tracer := Tracer())):
            tracer.fetch(terms.sum(0))
        steps[options] = Step.of(tracer.program, tracer.state, {}, options)
    with one_step_at_a_time:  # not `run_step`, before which a signal may save a checkpoint
        return Storage(execute(current_workers(), steps[options], {})[0])


DeferredGradient.take_sum = _sum_terms


def shard_by_rows(storages: Iterable[Storage]) -> None:
    """Lay rank 0's values out as a step with `shard_parameters` would. All ranks must call this."""
    workers = current_workers()
    assignment = Options.of().in_this_process().assignment(workers.group)
    layouts = {
        x: Layout(workers, assignment.split(x.shape[0]), assignment.own_shards, stays_sharded=True)
        for x in storages
    }
    state_store.reshard(workers, layouts)


def explain_step(step: Step, count: int | None = None) -> str:
    """What the step sends between workers, and the memory that it needs."""
    plan = compiled(current_workers(count), step)[0].plan
    return f"{plan.report}\n{Needs.of(step, plan)}"


def serve_pool() -> None:
    """The whole life of a worker of CPU_NUM's pool."""
    worker = PoolWorker(connect("shm"))
    with contextlib.suppress(CollectiveError):  # the script has ended
        while True:
            with contextlib.suppress(*JOINT_ERRORS):  # the script reports it
                execute(worker, worker.next_step(), {})
