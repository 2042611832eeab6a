"""The agreement protocol: workers that each run the script must bring the same step and inputs."""

import itertools
import struct
from collections.abc import Mapping

from collectives.group import ProcessGroup, Tag
from dpt.runtime.feeds import Feed, ShardedBatch, digest_of
from dpt.runtime.step import Step
from dpt.runtime.workers import signals

Feeds = Mapping[str, Feed]
_NOTE = struct.Struct("8sq???B")


class DisagreementError(ValueError, RuntimeError):
    """The workers were about to run different steps. No state was changed."""


class MixedBackendsError(Exception):
    """Only some workers' plans are for tuned kernels, so they need not lay out memory alike."""


def agree_on_step(
    group: ProcessGroup,
    tag: Tag,
    step: Step,
    feeds: Feeds,
    is_new: bool,
    is_stale: bool,
    is_tuned: bool = False,
) -> bool:
    """The handshake that opens a step, or ends an untraced one. True if any state is stale."""
    digests, signalled = _digests(feeds, fully=False), signals.received
    note = _NOTE.pack(step.digest, hash(digests), is_new, is_stale, is_tuned, signalled)
    notes = group.handshake(tag, note)
    if not (is_new or signalled) and notes.count(note) == len(notes):
        return is_stale
    columns = zip(*map(_NOTE.unpack, notes), strict=True)
    programs, batches, are_new, are_stale, are_tuned, bits = columns
    if len(set(are_tuned)) > 1 and len(set(programs)) == 1:
        raise MixedBackendsError(f"Rank {are_tuned.index(False)} cannot compile C")
    signals.agree(bits)
    if len(set(programs)) > 1:
        raise _different_programs(group.all_gather_object(step.outline()))
    if len(set(batches)) > 1 or any(are_new):
        compare_feeds(group, feeds, fully=True)
    return any(are_stale)


def compare_feeds(group: ProcessGroup, feeds: Feeds, fully: bool) -> None:
    by_rank = group.all_gather_object(_digests(feeds, fully))
    for rank, theirs in enumerate(by_rank):
        for name, expected, found in zip(feeds, by_rank[0], theirs, strict=True):
            if found != expected:
                raise _different_feeds(name, rank, isinstance(feeds[name], ShardedBatch))


def _digests(feeds: Feeds, fully: bool) -> tuple[int, ...]:
    return tuple(map(digest_of, feeds.values(), itertools.repeat(fully)))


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
