import numpy as np
import pytest

import dpt
from dpt.io import DataLoader, TensorDataset

pd = pytest.importorskip("pandas")


@pytest.fixture
def frame():
    """Its labels are not its positions, as after a sort or a filter."""
    columns = {"x": [0.5, 1.5, 2.5], "flag": [True, False, True], "name": ["a", "b", "c"]}
    return pd.DataFrame({**columns, "y": pd.array([7, 8, 9], "Int64")}, index=[2, 0, 5])


def test_a_frame_is_a_matrix_and_a_series_a_vector(frame):
    ((x, y),) = DataLoader(TensorDataset([frame[["x", "flag", "y"]], frame["y"]]), batch_size=3)
    assert x.tolist() == [[0.5, 1, 7], [1.5, 0, 8], [2.5, 1, 9]]
    assert (y.tolist(), y.dtype) == ([7, 8, 9], np.int64)


@pytest.mark.parametrize("transform", [None, lambda sample, rng: sample])
def test_a_frames_sample_is_a_dict_by_column(frame, transform):
    batch, _ = DataLoader(frame, batch_size=2, transform=transform)
    assert batch.pop("name") == ["a", "b"]
    columns = {name: x.tolist() for name, x in batch.items()}
    assert columns == {"x": [0.5, 1.5], "flag": [True, False], "y": [7, 8]}


def test_subsets_go_by_position(frame):
    assert list(dpt.io.Subset(frame["y"], pd.Series([2, 0], index=[5, 6]))) == [9, 7]
    parts = dpt.io.random_split(frame, [2, 1])
    assert sorted(row["name"] for part in parts for row in part) == ["a", "b", "c"]


def test_mistakes(frame):
    with pytest.raises(TypeError, match="column 'name' holds something other than numbers"):
        TensorDataset([frame])
    with pytest.raises(ValueError, match="several columns named 'x'"):
        DataLoader(frame[["x", "x"]])
