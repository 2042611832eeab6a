"""This worker's place in its job. Without a launcher, CPU_NUM or not, it is rank 0 of 1."""

from typing import TypeVar

from collectives import environment
from collectives.world import connect

T = TypeVar("T")


def get_rank() -> int:
    """This worker's number, from 0. It is 0 without a launcher, and with CPU_NUM."""
    member = environment.membership()
    return member.rank if member else 0


def get_world_size() -> int:
    """How many workers run the script. It is 1 without a launcher, and with CPU_NUM."""
    member = environment.membership()
    return member.size if member else 1


def barrier(group: None = None) -> None:
    """Wait until every worker has called this. `group` is None, for all workers."""
    if group is not None:
        raise ValueError("barrier: group must be None, since every collective is of all workers.")
    connect().barrier()


def broadcast_object(obj: T, src: int = 0) -> T:
    """The object that rank `src` passed. Every worker must call this."""
    return connect().broadcast_object(obj, src)
