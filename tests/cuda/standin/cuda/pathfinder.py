"""Finds the stand-in for cuBLAS."""

import types

from cupy import _cublas


class DynamicLibNotFoundError(RuntimeError):
    pass


def load_nvidia_dynamic_lib(libname):
    if libname != "cublas":
        raise DynamicLibNotFoundError(f"There is no stand-in for {libname}.")
    return types.SimpleNamespace(abs_path=_cublas.load())
