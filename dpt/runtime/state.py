"""The state store: the layout in which the workers hold each weight and moment, and its version.

Eager code writes a `Storage` on one worker, which only raises its version. The next step finds
that the layout is out of date, and `reshard` gives every worker rank 0's value.
"""

import itertools
import operator
import os
import weakref
from collections.abc import Callable, Collection, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from collectives.group import ProcessGroup, Tag
from collectives.health import recovery
from collectives.mappings import trim_heap
from collectives.world import connect
from dpt.backends import exchange
from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.localize import part_name
from dpt.ir.dims import with_dim
from dpt.ir.kinds import is_float
from dpt.ir.placement import Sharded
from dpt.runtime import row_shards
from dpt.runtime.shared_state import Host, SharedTensor
from dpt.tensor.device import Array, Device, to_host
from dpt.tensor.storage import Storage, latest_write, shared_state_lock

T = TypeVar("T")

_VERSION, _LAYOUT = operator.attrgetter("version"), operator.attrgetter("layout")


class Holders(Protocol):
    """Workers that hold state together."""

    group: ProcessGroup
    device: Device
    host: Host

    def request_gather(self, storage: Storage, rows: slice | None = None) -> None: ...

    def request_join(self, storage: Storage) -> None: ...

    def unbind_shared_state(self) -> None: ...

    def unbind_all(self) -> None: ...


class Layout(NamedTuple):
    """Private to each process if it has no `holders`; else replicated, unless it says otherwise."""

    holders: Holders | None = None
    split: Sharded | None = None
    own_shards: range = range(0)
    stays_sharded: bool = False
    """Its split is by rows, and code outside steps is only ever given passing copies."""
    is_shared: bool = False
    """Each host has one copy."""


PRIVATE = Layout()


@dataclass
class _Entry:
    layout: Layout = PRIVATE
    version: int = -1
    """The storage's, when it was given that layout."""
    shards: dict[tuple[Sharded, int], Storage] = field(default_factory=dict)
    """They outlast the layout, since bound plans point into them."""
    number: int = 0
    """By which all workers know it, while it is sharded."""
    process: int = 0
    """The one that gave it that layout."""
    shared: MutableMapping[Host, SharedTensor] = field(default_factory=weakref.WeakValueDictionary)
    """Each lasts while it has the value, or a plan points into it."""


@dataclass(eq=False)
class Claim:
    """One step's state, and the layouts in which the step needs it."""

    store: "StateStore"
    layouts: dict[Storage, Layout]
    entries: list[_Entry]
    local: dict[str, Storage | SharedTensor]
    """What this worker's plan loads and stores, whole tensors and shards, by name."""
    _fresh_moves: int = -1
    _fresh_write: object = None
    """The store's `moves` and the latest write to any storage, when all was last found in order."""

    def is_stale(self) -> bool:
        """Whether this worker needs a `reshard`. It is asked at every step, so it avoids loops."""
        if self._fresh_moves != self.store.moves:
            if list(map(_LAYOUT, self.entries)) != list(self.layouts.values()):
                return True
            self._fresh_moves = self.store.moves
        if self._fresh_write is not (write := latest_write()):
            if list(map(_VERSION, self.entries)) != list(map(_VERSION, self.layouts)):
                return True
            self._fresh_write = write
        return False


class StateStore:
    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[Storage, _Entry] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self._numbered: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()
        self._may_have_weights = self._is_served = False
        self.moves = 0
        """Counts the changes of layout."""
        self.has_followed = False
        """Whether a weight here was overwritten because another worker alone had changed it."""

    def claim(
        self,
        holders: Holders,
        state: Mapping[str, Storage],
        splits: Mapping[str, Sharded],
        assignment: ShardAssignment,
        stays_sharded: bool = False,
        shared: Collection[str] = (),
    ) -> Claim:
        """`splits` has the state that is to be sharded. Nothing moves yet."""
        layouts = dict.fromkeys(state.values(), Layout(holders))
        local: dict[str, Storage | SharedTensor] = dict(state)
        for name in shared:
            layouts[state[name]] = Layout(holders, is_shared=True)
            local[name] = self._shared(state[name], holders)
        for name, split in splits.items():
            layout = layouts[state[name]] = Layout(
                holders, split, assignment.own_shards, stays_sharded
            )
            local |= {part_name(name, i): x for i, x in self._shards(state[name], layout).items()}
        return Claim(self, layouts, list(map(self._entry, layouts)), local)

    def reshard(self, holders: Holders, layouts: Mapping[Storage, Layout]) -> None:
        """Give rank 0's values these layouts, where any worker lacks them. All must call this."""
        group = holders.group
        flags = np.zeros((len(layouts), 5), np.int64)
        for row, (storage, layout) in zip(flags, layouts.items(), strict=True):
            entry = self._entry(storage)
            row[0] = (entry.layout, entry.version) != (layout, storage.version)
            owners = entry.layout.holders if storage.sharded_in else None
            row[1] = group.rank == 0 and owners is not None and owners.group is group
            row[2] = row[1] and layout.stays_sharded and not row[0]
            if layout.is_shared:
                row[3:] = (allocation := entry.shared[holders.host].allocation), -allocation
        own_flags = flags[:, 0].tolist()
        group.all_reduce(flags, "max")
        for (storage, layout), row, own in zip(layouts.items(), flags, own_flags, strict=True):
            is_stale, needs_shards, are_shards_right, latest, minus_earliest = row
            # Their memory differs if one worker alone has made the tensor anew.
            needs_memory = layout.is_shared and (not latest or latest != -minus_earliest)
            if not (is_stale or needs_memory):
                continue
            if not own and (group.rank or needs_memory) and is_float(storage.dtype):
                self.has_followed = True
            if are_shards_right:  # another rank wrote alone, which does not count
                self.return_to_shards(storage)
                continue
            if needs_shards:
                storage.write(self._joined(storage))
            elif storage.sharded_in and group.rank:  # rank 0 has a newer value
                storage.write(Storage.blank(storage.shape, storage.dtype).read())
            elif storage.sharded_in:  # another pool has it
                self._make_whole(storage)
            if layout.is_shared:
                self._share(holders, storage, needs_memory)
            else:
                self._distribute(storage, layout)
            self._record(storage, layout)

    def make_alike(self, holders: Holders, storage: Storage) -> None:
        """Let every worker read rank 0's value, in whichever layout. All must call this."""
        entry = self._entry(storage)
        is_shared = entry.layout == Layout(holders, is_shared=True)
        is_ready = is_shared and entry.version == storage.version
        if not (holders.host.allocations and all(holders.group.gather_counts(Tag.LOAD, is_ready))):
            self.reshard(holders, {storage: Layout(holders)})

    def gather(self, storage: Storage) -> None:
        """Make sharded state whole, for code outside steps. Launched workers must all call this."""
        if not self._entries[storage].layout.stays_sharded:
            self._make_whole(storage)

    def rows(self, storage: Storage, span: slice) -> np.ndarray:
        """A copy of some rows of state that stays sharded. Launched workers must all call this."""
        entry = self._entries[storage]
        holders, split = entry.layout.holders, entry.layout.split
        assert holders and split and entry.layout.stays_sharded, "it is gathered before it is read"
        _refuse_forked_read(entry)
        holders.request_gather(storage, span)
        if self._is_served:
            connect().broadcast_object((entry.number, span))
        row_shards.agree_on_read(holders.group, entry.number, span)
        shards = self._shards(storage, entry.layout)
        return row_shards.gather_rows(holders.group, holders.device, shards, split, span)

    def return_to_shards(self, storage: Storage) -> None:
        """Forget what this worker has written to a weight since its shards last changed."""
        storage.hand_over(self)
        self._record(storage, self._entries[storage].layout)

    def stays_sharded(self, storage: Storage) -> bool:
        return self._entries[storage].layout.stays_sharded

    def sharded_among(self, holders: Holders) -> set[Storage]:
        """The state of which those workers have the only copy, in shards."""
        entries = list(self._entries.items())
        return {x for x, entry in entries if x.sharded_in and entry.layout.holders is holders}

    def joined(self, storage: Storage) -> np.ndarray:
        """As `gather`, but the workers keep their shards, and the whole is a passing copy."""
        entry = self._entries[storage]
        assert entry.layout.holders is not None
        _refuse_forked_read(entry)
        entry.layout.holders.request_join(storage)
        if self._is_served:
            connect().broadcast_object((entry.number, None))
        return to_host(self._joined(storage))

    def on_rank_0(self, work: Callable[[], T]) -> T | None:
        """All must call this. Rank 0 may read sharded weights in `work`: the others serve them."""
        group = connect()
        if recovery.is_alone:
            return work()
        if group.rank:
            while self._may_have_weights and (request := group.broadcast_object(())):
                storage, span = self._numbered[request[0]], request[1]
                self.rows(storage, span) if span else self.joined(storage)
            return None
        if self._is_served or not self._may_have_weights:
            return work()
        self._is_served = True
        try:
            return work()
        finally:
            self._is_served = False
            group.broadcast_object(())

    def _make_whole(self, storage: Storage) -> None:
        layout = self._entries[storage].layout
        assert layout.holders is not None
        if layout.stays_sharded:
            storage.write(storage.read())
            return
        _refuse_forked_read(self._entries[storage])
        layout.holders.request_gather(storage)
        self.reshard(layout.holders, {storage: PRIVATE})

    def write_replicated(self, holders: Holders, storage: Storage, array: Array) -> None:
        """Store a value that all workers computed alike, so that no step has to send it."""
        storage.write(array)
        storage.buffer(holders.device)
        self._record(storage, Layout(holders))

    def _distribute(self, storage: Storage, layout: Layout) -> None:
        holders, split = layout.holders, layout.split
        if holders and split:
            number = holders.group.gather_counts(Tag.COLLECTIVE, next(self._numbers))[0]
            self._entry(storage).number, self._numbered[number] = number, storage
            self._may_have_weights = True
        if holders and split and layout.stays_sharded:
            group, shards = holders.group, self._shards(storage, layout)
            row_shards.scatter_rows(group, holders.device, storage, shards, split)
            storage.hand_over(self)
        elif holders and split:
            whole = _from_rank_0(holders.group, storage)
            for i, shard in self._shards(storage, layout).items():
                rows = whole[(slice(None),) * split.axis + (split.span(i),)]
                shard.buffer(holders.device)[...] = holders.device.upload(rows)
                shard.changed()
            storage.hand_over(self)
        elif holders:
            exchange.broadcast(holders.group, storage.buffer(holders.device))
            storage.changed()

    def _record(self, storage: Storage, layout: Layout) -> None:
        entry, holders = self._entry(storage), layout.holders
        if holders and layout.split and storage.free_buffer(holders.device):
            holders.unbind_all()
        self.moves += entry.layout != layout
        entry.layout, entry.version, entry.process = layout, storage.version, os.getpid()

    def _share(self, holders: Holders, storage: Storage, needs_memory: bool) -> None:
        """A tensor at a time, so that the workers drop their copies as the shared one grows."""
        group, host = holders.group, holders.host
        shared, value = self._shared(storage, holders), None
        if host.size < group.size:
            value = _from_rank_0(group, storage)
        elif group.rank == 0 and (needs_memory or storage.shared_in is not shared):
            value = storage.read()
        if needs_memory:
            if shared.allocation:
                holders.unbind_shared_state()
            shared.allocate()
        with shared_state_lock:
            shared.changed()
            host.barrier()
            if host.rank == 0 and value is not None:
                shared.buffer()[...] = value
            host.barrier()
            storage.share(shared)
        if needs_memory:
            del value
            trim_heap()

    def _shared(self, storage: Storage, holders: Holders) -> SharedTensor:
        by_host, host = self._entry(storage).shared, holders.host
        return by_host.get(host) or by_host.setdefault(host, SharedTensor(host, storage))

    def _joined(self, storage: Storage) -> Array:
        layout = self._entries[storage].layout
        holders, split = layout.holders, layout.split
        assert holders and split
        parts = [x.buffer(holders.device) for x in self._shards(storage, layout).values()]
        return exchange.all_gather(holders.group, parts, split.axis)

    def _shards(self, storage: Storage, layout: Layout) -> dict[int, Storage]:
        shards, split = self._entry(storage).shards, layout.split
        assert split is not None
        for i in layout.own_shards:
            if (split, i) not in shards:
                shape = with_dim(storage.shape, split.axis, split.split[i])
                shards[split, i] = Storage.blank(shape, storage.dtype)  # type: ignore[arg-type]
        return {i: shards[split, i] for i in layout.own_shards}

    def _entry(self, storage: Storage) -> _Entry:
        return self._entries.setdefault(storage, _Entry())


def _refuse_forked_read(entry: _Entry) -> None:
    """The child would answer the other workers in its parent's place."""
    if entry.process != os.getpid():
        raise RuntimeError(
            "A forked process cannot read a tensor of which each worker has only a shard. Read it "
            "on every rank before the fork, as with numpy() or copy.deepcopy, and use that copy."
        )


def _from_rank_0(group: ProcessGroup, storage: Storage) -> np.ndarray:
    whole = np.empty(storage.shape, storage.dtype) if group.rank else storage.read()
    group.broadcast(whole)
    return whole


state_store = StateStore()
