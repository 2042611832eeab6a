"""The ops that are a program's frame, not its arithmetic. The runtime carries them out."""

import numpy as np

from dpt.ir.op import Op, Sample, Type

FEED = Op("feed")
"""An input, by `name`. If `rows` is set, its first axis may be a batch.

A ragged input is two of these, whose `part` is "tokens" and "lengths".
"""
LOAD = Op("load")
"""The state `name` as it was when the run began."""
CONSTANT = Op(
    "constant", lambda value: Type(value.shape, value.dtype), kernel=lambda xp, value: value
)
SIZE = Op(
    "size", lambda dim: Type((), np.dtype("int64")), lambda xp, dim: dim, samples=[Sample(dim=3)]
)
STORE = Op("store", effect=True)
"""Make the input the state `name` once the run has succeeded. The last store to a name wins."""
FETCH = Op("fetch", effect=True)
"""Append the input to the run's results."""
ITEM = Op("item")
"""In no program, but in the graph that gradients follow: the result at `position` of several."""
PATCHED = Op("patched")
"""Likewise: a tensor that was written in parts, or a part read from it.

Its gradient goes to its first parent. The others, which it may have written over, get zeros.
"""

# Changes of placement, which only the partitioner emits.
ALL_REDUCE = Op("all_reduce")
"""Partial to Replicated, for a bucket of values."""
ALL_GATHER = Op("all_gather")
"""Sharded to Replicated."""
REDUCE_SCATTER = Op("reduce_scatter", waits=True)
"""Partial to Sharded by rows."""
WHOLE = Op("whole")
"""Sharded to Replicated, by an all-gather that is yet to be placed at each use."""
LOOKUP = Op("lookup", waits=True)
"""A take from a table that is Sharded by rows.

If it `is_bag`, its results are a table of just the rows that are used, and the ids within that.
"""
SHARD = Op("shard", view=True)
"""Replicated to Sharded."""
IS_FIRST_SHARD = Op("is_first_shard")
"""True in one shard. With it a Replicated addend of a Partial sum counts once."""
IS_OWN_SHARD = Op("is_own_shard")
"""An entry for each shard, which is true in that shard."""

FUSED = Op("fused")
"""One loop over `body`: a Program whose feeds and fetches are this op's inputs and outputs."""

COLLECTIVES = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, LOOKUP)
