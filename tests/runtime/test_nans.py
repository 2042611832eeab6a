"""The check for NaN. It is switched on as a job starts, so its cases run in one."""

import numpy as np
import pytest

import dpt
from dpt import nn
from tests import jobs


def check_cases():
    layer = nn.Linear(1, 1, nn.initializer.Constant(1), nn.initializer.Constant(0))
    reduce = dpt.static.BuildStrategy(reduce_strategy=dpt.static.BuildStrategy.ReduceStrategy(1))
    optimizer = dpt.optimizer.Momentum(2**-10, parameters=layer.parameters())

    @dpt.data_parallel(build_strategy=reduce)
    def step(x):
        masked = dpt.where(x > 99, dpt.log(-x), 0)
        roots = dpt.sqrt(layer(x))
        loss = (roots + masked).mean()
        optimizer.minimize(loss)
        optimizer.clear_grad()
        return loss

    def fails(last_row, message):
        rows = np.array([[1], [4], [last_row]], "float32")
        (batch,) = dpt.io.DataLoader(dpt.io.TensorDataset([rows]), batch_size=3)
        with pytest.raises(FloatingPointError, match=message):
            step(*batch)
        assert layer.weight.item() == 1

    line = rf"test_nans.py:{check_cases.__code__.co_firstlineno + 8}\b"
    fails(-9, rf"first op to produce it was sqrt, for the line .*{line}.* from -9 to 4")
    fails(0, rf"was matmul, for the line .*{line} or its gradient.* to inf")  # 0 times infinity
    fails(np.nan, "already in the input 'x'")
    assert step(np.array([[1], [4], [9]], "float32")).item() == 2
    assert layer.weight.item() < 1


def test_the_first_op_to_produce_a_nan_is_named():
    jobs.run(["--check-nan", __file__], 2)
    jobs.run([__file__], 2, "cpu_num", {"DPT_CHECK_NAN": "1"})


def test_without_the_check_a_nan_passes():
    assert np.isnan(dpt.data_parallel(dpt.sqrt)(-np.ones(1))).all()


if __name__ == "__main__":
    check_cases()
