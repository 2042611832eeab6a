"""This worker's place in its job, and a way to start a job from Python."""

from dpt.distributed.spawning import spawn
from dpt.distributed.world import barrier, broadcast_object, get_rank, get_world_size

__all__ = ["barrier", "broadcast_object", "get_rank", "get_world_size", "spawn"]
