"""The device array. Its elements are in host memory, which only queued work may touch."""

import math
import operator
import types

import numpy as np
from numpy.lib.array_utils import byte_bounds

import cupy
from cupy import _cards
from cupy.cuda import Device, MemoryPointer, memory
from cupy.standin import Misuse


class ndarray:
    __array_priority__ = 100
    __hash__ = None
    __slots__ = ("__weakref__", "_host", "base", "data")

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        dtype = np.dtype(dtype)
        if dtype.kind not in "biufcV" or not dtype.isnative:
            raise ValueError(f"Unsupported dtype {dtype}")
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        if strides is not None and memptr is None:
            raise ValueError("The stand-in takes strides only with memptr.")
        if not isinstance(memptr, MemoryPointer | None):
            raise TypeError(f"Cannot convert {type(memptr).__name__} to MemoryPointer")
        nbytes = math.prod(shape) * dtype.itemsize
        self.data, self.base = memory.alloc(nbytes) if memptr is None else memptr, None
        if not nbytes:
            self._host = np.empty(shape, dtype)
            return
        block = self.data.mem._block
        if any(step % dtype.itemsize for step in (self.data.ptr, *(strides or ()))):
            raise Misuse(f"This {dtype} array is misaligned.")
        buffer, offset = (block.bytes, self.data.ptr - block.ptr) if block else (b"", 0)
        self._host = np.ndarray(shape, dtype, buffer, offset, strides, order)

    def _viewing(self, host):
        """The array over `host`, which is a view of this one's elements."""
        view = object.__new__(ndarray)
        view._host, view.base = host, self if self.base is None else self.base
        view.data = self.data
        if host.size:
            block, (low, high) = self.data.mem._block, byte_bounds(host)
            if not block or low < block.ptr or high > block.ptr + block.size:
                raise Misuse("This view reaches outside its allocation.")
            view.data += host.ctypes.data - self.data.ptr
        return view

    def _used(self):
        if self.data.device_id != _cards.current():
            raise ValueError(
                f"The device where the array resides ({self.data.device_id}) is different from "
                f"the current device ({_cards.current()})."
            )
        return self._host

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    device = property(lambda self: Device(self.data.device_id))
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    @property
    def flags(self):
        """There is no `writeable`."""
        flags = self._host.flags
        return types.SimpleNamespace(
            c_contiguous=flags.c_contiguous,
            f_contiguous=flags.f_contiguous,
            owndata=self.base is None,
        )

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "stream": cupy.cuda.get_current_stream().ptr or 1,
            "version": 3,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
        }

    def __dlpack_device__(self):
        return 2, self.data.device_id

    # Views.

    def view(self, dtype=None, type=None):
        return self._viewing(self._host.view(self.dtype if dtype is None else dtype))

    def reshape(self, *shape, order="C", copy=None):
        np.broadcast_to(False, self.shape).reshape(*shape)  # refuses a shape that does not fit
        shape = shape[0] if len(shape) == 1 else shape
        source = self.copy(order) if copy else self
        try:
            return source._viewing(source._host.reshape(shape, order=order, copy=False))
        except ValueError:
            if copy is False:
                raise
        return self.copy(order).reshape(shape, order=order)

    def ravel(self, order="C"):
        return self.astype(self.dtype, order, copy=False).reshape(-1, order=order)

    def flatten(self, order="C"):
        return self.copy(order).ravel(order)

    def transpose(self, *axes):
        return self._viewing(self._host.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return self._viewing(self._host.swapaxes(axis1, axis2))

    def squeeze(self, axis=None):
        return self._viewing(self._host.squeeze(axis))

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    # Copies on the device.

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if casting is not None or subok is not None:
            raise TypeError("casting and subok are not supported yet")
        flags = self.flags
        is_ordered = {"C": flags.c_contiguous, "F": flags.f_contiguous}.get(order, True)
        if not copy and is_ordered and np.dtype(dtype) == self.dtype:
            return self
        result = cupy.empty_like(self, dtype, order)
        cupy.copyto(result, self, "unsafe")
        return result

    def fill(self, value):
        if not isinstance(value, ndarray):
            value = np.asarray(value, self.dtype)[()]
        if value.shape:
            raise ValueError(f"non-scalar {type(value).__module__}.ndarray cannot be used for fill")
        if not isinstance(value, ndarray) and value == 0 and self.flags.c_contiguous:
            value = 0  # CuPy clears the bytes, also for -0.0
        cupy.copyto(self, value, "unsafe")

    # Copies to and from the host.

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            out = np.empty(self.shape, self.dtype, order=order)
        self._check_host_twin(out)
        if not out.flags.forc:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        if self.size:
            with self.device, stream or cupy.cuda.get_current_stream() as stream:
                dense = self.astype(self.dtype, "C" if out.flags.c_contiguous else "F", copy=False)
                dense.data.copy_to_host_async(out.ctypes.data, self.nbytes)
                if blocking and not stream._queue.last.done:
                    stream.synchronize()
        return out

    def set(self, arr, stream=None):
        self._check_host_twin(arr)
        if not self._host.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        arr = np.asarray(arr, order="C" if self.flags.c_contiguous else "F")
        with self.device:
            self.data.copy_from_host_async(arr.ctypes.data, self.nbytes, stream)

    def _check_host_twin(self, host):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"Only a numpy.ndarray of {self.dtype} can be copied to or from this.")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {host.shape}")

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def tobytes(self, order="C"):
        return self.get().tobytes(order)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __repr__(self):
        return repr(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __reduce__(self):
        return cupy.array, (self.get(),)

    def __deepcopy__(self, memo):
        return self.copy()

    # NumPy hands its calls over, but never converts.

    def __array__(self, dtype=None, copy=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if not hasattr(cupy, ufunc.__name__):
            return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        if ufunc.__name__.startswith(("greater", "less", "equal", "not_equal")):
            inputs = [x.item() if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        return getattr(getattr(cupy, ufunc.__name__), method)(*inputs, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        module = cupy.linalg if func.__module__ == "numpy.linalg" else cupy
        if not hasattr(module, func.__name__) or np.ndarray in types:
            return NotImplemented
        return getattr(module, func.__name__)(*args, **kwargs)
