"""The hosts that a job may run on, which are asked again when it restarts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..control.relay import say
from ..mpiexec import LaunchError
from ..remote import agent_link
from . import allocation, hostlist
from .job_spec import Host


@dataclass(frozen=True)
class Cluster:
    source: Path | str
    """The host file, or the text of --hosts."""
    count: str | None
    """The text of -n."""
    device: str
    paths: Sequence[str]
    """What every host must have."""
    min_workers: int | None
    """With this, hosts that do not answer are left out."""

    def slots(self) -> hostlist.Slots:
        if isinstance(self.source, Path):
            return hostlist.read_hostfile(self.source)
        return hostlist.parse_hosts(self.source)

    def allocate(
        self,
        first: str = "",
        suspects: Collection[str] = (),
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> list[Host]:
        """Rank 0 stays on `first` if it can. `suspects` were just lost, and get little time."""
        slots = self.slots()
        allocation.require_slots(slots, self.count)
        needs_gpus = allocation.needs_gpus(self.device, self.count)
        request = {"paths": self.paths, "needs_gpus": needs_gpus}
        names = sorted(slots, key=lambda name: name.lower() != first.lower())
        found, faults = agent_link.survey(names, request, suspects, is_cancelled)
        if faults and not (self.min_workers and found):
            raise LaunchError("\n".join([*faults, agent_link.ADVICE]))
        for fault in faults:
            say(f"left out: {fault}")
        hosts = allocation.allocate(found, slots, self.count, self.device)
        if (workers := sum(host.workers for host in hosts)) < (self.min_workers or 0):
            raise LaunchError(
                f"--min-workers is {self.min_workers}, but the hosts that answer have room for "
                f"{workers}."
            )
        return hosts
