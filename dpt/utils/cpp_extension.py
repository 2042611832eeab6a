"""Paddle's path to `dpt.cpp_extension`."""

from dpt.cpp_extension import get_build_directory, load

__all__ = ["get_build_directory", "load"]
