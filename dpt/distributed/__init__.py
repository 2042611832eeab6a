"""This worker's place in its job, collectives, and a way to start a job from Python."""

import importlib as _importlib
import typing as _typing

from dpt.distributed.spawning import spawn
from dpt.distributed.world import barrier, broadcast_object, get_rank, get_world_size

if _typing.TYPE_CHECKING:
    from dpt.communication import (
        ReduceOp,
        all_gather,
        all_gather_object,
        all_reduce,
        broadcast,
        broadcast_object_list,
        reduce,
    )

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_object_list",
    "get_rank",
    "get_world_size",
    "reduce",
    "spawn",
]


def __getattr__(name: str) -> object:
    """The collectives need tensors, and the engine needs this package first."""
    if name in __all__:
        return getattr(_importlib.import_module("dpt.communication"), name)
    raise AttributeError(f"module 'dpt.distributed' has no attribute {name!r}")
