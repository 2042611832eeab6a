"""Other libraries' arrays are fed as NumPy's are."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dpt


class Foreign:
    """All that dpt sees of an array of JAX or PyTorch."""

    def __init__(self, array):
        self.array, self.ndim = array, array.ndim

    def __array__(self, dtype=None, copy=None):
        return self.array


def mapped(array, folder):
    np.save(path := folder / f"{array.sum()}.npy", array)
    return np.load(path, mmap_mode="r")


KINDS = {
    "foreign": lambda array, folder: Foreign(array),
    "frame": lambda array, folder: pd.DataFrame(array, index=[2, 0, 1]),
    "series": lambda array, folder: pd.Series(array[:, 0], index=[2, 0, 1]),
    "mapped": mapped,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("trace", [True, False])
def test_each_call_feeds_the_new_elements(kind, trace, tmp_path):
    seen = []

    @dpt.data_parallel(trace=trace)
    def double(batch):
        seen.append(type(batch["x"]))
        return batch["x"] * 2

    for start in range(3):
        given = KINDS[kind](np.arange(6, dtype="float32").reshape(3, 2) + start, tmp_path)
        assert_array_equal(double({"x": given}), np.asarray(given) * 2, strict=True)
    assert seen == [dpt.Tensor] * (1 if trace else 3)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_change_in_place_takes_effect(is_captured):
    series = pd.Series([1.0, 2.0])
    step = dpt.data_parallel(lambda *given: dpt.sum(given[0] if given else series))
    arguments = () if is_captured else (series,)
    assert step(*arguments) == 3
    series[0] = 10
    assert step(*arguments) == 12


def test_a_list_of_them_is_a_ragged_batch():
    pool = dpt.data_parallel(lambda tokens: dpt.nn.functional.sequence_pool(tokens, "sum"))
    assert pool([Foreign(np.ones((n, 1))) for n in (3, 1)]).tolist() == [[3], [1]]


def test_a_frame_of_mixed_numbers_is_a_matrix(tmp_path):
    frame = pd.DataFrame({"size": [0.5, 2.0], "is_red": [True, False]})
    layer = dpt.nn.Linear(2, 1)
    expected = layer(np.array([[0.5, 1], [2, 0]])).numpy()
    dpt.jit.save(layer, tmp_path / "model", [frame])
    predictor = dpt.inference.create_predictor(dpt.inference.Config(tmp_path / "model"))
    step = dpt.data_parallel(layer)
    for found in layer(frame), step(frame), step(dpt.io.local(frame)), *predictor.run([frame]):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(TypeError, match="column 'name' holds something other than numbers"):
        step(frame.assign(name=["a", "b"]))


def test_to_tensor_keeps_their_dtype():
    frame = pd.DataFrame({"size": [0.1], "is_red": [True]})
    assert_array_equal(dpt.to_tensor(frame), np.array([[0.1, 1]]), strict=True)
    assert_array_equal(dpt.to_tensor(frame["size"]), np.array([0.1]), strict=True)


def test_a_transform_writes_to_a_copy():
    def cleared(sample, rng):
        sample.array[:] = 0
        return sample

    samples = [Foreign(np.ones(2))]
    assert next(iter(dpt.io.DataLoader(samples, transform=cleared))).tolist() == [[0, 0]]
    assert samples[0].array.tolist() == [1, 1]
