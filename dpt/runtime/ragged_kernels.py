"""Says where attention on ragged batches has a kernel."""

from numpy.typing import DTypeLike

from dpt.backends.cpu.kernels import can_build
from dpt.runtime.tracing.tracer import Tracer
from dpt.tensor import dtypes
from dpt.tensor.device import HOST
from dpt.tensor.mode import current_device, mode


def can_skip_padding(dtype: DTypeLike = "float32") -> bool:
    """Whether a transformer of that type is faster on a ragged batch than on a padded one, here.

    It is on a CPU, in eager code, a traced step or a compiled function, unless the type is float64.
    Elsewhere ragged attention gives the same results by padding its inputs.

    Example:
        >>> F.can_skip_padding("float64")
        False
    """
    recorder = mode.recorder
    is_run_here = recorder is None or (isinstance(recorder, Tracer) and not recorder.can_read)
    is_narrow = dtypes.as_dtype(dtype) != dtypes.float64
    return is_run_here and is_narrow and current_device() is HOST and can_build()
