import pickle

import pytest

from dpt.ir.op import Op
from dpt.ir.placement import PARTIAL, split_evenly
from dpt.ir.program import Program, Value
from dpt.ir.structural import FEED, FETCH
from dpt.ops.reductions import SUM
from dpt.tensor.dtypes import float32


def total(shape=(1, 2)):
    program = Program()
    x = program.add(FEED, (), Value("x", (5, 2), float32, split_evenly(5, 2)), name="x")
    program.add(FETCH, [program.add(SUM, [x], Value("y", shape, float32, PARTIAL), axes=(0,))])
    return program


def test_it_prints_shapes_types_and_placements():
    assert str(total()).splitlines() == [
        "x: float32[5, 2] Sharded(0, 3+2) = feed(name='x')",
        "y: float32[1, 2] Partial = sum(x, axes=(0,))",
        "fetch(y)",
    ]


def test_verify_finds_each_kind_of_fault():
    total().verify()
    feed, add_up, _ = total()
    for program, message in [
        (Program([add_up, feed]), "before it is defined"),
        (Program([feed, add_up, add_up]), "defines a value again"),
        (total(shape=(2,)), r"should give float32\[1, 2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            program.verify()


def test_a_pickled_program_has_the_registered_ops():
    copy = pickle.loads(pickle.dumps(total()))
    copy.verify()
    assert [operation.op for operation in copy] == [FEED, SUM, FETCH]


def test_an_ops_name_is_taken_once():
    with pytest.raises(ValueError, match="'sum' exists"):
        Op("sum")
