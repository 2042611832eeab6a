"""A strict stand-in for CuPy 14, for tests on machines with no GPU.

It refuses what CUDA would, and puts off all work for as long as CUDA's rules allow, so that a
missing wait gives wrong numbers. It has only part of CuPy, and `tests/cuda/stubbed` shows whether
the real one takes the same calls. See `cupy.standin` for settings.
"""

import numpy as np

from cupy import _creation, _indexing, _methods, cuda, lib, linalg, standin
from cupy._array import ndarray
from cupy._functions import FUNCTIONS
from cupy._raw import RawKernel, RawModule
from cupy._ufuncs import UFUNCS, ufunc

__version__ = "14.2.0"
__all__ = ["RawKernel", "RawModule", "cuda", "lib", "linalg", "ndarray", "standin", "ufunc"]

_BORROWED = {
    np: """bool_ dtype finfo float16 float32 float64 iinfo inf int8 int16 int32 int64 nan newaxis pi
        promote_types uint8 uint16 uint32 uint64 broadcast_shapes""",
    _creation: """arange array asarray ascontiguousarray asnumpy copy copyto empty empty_like eye
        full full_like ones ones_like zeros zeros_like""",
    _indexing: "take take_along_axis",
}
globals().update(FUNCTIONS | UFUNCS)
globals().update({n: getattr(home, n) for home, names in _BORROWED.items() for n in names.split()})
_methods.attach()


def get_default_memory_pool():
    return cuda.memory._default_pool


def is_available():
    return cuda.is_available()
