import numpy as np
import pandas as pd
import pytest

from dpt.io import ConcatDataset, DataLoader, IterableDataset, TensorDataset


def test_samples_come_from_each_data_set_in_turn():
    joined = ConcatDataset([[], range(2), [], pd.Series([2, 3, 4], index=[9, 0, 1])])
    assert [batch.tolist() for batch in DataLoader(joined, batch_size=3)] == [[0, 1, 2], [3, 4]]
    assert (len(joined), joined[-1], joined[-5]) == (5, 4, 0)
    for index in (5, -6):
        with pytest.raises(IndexError, match="outside a data set of 5"):
            joined[index]


@pytest.mark.parametrize(
    "datasets", [[], [IterableDataset()], TensorDataset([np.eye(2)]), np.eye(2)]
)
def test_what_is_no_list_of_data_sets_is_refused(datasets):
    with pytest.raises(TypeError, match=r"ConcatDataset\(\[first, second\]\)"):
        ConcatDataset(datasets)
