"""Runs a NumPy function as device work."""

import importlib
import warnings

import numpy as np

from cupy._array import ndarray
from cupy.cuda.stream import _current_queue


def dtype_named(name):
    """ml_dtypes takes a second to import, so only a job that uses bfloat16 does."""
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def mapped(change, value):
    """`value` with `change` applied to every device array in it."""
    if isinstance(value, ndarray):
        return change(value)
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(change, x) for x in value)
    if isinstance(value, dict):
        return {name: mapped(change, x) for name, x in value.items()}
    return value


def require_device(*arrays):
    for array in arrays:
        if not isinstance(array, ndarray):
            raise TypeError(f"Unsupported type {type(array)}: a cupy.ndarray is needed")


def launch(function, *args, **kwargs):
    """Queue a call for its effect."""
    blocks = []

    def host(array):
        blocks.extend([array.data.mem._block] if array.size else [])
        return array._used()

    args, kwargs = mapped(host, (args, kwargs))
    _current_queue().launch(lambda: _quietly(function, *args, **kwargs), blocks)


def rehearse(function, *args, **kwargs):
    """The call on zeros, which shows its errors and the shape and type of its result."""
    args, kwargs = mapped(lambda array: np.zeros(array.shape, array.dtype), (args, kwargs))
    return _quietly(function, *args, **kwargs)


def compute(function, *args, out=None, **kwargs):
    """Queue a call whose result's shape does not depend on the elements."""
    return _into(out, rehearse(function, *args, **kwargs), function, args, kwargs)


def compute_now(function, *args, out=None, **kwargs):
    """The result's shape depends on the elements, so the host has to wait for them."""
    host_args, host_kwargs = mapped(ndarray.get, (args, kwargs))
    return _into(out, _quietly(function, *host_args, **host_kwargs), function, args, kwargs)


def _into(out, model, function, args, kwargs):
    is_many = isinstance(model, tuple)
    if out is None:
        targets = [
            ndarray(x.shape, x.dtype) for x in map(np.asarray, model if is_many else [model])
        ]
    else:
        require_device(out)
        if np.broadcast_shapes(out.shape, np.shape(model)) != out.shape:
            raise ValueError("Out shape is mismatched")
        targets = [out]

    def store(targets, args, kwargs):
        results = function(*args, **kwargs)
        for target, result in zip(targets, results if is_many else [results], strict=True):
            target[...] = result

    if any(target.size for target in targets):
        launch(store, targets, args, kwargs)
    return tuple(targets) if is_many else targets[0]


def _quietly(function, *args, **kwargs):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*args, **kwargs)


def widening(function):
    """CuPy accumulates 16-bit floats in 32 bits."""

    def widened(*args, **kwargs):
        arrays = [x for x in args if isinstance(x, np.ndarray)]
        if kwargs.get("dtype") or any(x.dtype.name not in ("float16", "bfloat16") for x in arrays):
            return function(*args, **kwargs)
        wide = [x.astype("float32") if isinstance(x, np.ndarray) else x for x in args]
        return function(*wide, **kwargs).astype(np.result_type(*arrays))

    return widened


def refuse_in_capture(library):
    if _current_queue().capture:
        raise NotImplementedError(
            f"calling {library} API during stream capture is currently unsupported"
        )
