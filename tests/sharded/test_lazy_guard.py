"""Under `LazyGuard` weights take no memory, and have the values that they would have without."""

import contextlib
import copy
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dpt
from dpt import nn
from dpt.nn import initializer


class Scaled(initializer.Initializer):
    def forward(self, param):
        param.set_value(dpt.rand(param.shape) * 3 - dpt.arange(param.shape[1]))


def with_and_without(build):
    """Each result comes with the next random number."""
    for block in (dpt.LazyGuard, contextlib.nullcontext):
        dpt.seed(5)
        with block():
            built = build()
        yield built, float(dpt.rand([]))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("dpt.tensor.lazy._BLOCK_ELEMENTS", 100)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize(
    ("fill", "stays_lazy"),
    [
        (initializer.XavierUniform(), True),
        (initializer.KaimingNormal(), True),
        (initializer.TruncatedNormal(1, 0.1), True),
        (Scaled(), True),
        (initializer.Orthogonal(), False),
        (initializer.Constant(2), False),
    ],
)
def test_first_values_have_the_same_bits(fill, stays_lazy, dtype):
    runs = with_and_without(lambda: dpt.create_parameter([23, 23], dtype, attr=fill))
    (lazy, after_lazy), (eager, after_eager) = runs
    assert bool(lazy._storage().lazy) == stays_lazy
    assert_array_equal(lazy._storage().rows(slice(5, 12)), eager.numpy()[5:12], strict=True)
    assert_array_equal(lazy.numpy(), eager.numpy(), strict=True)
    assert after_lazy == after_eager


def test_layers_that_are_changed_copied_and_cast():
    def build():
        words, filters = nn.Embedding(40, 7, padding_idx=3), nn.Conv2D(3, 9, 3)
        with dpt.no_grad():
            filters.weight.scale_(0.5)
        twin = copy.deepcopy(filters)
        initializer.Normal()(filters.weight)
        return nn.Sequential(words, filters, twin, nn.TransformerEncoderLayer(8, 2, 20))

    (lazy, _), (eager, _) = with_and_without(build)
    lazy, eager = lazy.astype("float64"), eager.astype("float64")
    assert all(x._storage().lazy for x in lazy.parameters() if x.ndim > 1)
    for ours, theirs in zip(lazy.parameters(), eager.parameters(), strict=True):
        assert_array_equal(pickle.loads(pickle.dumps(ours)), theirs)
        ours.initialize()
        assert not ours._storage().lazy
        assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_gradients_work_inside_the_block():
    def gradient():
        layer = nn.Linear(4, 3)
        (layer(dpt.rand([5, 4])) * layer.weight[0]).square().sum().backward()
        return layer.weight.grad

    (lazy, _), (eager, _) = with_and_without(gradient)
    assert_array_equal(lazy, eager)


def test_a_huge_table_takes_no_memory():
    tracemalloc.start()
    try:
        with dpt.LazyGuard():
            table = nn.Embedding(10**9, 256, padding_idx=-1, sparse=True)
        last_rows = table.weight._storage().rows(slice(10**9 - 2, 10**9))
        assert tracemalloc.get_traced_memory()[1] < 10**7  # Python's own tables may grow by 1 MB
    finally:
        tracemalloc.stop()
    assert np.count_nonzero(last_rows, axis=1).tolist() == [256, 0]


def test_loaded_tensors_stay_in_the_file_even_if_that_is_replaced(tmp_path):
    saved, path = nn.Linear(30, 7), tmp_path / "weights"
    saved.twin = saved.weight
    dpt.save({"model": saved.state_dict(), "count": dpt.to_tensor(3), "list": np.arange(2)}, path)
    with dpt.LazyGuard():
        layer, state = nn.Linear(30, 7).astype("float64"), dpt.load(path)
    layer.twin = layer.weight
    layer.set_state_dict(state["model"])
    dpt.save({}, path)
    assert (int(state["count"]), state["list"].tolist()) == (3, [0, 1])
    assert layer.weight._storage().lazy
    assert_array_equal(layer.weight.numpy(), saved.weight.numpy().astype("float64"), strict=True)


def test_a_file_that_is_damaged_or_changes_is_an_error(tmp_path):
    dpt.save(nn.Linear(30, 7).state_dict(), path := tmp_path / "weights")
    with dpt.LazyGuard():
        state = dpt.load(path)
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
        os.utime(path, (0, 0))
        with pytest.raises(ValueError, match="changed while it was read"):
            state["weight"].numpy()
        with pytest.raises(ValueError, match="do not match its checksum"):
            dpt.load(path)


def test_a_pretrained_model_with_a_new_head(tmp_path):
    config = {"model_type": "bert", "num_hidden_layers": 1, "hidden_size": 12, "vocab_size": 20}
    dpt.models.from_config(config, intermediate_size=30).save_pretrained(tmp_path)
    runs = with_and_without(lambda: dpt.models.from_pretrained(tmp_path, num_labels=3))
    (lazy, _), (eager, _) = runs
    assert all(x._storage().lazy for x in lazy.parameters() if x.ndim > 1)
    for ours, theirs in zip(lazy.parameters(), eager.parameters(), strict=True):
        assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)
