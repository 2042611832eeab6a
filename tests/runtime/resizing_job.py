"""Trains on batches of many sizes, with resized steps and with fresh ones."""

import sys

import dpt
from dpt.distributed import get_rank
from tests.runtime import resizing_cases as cases

SHAPES = cases.SHAPES[:6]


def loaded(ids):
    """Each worker reads only its rows."""
    return next(iter(dpt.io.DataLoader(list(ids), batch_size=len(ids))))


how, *names = sys.argv[1:]
static = dpt.static
options = {
    "plain": {},
    "loader": {"as_batch": loaded},
    "micro-batches": {"micro_batches": 2},
    "sharded": {"build_strategy": static.BuildStrategy(shard_parameters=True)},
}[how]
for name in names:
    expected, _ = cases.train(name, lambda: True, SHAPES, **options)
    # Rank 1 shows that workers match whether their steps are resized or traced.
    found, runs = cases.train(name, lambda: get_rank() == 1, SHAPES, **options)
    assert found == expected, name
    assert get_rank() == 1 or runs == (2, 2), (name, runs)
print("same")
