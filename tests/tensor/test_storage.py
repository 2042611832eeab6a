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
