"""Moves arrays between the workers of a job, over shared memory or MPI."""

from collectives.communicator import CollectiveError, Communicator
from collectives.world import init

__all__ = ["CollectiveError", "Communicator", "init"]
