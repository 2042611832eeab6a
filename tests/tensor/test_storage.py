import pickle
from pathlib import Path

import numpy as np

from dpt.tensor.device import ALIGNMENT
from dpt.tensor.storage import Storage


def test_the_buffer_stays_put_and_snapshots_stay_as_they_were():
    storage = Storage(np.zeros(3))
    buffer, first = storage.buffer(), storage.read()
    storage.changed()
    buffer += 1
    second = storage.read()
    storage.write(np.full(3, 2.0))
    assert storage.buffer() is buffer and buffer.ctypes.data % ALIGNMENT == 0
    assert (first[0], second[0], buffer[0]) == (0, 1, 2)


def test_objects_that_the_first_release_pickled_go_on_training():
    kept = pickle.loads(Path(__file__).with_name("version_1.pickle").read_bytes())
    layer, optimizer = kept["layer"], kept["optimizer"]
    assert (layer.weight.tolist(), (kept["number"] * 2).tolist()) == ([[1.5], [1.5]], [2])
    optimizer.minimize(layer(np.ones((1, 2), "float32")).sum())
    assert layer.weight.tolist() == [[0.75], [0.75]]
