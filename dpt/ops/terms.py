"""The op that keeps a sum over the workers as its terms, so that it need not be taken yet."""

from typing import Any

from dpt.ir.op import Draw, Op, Sample, Type


def _terms(xp: Any, x: Any, count: int) -> Any:
    terms = xp.zeros((count, *x.shape), x.dtype)
    terms[0] = x
    return terms


TERMS = Op(
    "terms",
    lambda x, count: Type((count, *x.shape), x.dtype),
    _terms,
    samples=[Sample(Draw((5, 3)), count=1)],
)
"""Any `count` terms that add up to x. With as many shards, each gives the one that it has."""
