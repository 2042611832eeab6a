"""Restores weights that are lazy or sharded, and their moments, without making any whole."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from dpt.checkpoint.dicts import tensors_in
from dpt.checkpoint.file import SavedFile
from dpt.checkpoint.parts import Parts
from dpt.checkpoint.ranks import storage_of
from dpt.distributed import broadcast_object, get_world_size
from dpt.nn.layer import Layer
from dpt.optimizer.optimizer import Optimizer
from dpt.runtime.driver import shard_by_rows
from dpt.runtime.row_shards import is_worth_sharding
from dpt.runtime.state import state_store
from dpt.tensor.lazy import Lazy, LazyRows
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Parameter, Tensor


def leave_in_file(
    parts: Parts, state: Any, names: Mapping[Tensor, str], file: SavedFile | None
) -> list[Lazy]:
    """Make those tensors of `state` lazy that are bound for shards. All ranks must call this."""
    weights = parts.names().of
    is_static = any(isinstance(x._data, Scoped) for x in weights)
    is_wanted = not is_static and any(x._storage().lazy or stays_sharded(x) for x in weights)
    if not broadcast_object(is_wanted):
        return []
    layers = {name: layer.state_dict() for name, layer in parts.of(Layer).items()}
    chosen = {x for x in parts.streamed_tensors(state) if is_worth_sharding(x.shape)}
    for (name, *keys), x in tensors_in(state["parts"]):
        is_weight = name in layers and isinstance(layers[name].get(keys[0]), Parameter)
        if not (is_weight or name in parts.of(Optimizer)):
            chosen.discard(x)
    lazies = []
    for x in sorted(chosen, key=names.__getitem__):
        lazies.append(file.lazy(names[x]) if file else LazyRows(x.shape, x.dtype, _unreadable))
        x._data = Storage(lazies[-1])
    return lazies


def deal_out(parts: Parts, lazies: list[Lazy]) -> None:
    """Only rank 0 can read them, so they go into shards now. A lone process need not hurry."""
    if not lazies or get_world_size() == 1:
        return
    slots = [x for optimizer in parts.of(Optimizer).values() for x in optimizer._slots.values()]
    order = {lazy: position for position, lazy in enumerate(lazies)}
    storages = [x._storage() for x in (*parts.names().of, *slots)]
    pending = {storage: order[storage.lazy] for storage in storages if storage.lazy in order}
    shard_by_rows(sorted(pending, key=pending.__getitem__))


class UntouchedShards:
    """Shards change only once a restore has succeeded, so to undo one they need no copy."""

    def __init__(self, parts: Parts, tensors: list[Tensor]) -> None:
        self._storages = {x: x._storage() for x in tensors if stays_sharded(x)}
        self._slots = {x: dict(x._slots) for x in parts.of(Optimizer).values()}

    def stand_ins(self) -> dict[Tensor, Tensor]:
        return {x: Tensor(_zeros_like(x)) for x in self._storages}

    def put_back(self) -> None:
        """After the stand-ins have been set."""
        for storage in self._storages.values():
            state_store.return_to_shards(storage)
        for optimizer, slots in self._slots.items() if self._storages else ():
            optimizer._slots.update(slots)  # some may have been dropped, and made anew


def stays_sharded(tensor: Tensor) -> bool:
    """Whether a step with `shard_parameters` has left it in shards."""
    if isinstance(data := tensor._data, Scoped) and global_scope().find_var(data.name) is None:
        return False
    storage = storage_of(tensor)
    return bool(storage and storage.sharded_in and state_store.stays_sharded(storage))


def _zeros_like(tensor: Tensor) -> Lazy:
    zeros = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
    return LazyRows(zeros.shape, zeros.dtype, zeros.__getitem__)


def _unreadable(span: slice) -> NoReturn:
    raise RuntimeError("A sharded weight cannot be read while a checkpoint is being restored.")
