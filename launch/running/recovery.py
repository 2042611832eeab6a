"""The launcher's side of recovery: it has one survivor finish the iteration and save."""

import signal
import time

from collectives.health.status_page import Order, Stage, pack_order

from ..control.server import ControlServer
from ..planning.job_spec import JobSpec

_STALLED_SECONDS = 1.0


class Recovery:
    """Halts the survivors, and tries them in order of rank, since rank 0 knows the run best."""

    def __init__(self, spec: JobSpec, server: ControlServer, is_stalled: bool) -> None:
        self.outcome = ""
        """What to tell the user. It stays empty if no survivor was left to try."""
        self._server, self._hosts = server, spec.hosts_by_rank()
        self._grace_seconds = spec.grace_seconds
        self._deadline = time.monotonic() + spec.grace_seconds
        # Survivors may be in the middle of long work. After a stall, those that are late are stuck.
        patience = _STALLED_SECONDS if is_stalled else spec.grace_seconds / 2
        self._halt_by = time.monotonic() + patience
        self._finisher: int | None = None
        self._killed: set[int] = set()
        self._survivors = server.running()
        for rank in self._survivors:
            server.write_page(rank, pack_order(Order.HALT))

    def advance(self) -> bool:
        """Act on the survivors' latest reports. Returns whether there is more to wait for."""
        if self._finisher is not None and not self._follow(self._finisher):
            return False
        if self._finisher is None and not self._choose():
            return False
        if time.monotonic() > self._deadline:
            self._fail(f"the grace period of {self._grace_seconds:g} s ran out")
            return False
        return True

    def end(self) -> None:
        """Those that have halted run nothing more, and would not answer SIGTERM."""
        for rank in self._server.running():
            if self._server.pages[rank].stage in (Stage.HALTED, Stage.UNABLE):
                self._kill(rank)

    def _choose(self) -> bool:
        """Returns whether any survivor may yet save."""
        server = self._server
        pages = {x: server.pages[x] for x in server.running() if x not in self._killed}
        halted = [rank for rank, page in pages.items() if page.stage == Stage.HALTED]
        # A page that does not show the order is from before it.
        is_awaited = any(x.stage == Stage.PREPARED or not x.order for x in pages.values())
        if not (halted or is_awaited or self.outcome):
            self._note_crashes()
        if not halted or (is_awaited and time.monotonic() < self._halt_by):
            return is_awaited
        for rank in pages.keys() - halted:
            self._kill(rank)
        # Until it has gone, a process might write to the state that its host's workers share.
        ending = self._killed.intersection(server.running())
        if all(self._hosts[rank] != self._hosts[halted[0]] for rank in ending):
            self._finisher = halted[0]
            server.write_page(halted[0], pack_order(Order.FINISH, server.pages[0].digest))
        return True

    def _follow(self, rank: int) -> bool:
        """Returns False once no other survivor could do better."""
        server, page = self._server, self._server.pages[rank]
        if page.stage == Stage.SAVED:
            self.outcome = f"rank {rank} went on alone, and {page.text}"
            return False
        if page.stage == Stage.UNABLE:
            self._fail(f"rank {rank} could not save alone, since {page.text}")
            for other in server.running():  # they have the same state, and the same files
                if self._hosts[other] == self._hosts[rank]:
                    self._kill(other)
        elif rank in server.running():
            return True
        else:
            self._fail(f"rank {rank} went on alone, but ended before it had saved")
        self._finisher = None
        return server.statuses.get(rank) != 0  # or else it has run the script to its end

    def _note_crashes(self) -> None:
        """Survivors that raise, as all do on a fault of the script, speak for themselves."""
        for rank in self._survivors:
            status = self._server.statuses.get(rank, 0)
            if status < 0 and self._server.pages[rank].stage == Stage.PREPARED:
                self._fail(f"rank {rank} was killed too, by signal {-status}")

    def _fail(self, reason: str) -> None:
        self.outcome = f"falling back to the last checkpoint: {reason}"

    def _kill(self, rank: int) -> None:
        if rank not in self._killed:
            self._killed.add(rank)
            self._server.signal(rank, signal.SIGKILL)
