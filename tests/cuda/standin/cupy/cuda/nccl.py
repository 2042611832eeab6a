"""Without the library, CuPy's module still imports, but has no functions."""

import warnings

from cupy import _nccl, standin

_NAMES = "NcclCommunicator NcclError get_unique_id get_version groupEnd groupStart"

available = standin.has_nccl()
if available:
    globals().update(_nccl.CONSTANTS, **{name: getattr(_nccl, name) for name in _NAMES.split()})
else:
    warnings.warn("nccl library could not be loaded.", stacklevel=1)
