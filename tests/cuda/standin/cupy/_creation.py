"""New arrays, and copies between arrays."""

import numpy as np

from cupy import _blocks
from cupy._array import ndarray
from cupy._forward import compute, launch, mapped, require_device
from cupy.cuda.stream import _current_queue, get_current_stream


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def zeros(shape, dtype=float, order="C"):
    return full(shape, 0, np.dtype(dtype), order)


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, np.dtype(dtype), order)


def full(shape, fill_value, dtype=None, order="C"):
    if dtype is None:
        dtype = (fill_value if isinstance(fill_value, ndarray) else np.array(fill_value)).dtype
    return _filled(ndarray(shape, dtype, order=order), fill_value)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    require_device(prototype)
    model = np.empty_like(prototype._host, dtype, order, shape=shape)
    memory = ndarray(model.size, model.dtype).data
    return ndarray(model.shape, model.dtype, memory, model.strides)


def zeros_like(a, dtype=None, order="K", subok=None, shape=None):
    return full_like(a, 0, dtype, order, subok, shape)


def ones_like(a, dtype=None, order="K", subok=None, shape=None):
    return full_like(a, 1, dtype, order, subok, shape)


def full_like(a, fill_value, dtype=None, order="K", subok=None, shape=None):
    return _filled(empty_like(a, dtype, order, subok, shape), fill_value)


def _filled(array, value):
    copyto(array, value, "unsafe")
    return array


def arange(start, stop=None, step=1, dtype=None):
    ends = mapped(ndarray.item, [start] if stop is None else [start, stop])
    return compute(np.arange, *ends, step=step, dtype=dtype)


def eye(N, M=None, k=0, dtype=float, order="C"):
    return compute(np.eye, N, M, k, dtype).astype(dtype, order, copy=False)


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    if isinstance(obj, list | tuple) and obj and all(isinstance(x, ndarray) for x in obj):
        obj = compute(np.stack, obj)
    if isinstance(obj, ndarray):
        result = obj.astype(obj.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
        padding = (1,) * (ndmin - result.ndim)
        return result.reshape(padding + result.shape) if padding else result
    host = np.array(obj, dtype, copy=None, ndmin=ndmin)
    if order not in ("C", "F"):
        order = "F" if host.flags.fnc else "C"
    result = ndarray(host.shape, host.dtype.newbyteorder("="), order=order)
    if not host.ndim:  # passed as a kernel's argument, so a capture freezes it
        result.fill(host)
        return result
    host = np.asarray(host, result.dtype, order)
    result.set(host)
    if host.size and _blocks.find(host.ctypes.data):  # CuPy holds pinned memory until it is read
        _current_queue().add(lambda: host)
    if blocking:
        get_current_stream().synchronize()
    return result


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order, blocking=blocking)


def ascontiguousarray(a, dtype=None):
    require_device(a)
    return array(a, dtype, None, "C", ndmin=1)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if isinstance(a, ndarray):
        return a.get(stream, order, out, blocking)
    return np.asarray(a, order=order)


def copy(a, order="K"):
    require_device(a)
    return a.copy(order)


def copyto(dst, src, casting="same_kind", where=None):
    require_device(dst)
    if isinstance(src, np.ndarray):
        if src.size != 1:
            raise ValueError("non-scalar numpy.ndarray cannot be used for copyto")
        src = src.squeeze()[()]
    if isinstance(src, ndarray):
        extra = max(src.ndim - dst.ndim, 0)
        np.broadcast_to(src._host.squeeze(tuple(range(extra))), dst.shape)
        np.copyto(np.empty(0, dst.dtype), np.empty(0, src.dtype), casting)
    elif np.isscalar(src):
        with np.errstate(all="ignore"):
            np.copyto(np.empty((), dst.dtype), src, casting)
    else:
        raise TypeError(f"Unsupported type {type(src)}")
    if dst.size:
        launch(np.copyto, dst, src, casting, True if where is None else where)
