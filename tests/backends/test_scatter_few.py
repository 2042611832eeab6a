"""A scatter of a few ids into a large table, which counts the uses of their rows alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dpt.backends.cpu.kernels import make
from dpt.backends.cpu.sparse.bags import NATIVE
from dpt.ops.indexing import SCATTER_ADD


@pytest.mark.parametrize("distinct", [1, 20_000])
def test_it_sums_accurately_at_every_run(distinct):
    ids = np.random.default_rng(0).integers(0, distinct, 20_000) * 7
    picked, table = np.full(len(ids), 0.1, "float32"), np.ones(400_000, "float32")
    call = NATIVE[SCATTER_ADD](picked, ids, table, rows=len(table))
    for _ in range(2):
        make(call)
        assert_allclose(table, np.bincount(ids, picked, len(table)), 2e-6)
