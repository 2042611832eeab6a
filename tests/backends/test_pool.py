import numpy as np

from dpt.backends.cpu.pool import Pool

FLOAT = np.dtype("float32")


def test_a_block_is_reused_only_once_its_last_view_is_gone():
    pool = Pool()
    view = pool.empty((1000, 100), FLOAT).T[::2]
    address = view.ctypes.data
    other = pool.empty((1000, 100), FLOAT)
    assert not np.shares_memory(view, other)
    del view
    assert pool.empty((900, 100), FLOAT).ctypes.data == address


def test_growing_sizes_do_not_add_blocks():
    pool = Pool()
    for rows in range(200, 20_000, 100):
        assert pool.empty((rows, 100), FLOAT).shape == (rows, 100)
    assert len(pool._loans) + len(pool._free) == 1
