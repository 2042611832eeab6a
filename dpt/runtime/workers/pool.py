"""CPU_NUM: the script runs once, as rank 0, and helper processes take the other shards."""

import atexit
import contextlib
import itertools
import os
import signal
import struct
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from collectives import CollectiveError, environment
from collectives.group import ProcessGroup, Tag
from collectives.handshake import DepartureError
from collectives.shm.control_block import ControlBlock
from collectives.shm.group import ShmGroup
from collectives.world import connect
from dpt.compiler.memory import padded_bytes
from dpt.ir.op import DType
from dpt.ir.placement import Sharded
from dpt.ir.structural import FEED
from dpt.ops.checks import DataError
from dpt.runtime.execution.threads import blas_threads
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed
from dpt.runtime.step import Step
from dpt.runtime.workers.group import Team
from dpt.tensor.storage import Storage
from launch import cores

_ORDER = struct.Struct("q?")
_FOR_THE_SCRIPT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class _News:
    """What the helpers have yet to be told."""

    step: Step | None = None
    """A step that is new to them, without its state."""
    state: dict[str, tuple[int, tuple[int, ...], DType]] = field(default_factory=dict)
    """The number, shape and type of each piece of that step's state."""
    forgotten: list[int] = field(default_factory=list)
    """Steps and state that the script has dropped."""


class _Inbox:
    """Where the script leaves a step's feeds for its helpers."""

    def __init__(self, step: Step, workspace: Workspace) -> None:
        feeds = step.program.of(FEED)
        self._values = {x.attrs["name"]: x.output for x in feeds if "part" not in x.attrs}
        self.ragged = [name for name in step.feed_names if name not in self._values]
        """These have no fixed size, so they are sent and not left here."""
        self._workspace = workspace
        self._arrays: dict[str, np.ndarray] | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        if self._arrays is None:
            sizes = [padded_bytes(x) for x in self._values.values()]
            memory = self._workspace.reserve(sum(sizes), self)
            offsets = itertools.accumulate(sizes, initial=0)
            self._arrays = {
                name: np.ndarray(value.sizes, value.dtype, memory, offset)
                for (name, value), offset in zip(self._values.items(), offsets, strict=False)
            }
        return self._arrays

    def evict(self) -> None:
        self._arrays = None


class _Member(Team):
    """What the script and its helpers do alike."""

    def __init__(self, comm: ProcessGroup) -> None:
        super().__init__(comm)
        self._inboxes = Workspace(self.device, comm)

    def _take_part(self, step: Step, inbox: _Inbox, feeds: Mapping[str, Feed]) -> list[np.ndarray]:
        plan, arrays = self.plan(step), inbox.arrays()
        if self.comm.rank == 0:
            for name, array in arrays.items():
                array[...] = feeds[name]
        if inbox.ragged:
            ragged: dict[str, Any] = {name: feeds.get(name) for name in inbox.ragged}
            arrays = arrays | self.comm.broadcast_object(ragged)
        changed = self.comm.handshake(Tag.STEP, b"\1" if self._has_changed(step) else b"\0")
        if b"\1" in changed:
            self.share(step.state, plan)
        plan.load(feeds if self.comm.rank == 0 else arrays)
        return plan.run()


class HelpedTeam(_Member):
    """The script's side."""

    def __init__(self, size: int) -> None:
        self.owner = os.getpid()
        self.is_open = True
        self._block = ControlBlock(size)
        self._threads = cores.threads_per_worker(size)
        self._helpers = [self._start_helper(rank, size) for rank in range(1, size)]
        atexit.register(self.close)
        super().__init__(ShmGroup(self._block.address, 0, size))
        self._numbers = itertools.count()
        self._steps: weakref.WeakKeyDictionary[Step, tuple[int, _Inbox]]
        self._steps = weakref.WeakKeyDictionary()
        self._storages: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self._forgotten: list[int] = []

    def _start_helper(self, rank: int, size: int) -> subprocess.Popen[bytes]:
        variables = {
            **os.environ,
            **cores.thread_variables(self._threads),
            **environment.shm_variables(self._block.address, rank, size),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONWARNINGS": "ignore",  # the script has given any warning already
        }
        # A scheduler signals every process, and the script may need its helpers in order to save.
        # They inherit this mask, and end when the script does.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_SCRIPT)
        try:
            helper = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._block.register(rank, helper.pid)
        return helper

    def run(self, step: Step, feeds: Mapping[str, Feed]) -> list[np.ndarray]:
        marks = self._prepared(step)[1]  # first, so that a step that cannot be planned is not sent
        for storage, mark in zip(step.state.values(), marks, strict=True):
            if storage.collect and storage.agreed_by != mark:
                storage.read()
        try:
            with blas_threads(self._threads):  # between steps the script may use every core
                return self._take_part(step, self._order(step), feeds)
        except DataError:
            raise  # all workers raised it at the same point, so they are still in step
        except DepartureError as error:
            statuses = ", ".join(str(helper.poll()) for helper in self._helpers if helper.poll())
            self.close()
            raise RuntimeError(
                f"A helper process ended with status {statuses}. The next step starts new helpers."
            ) from error
        except BaseException:
            self.close()
            raise

    def _order(self, step: Step) -> _Inbox:
        news = None
        if step not in self._steps:
            number = next(self._numbers)
            self._steps[step] = number, _Inbox(step, self._inboxes)
            weakref.finalize(step, self._forgotten.append, number)
            for storage in step.state.values():
                if storage not in self._storages:
                    self._storages[storage] = next(self._numbers)
                    weakref.finalize(storage, self._forgotten.append, self._storages[storage])
            state = {name: (self._storages[s], s.shape, s.dtype) for name, s in step.state.items()}
            news = _News(replace(step, state={}), state)
        if self._forgotten:
            news = news or _News()
            news.forgotten = [self._forgotten.pop() for _ in range(len(self._forgotten))]
        number, inbox = self._steps[step]
        self.comm.handshake(Tag.POOL_COMMAND, _ORDER.pack(number, news is not None))
        if news:
            self.comm.broadcast_object(news)
        return inbox

    def _collector(
        self, storage: Storage, parts: list[np.ndarray], placement: Sharded
    ) -> Callable[[], np.ndarray]:
        gather, number = super()._collector(storage, parts, placement), self._storages[storage]

        def collect() -> np.ndarray:
            if not self.is_open:
                raise RuntimeError(
                    "Helper processes held part of the optimizer's state (ReduceStrategy.Reduce), "
                    "and have ended. Create the optimizer again."
                )
            self.comm.handshake(Tag.POOL_COMMAND, _ORDER.pack(number, False))
            return gather()

        return collect

    def close(self) -> None:
        if self.is_open and os.getpid() == self.owner:
            self.is_open = False
            atexit.unregister(self.close)
            for helper in self._helpers:
                helper.kill()
                helper.wait()
            self._block.close()


class _Helper(_Member):
    def __init__(self, comm: ProcessGroup) -> None:
        super().__init__(comm)
        self._steps: dict[int, tuple[Step, _Inbox]] = {}
        self._storages: dict[int, Storage] = {}

    def obey(self) -> None:
        """An order names a step to run, or scattered state to hand back."""
        number, has_news = _ORDER.unpack(
            self.comm.handshake(Tag.POOL_COMMAND, bytes(_ORDER.size))[0]
        )
        if has_news:
            self._learn(number, self.comm.broadcast_object(_News()))
        if number in self._storages:
            self._storages[number].read()
            return
        with contextlib.suppress(DataError):  # the script reports it
            self._take_part(*self._steps[number], {})

    def _learn(self, number: int, news: _News) -> None:
        if step := news.step:
            for name, (key, shape, dtype) in news.state.items():
                step.state[name] = self._storages.setdefault(key, Storage.blank(shape, dtype))
            self._steps[number] = step, _Inbox(step, self._inboxes)
        for forgotten in news.forgotten:
            self._steps.pop(forgotten, None)
            self._storages.pop(forgotten, None)


def serve() -> None:
    comm = connect("shm")
    assert isinstance(comm, ShmGroup)
    comm.allow_idling()  # the script may do as it likes between steps
    helper = _Helper(comm)
    with contextlib.suppress(CollectiveError):  # the script has ended
        while True:
            helper.obey()
