"""The kinds of element type. NumPy does not count bfloat16 as a float, so ask here instead."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BFLOAT16_CHAR = "E"


def kind_of(dtype: DType) -> str:
    """NumPy's letter: "b", "i", "u" or "f"."""
    return "f" if dtype.char == BFLOAT16_CHAR else dtype.kind


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.char == BFLOAT16_CHAR


def is_half(dtype: DType) -> bool:
    return dtype.char in ("e", BFLOAT16_CHAR)


def epsilon(dtype: DType) -> float:
    """The step from 1 to the next float."""
    return 2.0**-7 if dtype.char == BFLOAT16_CHAR else float(np.finfo(dtype).eps)
