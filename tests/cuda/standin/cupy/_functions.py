"""CuPy's NumPy-like functions. Each takes only the parameters that CuPy's does."""

import inspect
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


def _forward(names, parameters, run=compute, wrap=lambda function: function):
    """`parameters` is a lambda that has the signature."""
    for name in names.split():
        FUNCTIONS[name] = _forwarded(wrap(getattr(np, name)), inspect.signature(parameters), run)


def _forwarded(function, signature, run):
    def call(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        required = [n for n in given if signature.parameters[n].default is signature.empty]
        first, *others = map(given.pop, required)
        require_device(*(first if isinstance(first, list | tuple) else [first]))
        return run(function, first, *others, **given)

    call.__signature__ = signature
    return call


def _view(function, a, *args, **kwargs):
    view = function(a._host if a.ndim else a._host.reshape(()), *args, **kwargs)
    if not isinstance(view, np.ndarray):  # NumPy made a scalar of a 0-d array
        return a.view()
    view.flags.writeable = True
    return a._viewing(view)


def _method(function, a, *args, **kwargs):
    return getattr(a, function.__name__)(*args, **kwargs)


def _sorting(function, a, **kwargs):
    """CuPy's sorts are stable. Nothing says that Thrust can be captured, so this refuses."""
    if kwargs.pop("kind", None) not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    if a.dtype.name == "bfloat16":
        raise NotImplementedError("Sorting arrays with dtype 'bfloat16' is not supported")
    _current_queue().outside_capture("sorting")
    return compute(function, a, kind="stable", **kwargs)


def _arg(function, a, dtype=None, **kwargs):
    return compute(function, a, **kwargs).astype(dtype or int, copy=False)


_forward(
    "sum prod mean", lambda a, axis=None, dtype=None, out=None, keepdims=False: 0, wrap=widening
)
_forward(
    "var std", lambda a, axis=None, dtype=None, out=None, ddof=0, keepdims=False: 0, wrap=widening
)
_forward("max min amax amin all any", lambda a, axis=None, out=None, keepdims=False: 0)
_forward("argmax argmin", lambda a, axis=None, dtype=None, out=None, keepdims=False: 0, _arg)
_forward("cumsum cumprod", lambda a, axis=None, dtype=None, out=None: 0)
_forward("count_nonzero", lambda a, axis=None: 0)
_forward("sort argsort", lambda a, axis=-1, kind=None: 0, _sorting)
_forward("concatenate stack", lambda tup, axis=0, out=None, *, dtype=None, casting="same_kind": 0)
_forward("roll", lambda a, shift, axis=None: 0)
_forward("tile", lambda A, reps: 0)
_forward("tril triu", lambda m, k=0: 0)
_forward("clip", lambda a, a_min, a_max, out=None: 0)
_forward("round around", lambda a, decimals=0, out=None: 0)
_forward("isclose allclose", lambda a, b, rtol=1e-05, atol=1e-08, equal_nan=False: 0)
_forward("array_equal", lambda a1, a2, equal_nan=False: 0)
_forward("nonzero flatnonzero", lambda a: 0, compute_now)
_forward(
    "unique",
    lambda ar, return_index=False, return_inverse=False, return_counts=False, axis=None: 0,
    compute_now,
)
_forward("flip squeeze", lambda a, axis=None: 0, _view)
_forward("transpose", lambda a, axes=None: 0, _view)
_forward("swapaxes", lambda a, axis1, axis2: 0, _view)
_forward("moveaxis", lambda a, source, destination: 0, _view)
_forward("expand_dims", lambda a, axis: 0, _view)
_forward("broadcast_to", lambda array, shape: 0, _view)
_forward("reshape", lambda a, newshape, order="C", *, copy=None: 0, _method)
_forward("ravel", lambda a, order="C": 0, _method)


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
    if max(x1.ndim, x2.ndim) > 2 and np.result_type(x1.dtype, x2.dtype).name == "bfloat16":
        raise TypeError("CuPy sends a batched bfloat16 product to its kernel for integers.")
    return _product(operator.matmul, x1, x2, out=out)


@_export
def dot(a, b, out=None):
    return _product(np.dot, a, b, out=out)


@_export
def tensordot(a, b, axes=2):
    return _product(np.tensordot, a, b, axes)
