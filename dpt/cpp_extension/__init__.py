"""Ops of the user's own, in C++, CUDA or Python."""

from dpt.backends.build import BuildError
from dpt.cpp_extension.compiling import get_build_directory, get_include, load
from dpt.cpp_extension.library import load_library
from dpt.cpp_extension.python_ops import python_op

__all__ = ["BuildError", "get_build_directory", "get_include", "load", "load_library", "python_op"]
