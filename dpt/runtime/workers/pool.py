"""CPU_NUM's local pool: the script runs once, as rank 0, and sends its steps to workers."""

import atexit
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from collectives import cores, environment
from collectives.group import ProcessGroup, Tag
from collectives.handshake import DepartureError, SharedMemoryError, StallError
from collectives.shm.control_block import ControlBlock
from collectives.shm.group import ShmGroup
from dpt.compiler.memory import padded_bytes
from dpt.ir.op import DType
from dpt.ir.program import Program
from dpt.ir.structural import FEED
from dpt.ops.checks import DataError
from dpt.runtime.execution.needs import StepTooLargeError
from dpt.runtime.execution.threads import blas_threads
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed
from dpt.runtime.state import state_store
from dpt.runtime.step import Family, Step
from dpt.runtime.workers import signals
from dpt.runtime.workers.group import Workers
from dpt.tensor.device import HOST
from dpt.tensor.storage import Storage

_CALL = -1
"""As a command, in place of the number of a step to run: a call of a worker's method follows."""
_SERVE = "from dpt.runtime.driver import serve_pool; serve_pool()"
_FOR_THE_SCRIPT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


JOINT_ERRORS = (DataError, SharedMemoryError, StepTooLargeError)
"""All workers raise these at the same point, so they are still in step."""


class PoolLostError(RuntimeError):
    """The pool has been closed in the middle of a step, since a worker ended or stalled."""

    def __init__(self, cause: str, sequel: str = "") -> None:
        super().__init__(f"{cause} {sequel}".strip())
        self.cause = cause


class _PoolMember(Workers):
    """The script or a worker. All run the script's step on its feeds, so nothing is compared."""

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__(group)
        self._feed_memory = Workspace(HOST, group.allocate_shared)
        self._feeds: weakref.WeakKeyDictionary[Step, dict[str, Any]] = weakref.WeakKeyDictionary()

    def agree(
        self, step: Step, feeds: Mapping[str, Feed], is_stale: bool
    ) -> tuple[Mapping[str, Feed], bool]:
        if (arrays := self._feeds.get(step)) is None:
            arrays = self._share_feeds(step)
        if is_script := self.group.rank == 0:
            for name, array in arrays.items():
                array[...] = feeds[name]
        if len(arrays) < len(step.feed_names):  # ragged feeds have no fixed size, so they are sent
            ragged = {name: feeds.get(name) for name in step.feed_names if name not in arrays}
            arrays = arrays | self.group.broadcast_object(ragged)
        notes = self.group.handshake(Tag.STEP, b"\1" if is_stale else b"\0")
        return feeds if is_script else arrays, b"\1" in notes

    def _share_feeds(self, step: Step) -> dict[str, Any]:
        """The shared memory in which the script leaves this step's feeds."""
        values = {x.attrs["name"]: x.output for x in step.frame.of(FEED) if "part" not in x.attrs}
        offsets = list(itertools.accumulate(map(padded_bytes, values.values()), initial=0))
        memory = self._feed_memory.reserve(offsets.pop(), self)
        self._feeds[step] = {
            name: np.ndarray(value.sizes, value.dtype, memory, offset)
            for (name, value), offset in zip(values.items(), offsets, strict=True)
        }
        return self._feeds[step]

    def evict(self) -> None:
        self._feeds.clear()


class LocalPool(_PoolMember):
    """The script's side of the pool. Workers know steps and state by number."""

    def __init__(self, size: int) -> None:
        self.owner, self.is_open = os.getpid(), True
        self._block, self._threads = ControlBlock(size), cores.threads_per_worker(size)
        self.processes = [self._start(rank, size) for rank in range(1, size)]
        atexit.register(self.close)
        signals.helpers.update(self.processes)
        super().__init__(ShmGroup(self._block.address, 0, size))
        self._counter = itertools.count()
        self._numbers: weakref.WeakKeyDictionary[Step | Family | Storage, int]
        self._numbers = weakref.WeakKeyDictionary()
        self._dropped: list[int] = []

    def _start(self, rank: int, size: int) -> subprocess.Popen[bytes]:
        variables = {
            **os.environ,
            **cores.thread_variables(self._threads),
            **environment.shm_variables(self._block.address, rank, size),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONWARNINGS": "ignore",  # the script has given any warning already
        }
        # A scheduler signals every process, and the script may need its pool in order to save.
        # Workers inherit this mask, and end when the script does.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_SCRIPT)
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._block.register(rank, process.pid)
        return process

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with blas_threads(self._threads):  # between steps the script may use every core
                yield
        except JOINT_ERRORS:
            raise
        except (DepartureError, StallError) as error:
            statuses = ", ".join(str(x.poll()) for x in self.processes if x.poll())
            self.close()
            is_stalled = isinstance(error, StallError)
            if is_stalled and not environment.max_restarts():
                raise
            sequel = (
                "It was updating its share of the weights, so load them and the optimizer's state."
                if self.host.torn_update()
                else "The next step starts a new pool."
            )
            cause = f"{error}\n" if is_stalled else f"A pool worker ended with status {statuses}."
            raise PoolLostError(cause, sequel) from error
        except BaseException:
            self.close()
            raise

    def agree(
        self, step: Step, feeds: Mapping[str, Feed], is_stale: bool
    ) -> tuple[Mapping[str, Feed], bool]:
        while self._dropped:
            self._call(PoolWorker.drop, self._dropped.pop())
        if step not in self._numbers:
            self._send(step)
        self.group.gather_counts(Tag.POOL_COMMAND, self._number(step))
        return super().agree(step, feeds, is_stale)

    def _send(self, step: Step) -> None:
        """Of a family's member, only the sizes are new."""
        state = {name: (self._number(x), x.shape, x.dtype) for name, x in step.state.items()}
        if not step.member:
            self._call(PoolWorker.add_step, self._number(step), replace(step, state={}), state)
            return
        family, sizes, _ = step.member
        if family not in self._numbers:
            self._call(PoolWorker.add_family, self._number(family), family)
        bare, member = replace(step, program=Program(), state={}), (self._number(family), sizes)
        self._call(PoolWorker.add_step, self._number(step), bare, state, member)

    def request_gather(self, storage: Storage, rows: slice | None = None) -> None:
        if not self.is_open and rows:
            raise RuntimeError(
                "The pool's workers held part of the weights (shard_parameters), and have ended. "
                "Build the model and its optimizer again, and restore them from a checkpoint."
            )
        if not self.is_open:
            raise RuntimeError(
                "The pool's workers held part of the optimizer's state (ReduceStrategy.Reduce), "
                "and have ended. Create the optimizer again."
            )
        self._call(PoolWorker.gather, self._number(storage), rows)

    def request_join(self, storage: Storage) -> None:
        if not self.is_open:
            self.request_gather(storage)  # which says what was lost
        self._call(PoolWorker.join, self._number(storage))

    def _number(self, item: Step | Family | Storage) -> int:
        number = self._numbers.get(item)
        if number is None:
            number = self._numbers[item] = next(self._counter)
            weakref.finalize(item, self._dropped.append, number)
        return number

    def _call(self, method: Callable[..., None], *arguments: object) -> None:
        """Have every worker call this method of its own."""
        self.group.gather_counts(Tag.POOL_COMMAND, _CALL)
        self.group.broadcast_object((method, arguments))

    def close(self) -> None:
        if self.is_open and os.getpid() == self.owner:
            self.is_open = False
            atexit.unregister(self.close)
            for process in self.processes:
                process.kill()
                process.wait()
            self._block.close()


class PoolWorker(_PoolMember):
    """A worker's side of the pool."""

    def __init__(self, group: ProcessGroup) -> None:
        assert isinstance(group, ShmGroup)
        group.allow_idling()  # the script may do as it likes between steps
        super().__init__(group)
        self._known: dict[int, Any] = {}
        """Steps, their families and state, by number."""

    def next_step(self) -> Step:
        while (number := self.group.gather_counts(Tag.POOL_COMMAND, 0)[0]) == _CALL:
            method, arguments = self.group.broadcast_object(tuple[Any, ...]())
            method(self, *arguments)
        return self._known[number]

    def add_family(self, number: int, family: Family) -> None:
        self._known[number] = family

    def add_step(
        self,
        number: int,
        step: Step,
        state: dict[str, tuple[int, Any, DType]],
        member: tuple[int, tuple[int, ...]] | None = None,
    ) -> None:
        """The step comes without its state, of which `state` has numbers, shapes and types.

        With `member`, a family's number and some sizes, it comes without its program too.
        """
        for name, (key, shape, dtype) in state.items():
            if key not in self._known:
                self._known[key] = Storage.blank(shape, dtype)
            step.state[name] = self._known[key]
        self._known[number] = self._known[member[0]].member(member[1], step) if member else step

    def gather(self, number: int, rows: slice | None) -> None:
        if rows:
            self._known[number].rows(rows)
        else:
            self._known[number].gathered()

    def join(self, number: int) -> None:
        state_store.joined(self._known[number])

    def drop(self, number: int) -> None:
        del self._known[number]
