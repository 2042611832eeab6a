"""The workers that run steps together, and how they start each one from the same state."""

import itertools
import struct
import weakref
from collections.abc import Mapping

import numpy as np

from collectives import Communicator
from dpt.runtime.buckets import Buckets
from dpt.runtime.feeds import Dealt, Feed, full_digest, sampled_digest
from dpt.runtime.plan import Plan
from dpt.runtime.step import Step

_OPENING = struct.Struct("8sq??")


class DisagreementError(ValueError, RuntimeError):
    """The workers were about to run different steps. No state was changed."""


class Team:
    """Workers that each run the whole script, as under a launcher. A team may be of one."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._buckets = Buckets(comm)
        self._plans: weakref.WeakKeyDictionary[Step, Plan] = weakref.WeakKeyDictionary()
        self._compared: weakref.WeakSet[Step] = weakref.WeakSet()

    def plan(self, step: Step) -> Plan:
        plan = self._plans.get(step)
        if plan is None:
            plan = self._plans[step] = Plan(step, self.comm, self._buckets)
        return plan

    def run(self, step: Step, feeds: Mapping[str, Feed]) -> list[np.ndarray]:
        plan = self.plan(step)
        changed = self._has_changed(step)
        if self.comm.size > 1:
            changed = self._agree(step, feeds, changed)
        if changed:
            self._share_state(step)
        plan.load(feeds)
        return plan.run()

    def _has_changed(self, step: Step) -> bool:
        """Whether anything but this team's steps has written the state since they last did."""
        return any(storage.agreed_by is not self for storage in step.state.values())

    def _share_state(self, step: Step) -> None:
        """Give every worker rank 0's copy of whatever changed on any of them."""
        storages = step.state.values()
        changed = np.array([storage.agreed_by is not self for storage in storages], np.uint8)
        self.comm.all_reduce(changed, "max")
        for storage in itertools.compress(storages, changed):
            self.comm.broadcast(storage.buffer())
            storage.changed()
            storage.agreed_by = self

    def _agree(self, step: Step, feeds: Mapping[str, Feed], changed: bool) -> bool:
        """Check that all workers bring the same step and batch. True if any one's state changed."""
        digests = _digests(step, feeds, fully=False)
        opening = _OPENING.pack(step.digest, hash(digests), step not in self._compared, changed)
        notes = self.comm._meet("a step", opening)
        if step in self._compared and notes.count(opening) == len(notes):
            return changed
        programs, batches, is_new, has_changed = zip(*map(_OPENING.unpack, notes), strict=True)
        if len(set(programs)) > 1:
            raise _different_programs(self.comm.all_gather_object(step.outline()))
        if len(set(batches)) > 1:
            self._compare_feeds(step, feeds, digests)
        if any(is_new):
            self._compare_feeds(step, feeds, _digests(step, feeds, fully=True))
            self._compared.add(step)
        return any(has_changed)

    def _compare_feeds(
        self, step: Step, feeds: Mapping[str, Feed], digests: tuple[int, ...]
    ) -> None:
        by_rank = self.comm.all_gather_object(digests)
        for rank, theirs in enumerate(by_rank):
            for name, expected, found in zip(step.feed_names, by_rank[0], theirs, strict=True):
                if found != expected:
                    raise _different_feeds(name, rank, isinstance(feeds[name], Dealt))


def _digests(step: Step, feeds: Mapping[str, Feed], fully: bool) -> tuple[int, ...]:
    digest = full_digest if fully else sampled_digest
    used = map(feeds.__getitem__, step.feed_names)
    return tuple([feed.digest() if isinstance(feed, Dealt) else digest(feed) for feed in used])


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
