"""Shares a batch's rows out by their tokens, where that makes a step faster.

The choice follows from the step and its feeds alone. So all workers make the same one, as does a
second run or a resumed one.
"""

import bisect
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dpt.compiler.row_costs import Mask, RowCosts, has_token_products
from dpt.ir.placement import Sharded, split_evenly
from dpt.ir.varying import Derivation
from dpt.runtime.collection import pausing_collection
from dpt.runtime.execution.interpreter import interpret
from dpt.runtime.feeds import Feed, ShardedBatch
from dpt.runtime.step import WHOLE_FEEDS, Family, Step

Split = tuple[int, ...]

_PLAN_FLOPS = 250_000
"""For each operation of a step, a core does about so many in the time of binding another plan."""
_REUSES = 8
"""How often a plan is expected to run, where there can be only a few."""
_MOST_STEPS = 128


def balanced(step: Step, feeds: Mapping[str, Feed], workers: int) -> Step:
    """The step itself, or one like it that says how many rows each worker takes."""
    if step not in _balancers:
        _balancers[step] = _Balancer.of(step)
    if (balancer := _balancers[step]) is None:
        return step
    if any(isinstance(x, ShardedBatch) and not x.is_at_hand for x in feeds.values()):
        return step
    split = balancer.split(feeds, workers)
    return balancer.variants.get(step, split) if split else step


def split_by_cost(costs: Sequence[int], workers: int) -> Split:
    """Rows in order, so that the costliest share is least.

    Each worker has a row at least. Rows also take memory, so none has over half as many again as in
    an even split.
    """
    rows, ends = len(costs), list(itertools.accumulate(costs, initial=0))
    most_rows = -(-rows // workers) * 3 // 2

    def filled_to(limit: int) -> Split:
        split, start = [], 0
        for later in reversed(range(workers)):
            fits = bisect.bisect_right(ends, ends[start] + limit) - 1
            split.append(min(fits - start, most_rows, rows - later - start))
            start += split[-1]
        return tuple(split)

    limits = range(max(costs), ends[-1] + 1)
    return filled_to(limits[bisect.bisect_left(limits, rows, key=lambda x: sum(filled_to(x)))])


def _costliest(costs: Sequence[int], split: Split) -> int:
    return max(sum(costs[Sharded(0, split).span(worker)]) for worker in range(len(split)))


class _Balancer:
    """Chooses the splits of one step."""

    def __init__(self, costs: RowCosts, operations: int, variants: "_Variants") -> None:
        self._costs, self._plan_flops, self.variants = costs, _PLAN_FLOPS * operations, variants

    @classmethod
    def of(cls, step: Step) -> "_Balancer | None":
        """Bitwise mode has fixed shards, and micro-batches are there to bound memory."""
        if step.options.is_bitwise or step.options.micro_batches > 1:
            return None
        owner = step.member.family if step.member else step
        if owner not in _variants:
            _variants[owner] = _Variants() if has_token_products(step.program) else None
        if (variants := _variants[owner]) and (costs := RowCosts.of(step.program)):
            return cls(costs, len(step.program.operations), variants)
        return None

    def split(self, feeds: Mapping[str, Feed], workers: int) -> Split | None:
        """None for a cheap step. An even split is a variant too, so that one compilation serves."""
        rows, row_flops, token_flops = self._costs
        most = sum(flops * _most_tokens(x, feeds, rows) for x, flops in token_flops.items())
        if rows <= workers or most <= self._plan_flops // _REUSES:
            return None
        lengths = {source: _lengths(source, feeds, rows) for source in token_flops}
        terms = (flops * lengths[source] for source, flops in token_flops.items())
        costs = sum(terms, np.full(rows, row_flops)).tolist()
        best, even = split_by_cost(costs, workers), split_evenly(rows, workers).counts
        gain = _costliest(costs, even) - _costliest(costs, best)
        # Many workers have many splits. A batch that is padded to its longest row has many widths.
        is_full = any(isinstance(x, Mask) and n.max() >= x.width for x, n in lengths.items())
        uses = 1 if workers > 2 or is_full else _REUSES
        return best if gain * uses > self._plan_flops else even


def _most_tokens(source: str | Mask, feeds: Mapping[str, Any], rows: int) -> int:
    return rows * source.width if isinstance(source, Mask) else len(feeds[source].tokens)


def _lengths(source: str | Mask, feeds: Mapping[str, Any], rows: int) -> np.ndarray:
    if not isinstance(source, Mask):
        return feeds[source].lengths
    (counts,), _ = interpret(source.program, feeds, load=dict[str, Any]().__getitem__)
    return counts.reshape(rows, source.width).sum(1)


class _Variants:
    """A step, or a family, in other splits. Those are sizes that vary, so each costs little."""

    def __init__(self) -> None:
        self._families: dict[int, Family] = {}
        self._steps: OrderedDict[tuple[Split, Split], Step] = OrderedDict()

    def get(self, step: Step, split: Split) -> Step:
        key = (sizes := step.member.sizes if step.member else ()), split
        if key not in self._steps:
            family = self._families.get(len(split))
            if not (variant := family and family.member(sizes + split, step)):
                family = self._families[len(split)] = _family_of(step, sizes, split)
                variant = family.member(sizes + split, step)
            assert variant, "a family's own sizes fit it"
            self._steps[key] = variant
            if len(self._steps) > _MOST_STEPS:
                self._steps.popitem(last=False)
        self._steps.move_to_end(key)
        return self._steps[key]


@pausing_collection()
def _family_of(step: Step, sizes: Split, split: Split) -> Family:
    derivation, program = Derivation(sizes + split), step.program
    own, counts = derivation.sizes[: len(sizes)], derivation.sizes[len(sizes) :]
    if step.member:
        program = step.member.family.program.fill(step.member.family.derivation.replay(own))
    varying = replace(step, program=program, presplit={WHOLE_FEEDS: Sharded(0, tuple(counts))})
    family = Family(varying, derivation)
    derivation.close()
    return family


_balancers: weakref.WeakKeyDictionary[Step, _Balancer | None] = weakref.WeakKeyDictionary()
_variants: weakref.WeakKeyDictionary[Step | Family, _Variants | None] = weakref.WeakKeyDictionary()
