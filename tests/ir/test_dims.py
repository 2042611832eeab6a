import itertools

import numpy as np
import pytest

from dpt.ir.dims import Symbol, broadcast_shapes, derive, substitute
from dpt.ir.placement import split_evenly

N, M = Symbol("n"), Symbol("m")


def test_expressions_print_and_evaluate():
    size = derive("max", (2 * N + 1) // 3, 10 - M)
    assert repr(size) == "max((((n * 2) + 1) // 3), (10 - m))"
    assert substitute((size, (N, 7)), {N: 7, M: 8}) == (5, (7, 7))


def test_broadcasting_is_numpys():
    shapes = [shape for rank in range(3) for shape in itertools.product([0, 1, 2], repeat=rank)]
    for group in itertools.product(shapes, repeat=3):
        try:
            expected = np.broadcast_shapes(*group)
        except ValueError:
            with pytest.raises(ValueError, match="do not broadcast"):
                broadcast_shapes(*group)
        else:
            assert broadcast_shapes(*group) == expected


def test_a_symbol_beats_one_and_yields_to_a_size():
    assert broadcast_shapes((N, 1, M), (1, N, 4)) == (N, N, 4)


def test_rows_are_dealt_in_order():
    assert [split_evenly(rows, 3).split for rows in (0, 2, 7)] == [(0, 0, 0), (1, 1, 0), (3, 2, 2)]
    assert split_evenly(7, 3).span(1) == slice(3, 5)
