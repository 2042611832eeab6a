"""The workers that run steps together, and how they start each one from the same state."""

import functools
import itertools
import operator
import struct
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from collectives.group import ProcessGroup, Tag
from dpt.backends import exchange
from dpt.ir.placement import Sharded
from dpt.runtime.execution.plan import Plan
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed, ShardedBatch, digest_of
from dpt.runtime.step import Step
from dpt.runtime.workers import signals
from dpt.tensor.device import HOST, Array, Device
from dpt.tensor.storage import Storage

_OPENING = struct.Struct("8sq??B")
_ENDING = struct.Struct("8sB")
_AGREED_BY = operator.attrgetter("agreed_by")


class DisagreementError(ValueError, RuntimeError):
    """The workers were about to run different steps. No state was changed."""


class Team:
    """Workers that each run the whole script, as under a launcher. A team may be of one."""

    def __init__(self, comm: ProcessGroup, device: Device = HOST) -> None:
        self.comm, self.device = comm, device
        self._bucket_memory = Workspace(device, comm)
        self._plans: weakref.WeakKeyDictionary[Step, tuple[Plan, list[object]]]
        self._plans = weakref.WeakKeyDictionary()
        self._compared: weakref.WeakSet[Step] = weakref.WeakSet()

    def plan(self, step: Step) -> Plan:
        return self._prepared(step)[0]

    def _prepared(self, step: Step) -> tuple[Plan, list[object]]:
        """The plan, and the `agreed_by` that each piece of state must have for it to run."""
        prepared = self._plans.get(step)
        if prepared is None:
            plan = Plan(step, self.comm, self._bucket_memory, self.device)
            prepared = self._plans[step] = plan, self._marks(step.state, plan.scattered)
        return prepared

    def run(self, step: Step, feeds: Mapping[str, Feed]) -> list[Array]:
        plan, marks = self._prepared(step)
        changed = _marks_of(step) != marks
        if self.comm.size > 1:
            changed = self._agree(step, feeds, changed)
        if changed:
            self.share(step.state, plan)
        plan.load(feeds)
        return plan.run()

    # State: a step starts from rank 0's.

    def _has_changed(self, step: Step) -> bool:
        """Whether anything but this team's steps has written the state since they last did."""
        return _marks_of(step) != self._prepared(step)[1]

    def _marks(self, names: Iterable[str], scattered: Mapping[str, Sharded]) -> list[object]:
        return [(self, scattered[name]) if name in scattered else self for name in names]

    def share(self, state: Mapping[str, Storage], plan: Plan | None = None) -> None:
        """Give all workers rank 0's values, whole or as `plan` wants them. All must call this."""
        marks = self._marks(state, plan.scattered if plan else {})
        changed = self._find_changed(list(state.values()), marks)
        for name, mark in itertools.compress(zip(state, marks, strict=True), changed):
            storage = state[name]
            if plan and name in plan.scattered:
                self._scatter(storage, plan.scattered[name], plan.assignment.own_shards)
            else:
                exchange.broadcast(self.comm, storage.buffer(self.device))
                storage.changed()
            storage.agreed_by = mark

    def _find_changed(self, storages: list[Storage], marks: Sequence[object]) -> list[bool]:
        """Which differ from their mark on any worker. Rank 0 is left able to read those alone."""
        is_first = self.comm.rank == 0
        flags = np.array(
            [
                [storage.agreed_by != mark, is_first and storage.collect is not None]
                for storage, mark in zip(storages, marks, strict=True)
            ],
            np.uint8,
        )
        self.comm.all_reduce(flags, "max")
        for storage, (is_changed, is_scattered) in zip(storages, flags, strict=True):
            if is_changed and is_scattered:
                storage.read()
            elif is_changed and storage.collect:
                storage.write(Storage.blank(storage.shape, storage.dtype).read())
        return [bool(is_changed) for is_changed, _ in flags]

    def _scatter(self, storage: Storage, placement: Sharded, shards: range) -> None:
        whole = storage.read() if self.comm.rank == 0 else np.empty(storage.shape, storage.dtype)
        self.comm.broadcast(whole)
        parts = [storage.part((placement, shard)).buffer(self.device) for shard in shards]
        for shard, part in zip(shards, parts, strict=True):
            window = (slice(None),) * placement.axis + (placement.span(shard),)
            part[...] = self.device.upload(whole[window])
        storage.write(whole)  # so that a whole buffer, if there is one, is known to be behind
        storage.changed()
        storage.collect = self._collector(storage, parts, placement)

    def _collector(
        self, storage: Storage, parts: list[Array], placement: Sharded
    ) -> Callable[[], Array]:
        return functools.partial(exchange.all_gather, self.comm, parts, placement.axis)

    # Programs and inputs: all workers must bring the same.

    def _agree(self, step: Step, feeds: Mapping[str, Feed], changed: bool) -> bool:
        """True if any worker's state has changed."""
        is_compared = step in self._compared
        digests = _digests(step.feed_names, feeds, fully=False)
        signalled = signals.received
        opening = _OPENING.pack(step.digest, hash(digests), not is_compared, changed, signalled)
        notes = self.comm.handshake(Tag.STEP, opening)
        if is_compared and not signalled and notes.count(opening) == len(notes):
            return changed
        programs, batches, is_new, has_changed, bits = zip(
            *map(_OPENING.unpack, notes), strict=True
        )
        signals.agree(bits)
        if len(set(programs)) > 1:
            raise _different_programs(self.comm.all_gather_object(step.outline()))
        if len(set(batches)) > 1 or any(is_new):
            self.compare_feeds(step.feed_names, feeds, fully=True)
            self._compared.add(step)
        return any(has_changed)

    def compare_programs(self, step: Step) -> None:
        if self.comm.size == 1:
            return
        notes = self.comm.handshake(Tag.STEP_END, _ENDING.pack(step.digest, signals.received))
        programs, bits = zip(*map(_ENDING.unpack, notes), strict=True)
        signals.agree(bits)
        if len(set(programs)) > 1:
            raise _different_programs(self.comm.all_gather_object(step.outline()))

    def compare_feeds(self, names: list[str], feeds: Mapping[str, Feed], fully: bool) -> None:
        by_rank = self.comm.all_gather_object(_digests(names, feeds, fully))
        for rank, theirs in enumerate(by_rank):
            for name, expected, found in zip(names, by_rank[0], theirs, strict=True):
                if found != expected:
                    raise _different_feeds(name, rank, isinstance(feeds[name], ShardedBatch))


def _marks_of(step: Step) -> list[object]:
    return list(map(_AGREED_BY, step.state.values()))


def _digests(names: list[str], feeds: Mapping[str, Feed], fully: bool) -> tuple[int, ...]:
    return tuple([digest_of(feeds[name], fully) for name in names])


def _different_feeds(name: str, rank: int, from_loader: bool) -> DisagreementError:
    if from_loader:
        return DisagreementError(
            f"The DataLoader behind {name!r} gives rank {rank} other data than rank 0. Every "
            "worker must build the same data set and go through it in step: seed any random split "
            "or transform, with the same seed everywhere."
        )
    return DisagreementError(
        f"Input {name!r} differs between rank 0 and rank {rank}. Every worker must pass the same "
        "whole batch, so seed whatever made it. If each worker has rows of its own, pass them as "
        "dpt.io.local(array)."
    )


def _different_programs(outlines: list[list[tuple[str, str]]]) -> DisagreementError:
    rank, ours, theirs = next(
        (rank, ours, theirs)
        for rank, outline in enumerate(outlines)
        for ours, theirs in zip(outlines[0], outline, strict=False)
        if ours[0] != theirs[0]
    )
    return DisagreementError(
        "The workers' steps differ. They must build the same model and pass the same whole batch; "
        "rows of their own go in dpt.io.local(array). The first difference:\n"
        f"  rank 0: {ours[0]} at {ours[1]}\n  rank {rank}: {theirs[0]} at {theirs[1]}"
    )
