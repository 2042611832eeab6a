"""The op that tells which shard of a table has each of some rows. Only the compiler emits it."""

from typing import Any

import numpy as np

from dpt.ir.op import Draw, Op, Sample, Type, Typed
from dpt.tensor import dtypes


def _located(ids: Typed, starts: tuple[int, ...]) -> list[Type]:
    return [Type((len(starts),), dtypes.int64), Type(ids.shape, dtypes.int64)]


def _locate(xp: Any, ids: Any, starts: tuple[int, ...]) -> list[Any]:
    firsts = xp.asarray(np.array(starts, np.int64))
    owners = xp.searchsorted(firsts, ids, "right") - 1
    bounds = xp.searchsorted(owners, xp.arange(len(starts) + 1))
    return [bounds[1:] - bounds[:-1], ids - firsts[owners]]


# For ids in rising order, and shards that begin at the rows `starts`: how many of the ids each
# shard has, and each id's row within its shard.
LOCATE = Op(
    "locate",
    _located,
    _locate,
    several=True,
    waits=True,
    samples=[Sample(Draw((5,), 2, 3, int), starts=(0, 2, 4))],
)
