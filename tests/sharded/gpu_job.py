"""Trains with sharded weights on GPUs, and compares that with whole ones."""

import os
import sys

from numpy.testing import assert_allclose, assert_array_equal

import dpt
from tests.sharded.training import SHARDED, Run

dpt.set_default_dtype("float64")
for shards, compare in (("", assert_allclose), ("2", assert_array_equal)):
    os.environ["DPT_BITWISE_SHARDS"] = shards
    results = []
    for strategy in (None, SHARDED):
        run = Run(strategy)
        results.append([*run.train(), *run.weights()])
    compare(*results)
print("passed", file=sys.stderr)
