"""A survivor, which runs the shards of all the workers that the job had."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from dataclasses import replace

from collectives.group import LoneGroup
from collectives.health import recovery
from dpt.distributed import get_world_size
from dpt.ir.structural import LOAD
from dpt.runtime.feeds import Feed, ShardedBatch
from dpt.runtime.state import state_store
from dpt.runtime.step import Step
from dpt.runtime.strategies import Options
from dpt.runtime.workers.group import Workers, launched_workers
from dpt.tensor.device import HOST
from dpt.tensor.storage import Storage

LOST_SHARD = "the lost worker had the only copy of a shard of the state"


class Survivor(Workers):
    """It keeps the job's shards and adds them up in order, as the workers of one host do.

    It copies any shared state before it writes to it, so another survivor can take its place.
    """

    def __init__(self) -> None:
        super().__init__(LoneGroup())
        self.size = get_world_size()

    def options_for(self, options: Options) -> Options:
        return replace(options, stands_in_for=self.size)

    def step_to_compile(self, step: Step) -> Step:
        return replace(step, options=self.options_for(step.options), sharded_state=[])

    def running(self) -> contextlib.AbstractContextManager[object]:
        return _giving_up_without_memory()

    def agree(
        self, step: Step, feeds: Mapping[str, Feed], is_stale: bool
    ) -> tuple[Mapping[str, Feed], bool]:
        if not drop_lost_shards(step, launched_workers(HOST)):
            recovery.give_up(LOST_SHARD)
        return {name: self.readable(feeds[name]) for name in step.feed_names}, is_stale

    def readable(self, feed: Feed) -> Feed:
        if not isinstance(feed, ShardedBatch):
            return feed
        whole = copy.copy(feed)
        whole.own, whole.first_row = feed.read(), 0
        if whole.own.shape != feed.shape:
            recovery.give_up("the lost worker had the only copy of its rows of the batch")
        return whole


survivor = functools.cache(Survivor)


def drop_lost_shards(step: Step, holders: Workers) -> bool:
    """Those of the step's state that `holders` had. Returns False if the step reads any."""
    read = {load.attrs["name"] for load in step.program.of(LOAD)}
    sharded = state_store.sharded_among(holders)
    lost = {name: storage for name, storage in step.state.items() if storage in sharded}
    if not read.isdisjoint(lost):
        return False
    for storage in lost.values():
        storage.write(Storage.blank(storage.shape, storage.dtype).read())
    return True


class _giving_up_without_memory(contextlib.AbstractContextManager[None]):
    """A script that skips batches which are too large would skip one that the job could take."""

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if isinstance(error, MemoryError):
            recovery.give_up("one worker has too little memory for the whole batch")
