"""One function for each ONNX operator, in files by kind. `table` says how they are called."""

from dpt.onnx.importing.converters import (  # noqa: F401
    control_flow,
    elementwise,
    indexing,
    networks,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)
from dpt.onnx.importing.converters.table import CONVERTERS

__all__ = ["CONVERTERS", "NEWEST_OPSET", "OLDEST_OPSET"]

OLDEST_OPSET, NEWEST_OPSET = 7, 29
