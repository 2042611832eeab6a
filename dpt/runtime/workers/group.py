"""A group of workers, as one of them sees it."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import replace

from collectives.group import ProcessGroup, Tag
from collectives.health import recovery
from collectives.world import connect
from dpt.backends.base import Backend
from dpt.runtime.execution.binding import Executable, scratch_of
from dpt.runtime.execution.plan import Plan, PlanTemplate
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed
from dpt.runtime.shared_state import Host
from dpt.runtime.state import Claim
from dpt.runtime.step import Step
from dpt.runtime.workers.agreement import MixedBackendsError, agree_on_step
from dpt.tensor.device import HOST, Device
from dpt.tensor.storage import Storage


class Workers:
    """Workers that each run the whole script, as under a launcher. There may be only one."""

    def __init__(self, group: ProcessGroup, device: Device = HOST) -> None:
        self.group, self.device = group, device
        self.size = group.size
        """Of the job whose steps they run."""
        self.host = Host(group)
        self._own_buckets = Workspace(device)
        self._shared_buckets = Workspace(HOST, group.allocate_shared)
        self._common_memory = Workspace(HOST, self.host.allocate)
        self.compiled: weakref.WeakKeyDictionary[Step, tuple[Executable, Claim]]
        self.compiled = weakref.WeakKeyDictionary()
        self.claims: weakref.WeakKeyDictionary[Step | PlanTemplate, Claim]
        self.claims = weakref.WeakKeyDictionary()
        """The plans of one template share theirs."""
        self._agreed: weakref.WeakSet[Step] = weakref.WeakSet()
        self._can_all_compile = True

    def step_to_compile(self, step: Step) -> Step:
        if self._can_all_compile:
            return step
        return replace(step, options=replace(step.options, is_compiled=False))

    def use_array_kernels(self, cause: MixedBackendsError) -> None:
        """From now on. All must call this."""
        self._can_all_compile = False
        self.compiled.clear()
        if self.group.rank == 0:
            warnings.warn(
                f"{cause}, so all workers run steps on NumPy alone, with the same results but more "
                "slowly. Install a C compiler on its host, or name one in CC.",
                RuntimeWarning,
                stacklevel=1,
            )

    def executable(self, plan: Plan, claim: Claim) -> Executable:
        buckets = self._shared_buckets if plan.buckets.are_shared else self._own_buckets
        if not plan.shared_state:
            return Executable(plan, claim.local, buckets)
        return Executable(plan, claim.local, buckets, self.host, self._common_memory)

    def unbind_shared_state(self) -> None:
        """Some of it is about to move."""
        self._common_memory.evict_all()

    def unbind_all(self) -> None:
        """Have the plans on this device let go of the buffers of their state."""
        scratch_of(self.device).evict_all()

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds all of a step that involves the other workers."""
        return recovery.handled

    def agree(
        self, step: Step, feeds: Mapping[str, Feed], is_stale: bool
    ) -> tuple[Mapping[str, Feed], bool]:
        """Open a step. Returns this worker's feeds, and whether any worker's state is stale."""
        if self.group.size > 1:
            used, is_new = {name: feeds[name] for name in step.feed_names}, step not in self._agreed
            is_tuned = type(self.compiled[step][0].plan.backend) is not Backend
            is_stale = agree_on_step(self.group, Tag.STEP, step, used, is_new, is_stale, is_tuned)
            if is_new:
                self._agreed.add(step)
        return feeds, is_stale

    def request_gather(self, storage: Storage, rows: slice | None = None) -> None:
        """Have the others join in a gather of state. Those that run the script come unasked."""

    def request_join(self, storage: Storage) -> None:
        """Likewise, for a gather that leaves the state sharded."""


@functools.cache
def launched_workers(device: Device) -> Workers:
    """Without a launcher, this process alone."""
    return Workers(connect(), device)
