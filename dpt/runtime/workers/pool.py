"""CPU_NUM's local pool: the script runs once, as rank 0, and sends its steps to workers."""

import atexit
import contextlib
import itertools
import os
import signal
import struct
import subprocess
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from collectives import cores, environment
from collectives.group import ProcessGroup, Tag
from collectives.handshake import DepartureError
from collectives.shm.control_block import ControlBlock
from collectives.shm.group import ShmGroup
from dpt.compiler.memory import padded_bytes
from dpt.ir.op import DType
from dpt.ir.structural import FEED
from dpt.ops.checks import DataError
from dpt.runtime.execution.threads import blas_threads
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed
from dpt.runtime.state import PRIVATE, state_store
from dpt.runtime.step import Step
from dpt.runtime.workers.group import Workers
from dpt.tensor.device import HOST
from dpt.tensor.storage import Storage

_COMMAND = struct.Struct("q?")
"""The number of the step to run, and whether a message follows."""
_NO_STEP = -1
_SERVE = "from dpt.runtime.driver import serve_pool; serve_pool()"
_FOR_THE_SCRIPT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class _Message:
    """What the pool has yet to be told. Steps and state go by number."""

    step: Step | None = None
    """A step that is new to it, without its state."""
    state: dict[str, tuple[int, tuple[int, ...], DType]] = field(default_factory=dict)
    """The number, shape and type of each piece of that step's state."""
    to_gather: list[int] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)


class _FeedBuffer:
    """Shared memory in which the script leaves a step's feeds."""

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


class _PoolMember(Workers):
    """The script or a worker. All run the script's step on its feeds, so nothing is compared."""

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__(group)
        self._feed_memory = Workspace(HOST, group)
        self._buffers: weakref.WeakKeyDictionary[Step, _FeedBuffer] = weakref.WeakKeyDictionary()

    def agree(
        self, step: Step, feeds: Mapping[str, Feed], is_stale: bool
    ) -> tuple[Mapping[str, Feed], bool]:
        buffer = self._buffers.get(step)
        if buffer is None:
            buffer = self._buffers[step] = _FeedBuffer(step, self._feed_memory)
        arrays, is_script = buffer.arrays(), self.group.rank == 0
        if is_script:
            for name, array in arrays.items():
                array[...] = feeds[name]
        if buffer.ragged:
            ragged: dict[str, Any] = {name: feeds.get(name) for name in buffer.ragged}
            arrays = arrays | self.group.broadcast_object(ragged)
        notes = self.group.handshake(Tag.STEP, b"\1" if is_stale else b"\0")
        return feeds if is_script else arrays, b"\1" in notes


class LocalPool(_PoolMember):
    """The script's side of the pool."""

    def __init__(self, size: int) -> None:
        self.owner, self.is_open = os.getpid(), True
        self._block, self._threads = ControlBlock(size), cores.threads_per_worker(size)
        self.processes = [self._start(rank, size) for rank in range(1, size)]
        atexit.register(self.close)
        super().__init__(ShmGroup(self._block.address, 0, size))
        self._counter = itertools.count()
        self._numbers: weakref.WeakKeyDictionary[Step | Storage, int] = weakref.WeakKeyDictionary()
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
        except DataError:
            raise  # all workers raised it at the same point, so they are still in step
        except DepartureError as error:
            statuses = ", ".join(str(x.poll()) for x in self.processes if x.poll())
            self.close()
            raise RuntimeError(
                f"A pool worker ended with status {statuses}. The next step starts a new pool."
            ) from error
        except BaseException:
            self.close()
            raise

    def agree(
        self, step: Step, feeds: Mapping[str, Feed], is_stale: bool
    ) -> tuple[Mapping[str, Feed], bool]:
        message = None
        if step not in self._numbers:
            state = {name: (self._number(x), x.shape, x.dtype) for name, x in step.state.items()}
            message = _Message(replace(step, state={}), state)
        self._command(self._number(step), message)
        return super().agree(step, feeds, is_stale)

    def request_gather(self, storages: list[Storage]) -> None:
        if not self.is_open:
            raise RuntimeError(
                "The pool's workers held part of the optimizer's state (ReduceStrategy.Reduce), "
                "and have ended. Create the optimizer again."
            )
        self._command(_NO_STEP, _Message(to_gather=list(map(self._number, storages))))

    def _number(self, item: Step | Storage) -> int:
        number = self._numbers.get(item)
        if number is None:
            number = self._numbers[item] = next(self._counter)
            weakref.finalize(item, self._dropped.append, number)
        return number

    def _command(self, number: int, message: _Message | None) -> None:
        if self._dropped:
            message = message or _Message()
            message.dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        self.group.handshake(Tag.POOL_COMMAND, _COMMAND.pack(number, message is not None))
        if message:
            self.group.broadcast_object(message)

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
        """Steps and state, by number."""

    def next_step(self) -> Step:
        while True:
            command = self.group.handshake(Tag.POOL_COMMAND, bytes(_COMMAND.size))[0]
            number, has_message = _COMMAND.unpack(command)
            if has_message:
                self._receive(number, self.group.broadcast_object(_Message()))
            if number != _NO_STEP:
                return self._known[number]

    def _receive(self, number: int, message: _Message) -> None:
        if step := message.step:
            for name, (key, shape, dtype) in message.state.items():
                step.state[name] = self._known.setdefault(key, Storage.blank(shape, dtype))
            self._known[number] = step
        if message.to_gather:
            state_store.reshard(self, {self._known[key]: PRIVATE for key in message.to_gather})
        for key in message.dropped:
            del self._known[key]
