"""`dpt.jit.compile`, which counts as eager code."""

import tracemalloc

import numpy as np

import dpt
from tests import jobs


def test_it_sees_eager_writes_and_eager_code_sees_its_own():
    total, traced = dpt.zeros([2]), []

    @dpt.jit.compile
    def add(x):
        traced.append(1)
        total.set_value(total + x.sum(0))
        return total * 2

    assert add(np.ones((3, 2), "float32")).tolist() == [6, 6] and total.tolist() == [3, 3]
    total.set_value([10.0, 20.0])
    assert add(np.ones((3, 2), "float32")).tolist() == [26, 46] and total.tolist() == [13, 23]
    assert len(traced) == 1


def test_it_holds_no_second_copy_of_the_weights():
    x = np.ones((1, 1000), "float32")
    tracemalloc.start()
    try:
        layer = dpt.nn.Linear(1000, 2000)
        expected = layer(x).numpy()
        found = [dpt.jit.compile(layer)(x), dpt.data_parallel(layer)(x), dpt.jit.compile(layer)(x)]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(found, [expected] * 3, atol=1e-5)
    assert held < 1.5 * layer.weight.size * 4


ON_RANK_0 = """
import numpy as np, dpt

weight = dpt.create_parameter([], "float32", default_initializer=dpt.nn.initializer.Constant(1))
step = dpt.data_parallel(lambda x: (x * weight).sum())
add = dpt.jit.compile(lambda x: weight.set_value(weight + x.sum()))
(batch,) = dpt.io.DataLoader(np.ones(4, "float32"), batch_size=4)
assert step(np.ones(4, "float32")) == 4
if dpt.distributed.get_rank() == 0:
    add(batch)
assert step(batch) == 20
"""


def test_a_step_starts_from_what_rank_0_wrote_with_a_loaders_whole_batch(tmp_path):
    (tmp_path / "job.py").write_text(ON_RANK_0)
    jobs.run(["job.py"], 2, cwd=tmp_path)
