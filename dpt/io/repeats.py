"""Tells apart the times that a sampler gives one index in a pass, so that each draws anew."""

from collections.abc import Iterator

import numpy as np

from dpt.io.batches import Draw

_MOST_COUNTS = 2**28  # the indices of a longer data set share counts, which still tell them apart


def with_repeats(draws: Iterator[Draw], length: int) -> Iterator[Draw]:
    """Each draw, with how often each of its indices has come before."""
    counts = np.zeros(min(max(length, 1), _MOST_COUNTS), np.uint16)
    for draw in draws:
        slots = draw.indices % len(counts)
        order = slots.argsort(kind="stable")
        ordered = slots[order]
        draw.repeats = counts[slots].astype(np.int64)
        draw.repeats[order] += np.arange(len(slots)) - ordered.searchsorted(ordered)
        np.add.at(counts, slots, 1)
        yield draw
