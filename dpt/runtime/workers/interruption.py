"""What becomes of a step whose workers lost one of their number."""

import os
import sys

from collectives import environment
from collectives.health import recovery
from collectives.health.status_page import EARLIER_STEPS, FOLDER, STEPS, page
from dpt.compiler.schedule import is_joint
from dpt.ir.structural import LOAD
from dpt.runtime.execution.binding import Executable
from dpt.runtime.execution.plan import Plan
from dpt.runtime.state import state_store
from dpt.runtime.step import Step
from dpt.runtime.workers import signals
from dpt.runtime.workers.group import Workers
from dpt.runtime.workers.pool import PoolLostError
from dpt.runtime.workers.rerun import can_rerun, rerun
from dpt.runtime.workers.survivor import LOST_SHARD, drop_lost_shards
from dpt.tensor.device import Array

_TORN = "the failure came in the middle of an update"


def salvage(
    error: Exception, workers: Workers, step: Step, executable: Executable, earlier_updates: int
) -> list[Array] | None:
    """The step's results if it had taken effect, or None if it is to be run again.

    Otherwise the job falls back to its last checkpoint, and this does not return.
    """
    is_pool, host = isinstance(error, PoolLostError), executable.host
    restarts = environment.restart_count()
    if is_pool and restarts >= environment.max_restarts():
        raise error
    results, obstacle = None, ""
    if host and host.torn_update():
        obstacle = _TORN
    elif host and executable.binding and host.finished_updates > earlier_updates:
        results = executable.binding.fetch()
    elif not drop_lost_shards(step, workers):
        obstacle = LOST_SHARD
    elif _writes_before_a_collective(executable.plan):
        obstacle = _TORN
    if isinstance(error, PoolLostError):
        if state_store.sharded_among(workers):  # a later step would miss them
            obstacle = obstacle or LOST_SHARD
        _restart(error, obstacle, restarts + 1)
    elif obstacle:
        recovery.give_up(obstacle)
    return results


def _writes_before_a_collective(plan: Plan) -> bool:
    """As when a step gathers rows that it computed from its new weights."""
    has_written = False
    for operation in plan.program:
        if has_written and is_joint(operation):
            return True
        if operation.op is not LOAD:
            has_written |= not plan.memory.state.keys().isdisjoint(operation.outputs)
    return False


def _restart(error: PoolLostError, obstacle: str, count: int) -> None:
    """The pool, or with an `obstacle` the script, if that has shown that it can resume."""
    words, restart = page.words, f"restart {count} of {environment.max_restarts()}"
    # A new start would forget that the script has been told to end.
    if obstacle and (signals.is_told_to_end() or not (words[FOLDER] and can_rerun())):
        raise error
    os.environ[environment.RESTART_COUNT] = str(count)
    sequel = "A new pool takes over"
    if obstacle:
        sequel = f"Falling back to the last checkpoint, since {obstacle}"
    print(f"dpt: {error.cause} {sequel} ({restart}).", file=sys.stderr, flush=True)
    if obstacle:
        if recovery.before_giving_up:
            recovery.before_giving_up()
        rerun(environment.progress_variable(words[FOLDER], words[EARLIER_STEPS] + words[STEPS]))
