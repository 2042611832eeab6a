"""Limits the threads of matrix products for the length of a step."""

import functools
from typing import Any

import threadpoolctl


class blas_threads:
    """With None, leaves them as they are."""

    def __init__(self, count: int | None) -> None:
        self._count = count

    def __enter__(self) -> None:
        libraries = _libraries() if self._count else []
        self._before = [(blas, blas.get_num_threads()) for blas in libraries]
        for blas, _ in self._before:
            blas.set_num_threads(self._count)

    def __exit__(self, *exception: object) -> None:
        for blas, threads in self._before:
            blas.set_num_threads(threads)


@functools.cache
def _libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
