"""This worker's place in its job. Without a launcher, CPU_NUM or not, it is rank 0 of 1."""

from typing import TypeVar

import collectives
from collectives import environment

T = TypeVar("T")


def get_rank() -> int:
    member = environment.membership()
    return member.rank if member else 0


def get_world_size() -> int:
    member = environment.membership()
    return member.size if member else 1


def barrier() -> None:
    """Wait until every worker has called this."""
    collectives.init().barrier()


def broadcast_object(obj: T, src: int = 0) -> T:
    """The object that rank `src` passed. Every worker must call this."""
    return collectives.init().broadcast_object(obj, src)
