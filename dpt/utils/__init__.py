"""Paddle's paths to `dpt.cpp_extension` and `dpt.unique_name`."""

from dpt.utils import cpp_extension, unique_name

__all__ = ["cpp_extension", "unique_name"]
