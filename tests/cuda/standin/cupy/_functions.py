"""CuPy's NumPy-like functions. Which arguments they take is for the real CuPy to judge."""

import functools
import operator

import numpy as np

from cupy._array import ndarray
from cupy._creation import array, asarray
from cupy._forward import (
    compute,
    compute_now,
    refuse_in_capture,
    require_device,
    widening,
)
from cupy._ufuncs import weakened
from cupy.cuda.stream import _current_queue

FUNCTIONS = {}


def _export(function):
    FUNCTIONS[function.__name__] = function
    return function


def _forward(names, run=compute, wrap=lambda function: function):
    for name in names.split():
        FUNCTIONS[name] = functools.partial(_forwarded, run, wrap(getattr(np, name)))


def _forwarded(run, function, first, *args, **kwargs):
    require_device(*(first if isinstance(first, list | tuple) else [first]))
    return run(function, first, *args, **kwargs)


def _view(function, a, *args, **kwargs):
    view = function(a._host if a.ndim else a._host.reshape(()), *args, **kwargs)
    if not isinstance(view, np.ndarray):  # NumPy made a scalar of a 0-d array
        return a.view()
    view.flags.writeable = True
    return a._viewing(view)


def _method(function, a, *args, **kwargs):
    return getattr(a, function.__name__)(*args, **kwargs)


def _sorting(function, a, axis=-1, kind=None):
    """CuPy's sorts are stable. Nothing says that Thrust can be captured, so this refuses."""
    _current_queue().outside_capture("sorting")
    return compute(function, a, axis, kind="stable")


def _arg(function, a, axis=None, dtype=None, out=None, keepdims=False):
    return compute(function, a, axis, out=out, keepdims=keepdims).astype(dtype or int, copy=False)


_forward("sum prod mean var std", wrap=widening)
_forward("max min amax amin all any cumsum cumprod count_nonzero concatenate stack roll tile")
_forward("tril triu clip round around isclose allclose array_equal")
_forward("argmax argmin", _arg)
_forward("sort argsort", _sorting)
_forward("nonzero flatnonzero unique", compute_now)
_forward("flip squeeze transpose swapaxes moveaxis expand_dims broadcast_to", _view)
_forward("reshape ravel", _method)


@_export
def shape(a):
    return a.shape if isinstance(a, ndarray) else np.shape(a)


@_export
def ndim(a):
    return len(shape(a))


@_export
def size(a, axis=None):
    return a.size if axis is None else a.shape[axis]


@_export
def result_type(*arrays_and_dtypes):
    return np.result_type(*(x.dtype if isinstance(x, ndarray) else x for x in arrays_and_dtypes))


@_export
def where(condition, x=None, y=None):
    require_device(condition)
    if x is None and y is None:
        return compute_now(np.nonzero, condition)
    return compute(np.where, condition, *weakened([x, y]))


@_export
def searchsorted(a, v, side="left", sorter=None):
    require_device(a, v)
    return compute(np.searchsorted, a, v, side, sorter)


@_export
def bincount(x, weights=None, minlength=None):
    require_device(x)
    return compute_now(np.bincount, x, weights, minlength or 0)


@_export
def pad(array, pad_width, mode="constant", **kwargs):
    require_device(array)
    return compute(np.pad, array, np.asarray(pad_width).tolist(), mode, **kwargs)


@_export
def repeat(a, repeats, axis=None):
    require_device(a)
    if isinstance(repeats, list | tuple):
        repeats = array(repeats, int)
    return (compute_now if isinstance(repeats, ndarray) else compute)(np.repeat, a, repeats, axis)


@_export
def split(ary, indices_or_sections, axis=0):
    return [ary._viewing(part) for part in np.split(ary._host, indices_or_sections, axis)]


@_export
def atleast_1d(*arys):
    arrays = [x if x.ndim else x.reshape(1) for x in map(asarray, arys)]
    return arrays[0] if len(arrays) == 1 else arrays


def _product(function, a, b, *args, out=None):
    require_device(a, b)
    if np.result_type(a.dtype, b.dtype).kind not in "biu":
        refuse_in_capture("cuBLAS")
    return compute(widening(function), a, b, *args, out=out)


@_export
def matmul(x1, x2, /, out=None):
    require_device(x1, x2)
    return _product(operator.matmul, x1, x2, out=out)


@_export
def dot(a, b, out=None):
    return _product(np.dot, a, b, out=out)


@_export
def tensordot(a, b, axes=2):
    return _product(np.tensordot, a, b, axes)
