"""CPU_NUM: the script runs once, as rank 0, and helper processes take the other shards."""

import atexit
import contextlib
import itertools
import os
import struct
import subprocess
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import threadpoolctl

import collectives
from collectives import CollectiveError, Communicator, environment
from collectives.board import Board, create_board
from collectives.shm import ShmCommunicator
from dpt.ir.op import DType
from dpt.ir.structural import FEED
from dpt.ops.checks import DataError
from dpt.runtime.feeds import Feed
from dpt.runtime.step import Step
from dpt.runtime.team import Team
from dpt.runtime.workspace import Workspace
from dpt.tensor.storage import ALIGNMENT, Storage
from launch import cores

_ORDER = struct.Struct("q?")


@dataclass
class _News:
    """What the helpers have yet to be told."""

    step: Step | None = None
    """A step that is new to them, without its state."""
    state: dict[str, tuple[int, tuple[int, ...], DType]] = field(default_factory=dict)
    """The number, shape and type of each piece of that step's state."""
    forgotten: list[int] = field(default_factory=list)
    """Steps that will not be run again."""


class _Inbox:
    """Where the script leaves a step's feeds for its helpers."""

    def __init__(self, step: Step, workspace: Workspace) -> None:
        self._values = {feed.attrs["name"]: feed.output for feed in step.program.of(FEED)}
        self._workspace = workspace
        self._arrays: dict[str, np.ndarray] | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        if self._arrays is None:
            sizes = [-(-x.nbytes // ALIGNMENT) * ALIGNMENT for x in self._values.values()]
            memory = self._workspace.reserve(sum(sizes), self)[0]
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

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._inboxes = Workspace(comm._allocate_shared)

    def _take_part(self, step: Step, inbox: _Inbox, feeds: Mapping[str, Feed]) -> list[np.ndarray]:
        plan, arrays = self.plan(step), inbox.arrays()
        if self.comm.rank == 0:
            for name, array in arrays.items():
                array[...] = feeds[name]
        changed = self.comm._meet("a step", b"\1" if self._has_changed(step) else b"\0")
        if b"\1" in changed:
            self._share_state(step)
        plan.load(feeds if self.comm.rank == 0 else arrays)
        return plan.run()


class HelpedTeam(_Member):
    """The script's side."""

    def __init__(self, size: int) -> None:
        self.owner = os.getpid()
        self.is_open = True
        self._board = create_board(size)
        self._threads = cores.threads_per_worker(size)
        self._helpers = [self._start_helper(rank, size) for rank in range(1, size)]
        atexit.register(self.close)
        super().__init__(ShmCommunicator(self._board.address, 0, size))
        self._blas = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        self._numbers = itertools.count()
        self._steps: weakref.WeakKeyDictionary[Step, tuple[int, _Inbox]]
        self._steps = weakref.WeakKeyDictionary()
        self._storages: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self._forgotten: list[int] = []

    def _start_helper(self, rank: int, size: int) -> subprocess.Popen[bytes]:
        variables = {
            **os.environ,
            **cores.thread_variables(self._threads),
            **environment.shm_variables(self._board.address, rank, size),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONWARNINGS": "ignore",  # the script has given any warning already
        }
        helper = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the script
        )
        Board(self._board.address, size).register(rank, helper.pid)
        return helper

    def run(self, step: Step, feeds: Mapping[str, Feed]) -> list[np.ndarray]:
        try:
            with self._share_of_cores():
                return self._take_part(step, self._order(step), feeds)
        except DataError:
            raise  # all workers raised it at the same point, so they are still in step
        except CollectiveError as error:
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
            state = {
                name: (self._storages.setdefault(s, next(self._numbers)), s.shape, s.dtype)
                for name, s in step.state.items()
            }
            news = _News(replace(step, state={}), state)
        if self._forgotten:
            news = news or _News()
            news.forgotten = [self._forgotten.pop() for _ in range(len(self._forgotten))]
        number, inbox = self._steps[step]
        self.comm._meet("an order", _ORDER.pack(number, news is not None))
        if news:
            self.comm.broadcast_object(news)
        return inbox

    @contextlib.contextmanager
    def _share_of_cores(self) -> Iterator[None]:
        """Only during a step: between steps the script may use every core."""
        before = [(blas, blas.get_num_threads()) for blas in self._blas if self._threads]
        for blas, _ in before:
            blas.set_num_threads(self._threads)
        try:
            yield
        finally:
            for blas, threads in before:
                blas.set_num_threads(threads)

    def close(self) -> None:
        if self.is_open and os.getpid() == self.owner:
            self.is_open = False
            atexit.unregister(self.close)
            for helper in self._helpers:
                helper.kill()
                helper.wait()
            self._board.close()


class _Helper(_Member):
    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._steps: dict[int, tuple[Step, _Inbox]] = {}
        self._storages: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()

    def obey(self) -> None:
        number, has_news = _ORDER.unpack(self.comm._meet("an order", bytes(_ORDER.size))[0])
        if has_news:
            self._learn(number, self.comm.broadcast_object(_News()))
        with contextlib.suppress(DataError):  # the script reports it
            self._take_part(*self._steps[number], {})

    def _learn(self, number: int, news: _News) -> None:
        if step := news.step:
            for name, (key, shape, dtype) in news.state.items():
                blank = Storage(np.broadcast_to(np.zeros((), dtype), shape))
                step.state[name] = self._storages.setdefault(key, blank)
            self._steps[number] = step, _Inbox(step, self._inboxes)
        for forgotten in news.forgotten:
            del self._steps[forgotten]


def serve() -> None:
    helper = _Helper(collectives.init("shm"))
    with contextlib.suppress(CollectiveError):  # the script has ended
        while True:
            helper.obey()
