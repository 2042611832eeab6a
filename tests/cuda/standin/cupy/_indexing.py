"""Indexing. As in CuPy, an index array that is out of bounds wraps round with no error."""

import operator

import numpy as np

from cupy._array import ndarray
from cupy._creation import array, asarray, copyto
from cupy._forward import compute, compute_now, launch, rehearse, require_device


def getitem(a, key):
    key = _prepared(key)
    if not _has_arrays(key):
        return a._viewing(a._host[key if ... in key else (*key, ...)])  # never a scalar
    return compute(lambda a, key: a[_wrapped(a, key)], a, key)


def setitem(a, key, value):
    key = _prepared(key)
    if _has_arrays(key):
        scatter(operator.setitem, a, key, value)
    elif isinstance(value, ndarray):
        copyto(getitem(a, key), value, "unsafe")
    else:
        getitem(a, key).fill(value)


def scatter(write, a, key, value):
    def work(a, key, value):
        key = _wrapped(a, key)
        if len(key) == 1 and isinstance(key[0], np.ndarray):  # a GPU promises no order
            value = np.broadcast_to(value, key[0].shape + a.shape[1:])
            backwards = (slice(None, None, -1),) * key[0].ndim
            key, value = key[0][backwards], value[backwards]
        write(a, key, value)

    arguments = a, _prepared(key), asarray(value, a.dtype)
    rehearse(work, *arguments)
    launch(work, *arguments)


def take(a, indices, axis=None, out=None):
    require_device(a)
    if not isinstance(indices, ndarray) and not np.isscalar(indices):
        indices = array(indices, int)
    return compute(np.take, a, indices, axis, mode="wrap", out=out)


def take_along_axis(a, indices, axis):
    require_device(a, indices)
    return compute(lambda a, i: np.take_along_axis(a, i % a.shape[axis], axis), a, indices)


def _prepared(key):
    """Index arrays are uploaded, and masks become positions, for which the host has to wait."""
    parts = []
    for part in key if isinstance(key, tuple) else [key]:
        if isinstance(part, list | np.ndarray):
            part = array(part, None if np.size(part) else int)
        if isinstance(part, ndarray) and part.dtype.kind not in "biu":
            raise IndexError("arrays used as indices must be of integer or boolean type.")
        is_mask = isinstance(part, ndarray) and part.dtype == bool
        parts += compute_now(np.nonzero, part) if is_mask else [part]
    return tuple(parts)


def _has_arrays(key):
    return any(isinstance(part, ndarray) for part in key)


def _wrapped(a, key):
    named = sum(part is not None and part is not ... for part in key)
    parts, axis = [], 0
    for part in key:
        is_array = isinstance(part, np.ndarray)
        parts.append(np.asarray(part.astype(int) % a.shape[axis]) if is_array else part)
        axis += a.ndim - named if part is ... else part is not None
    return tuple(parts)
