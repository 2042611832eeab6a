"""Turns other libraries' arrays and tables into NumPy's, without importing those libraries."""

import numbers
from typing import Any

import numpy as np


def is_array(item: object) -> bool:
    """Whether it is an array of NumPy, JAX, PyTorch or the like, or a pandas frame or series."""
    return isinstance(item, np.ndarray) or is_foreign(item)


def is_foreign(item: object) -> bool:
    return (
        hasattr(type(item), "__array__")
        and not isinstance(item, np.ndarray | np.generic)
        and not any(cls.__module__.startswith("dpt.") for cls in type(item).__mro__)
    )


def is_pandas(item: object) -> bool:
    return hasattr(type(item), "iloc")


def columns_of(frame: Any) -> dict[Any, np.ndarray]:
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"The frame has several columns named {repeated!r}. Rename or drop one.")
    return {name: _column(series) for name, series in frame.items()}


def as_array(item: Any) -> np.ndarray:
    """A frame becomes a matrix. An array or a memory map is not copied."""
    if not is_pandas(item):
        return np.asarray(item)
    if item.ndim == 1:
        return _column(item)
    columns = [(name, _column(series)) for name, series in item.items()]
    for name, column in columns:
        if column.dtype.kind not in "biuf":
            raise TypeError(
                f"The frame's column {name!r} holds something other than numbers, such as text, "
                "dates or missing values. Encode it, fill it or drop it."
            )
    return np.column_stack([column for _, column in columns])


def _column(series: Any) -> np.ndarray:
    column = np.asarray(series)
    if column.dtype == object and all(isinstance(x, numbers.Real | np.bool_) for x in column):
        return np.array(column.tolist())
    return column
