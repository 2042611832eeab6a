import numpy as np

from cupy._forward import require_device


def as_strided(x, shape=None, strides=None):
    require_device(x)
    strides = x.strides if strides is None else strides
    return x._viewing(np.lib.stride_tricks.as_strided(x._host, shape, strides))
