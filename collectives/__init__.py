"""Collectives: arrays moved between the workers of a job, over shared memory, MPI or NCCL."""

import importlib
from typing import TYPE_CHECKING, Any

from collectives.handshake import CollectiveError
from collectives.world import init

if TYPE_CHECKING:
    from collectives.communicator import Communicator

__all__ = ["CollectiveError", "Communicator", "init"]


def __getattr__(name: str) -> Any:
    """Communicator is loaded on demand, so that a launcher starts without NumPy."""
    if name == "Communicator":
        return importlib.import_module("collectives.communicator").Communicator
    raise AttributeError(f"module 'collectives' has no attribute {name!r}")
