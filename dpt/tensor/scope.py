"""Scopes hold the state of static programs by name, so one program can serve several models."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dpt.ir.op import DType
from dpt.ir.program import describe
from dpt.tensor.device import Array, open_device
from dpt.tensor.storage import Storage


class ScopeVariable:
    """A view of one entry of a scope. `np.array` gives its values."""

    def __init__(self, name: str, storage: Storage) -> None:
        self._name = name
        self._storage = storage

    def get_tensor(self) -> "ScopeVariable":
        """The view itself, for programs that are written as for Paddle."""
        return self

    def set(self, array: ArrayLike, place: object = None) -> None:
        """Replace the values. With a `place`, they are copied to it now, and not when needed."""
        values = np.array(array, self._storage.dtype)
        if values.shape != self._storage.shape:
            raise ValueError(
                f"{self._name!r} has shape {list(self._storage.shape)}, not {list(values.shape)}."
            )
        self._storage.write(values if place is None else open_device(str(place)).take(values))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._storage.gathered().read(), dtype)


class Scope:
    """The values of static programs' parameters and other state, by name."""

    def __init__(self) -> None:
        self._storages: dict[str, Storage] = {}

    def find_var(self, name: str) -> ScopeVariable | None:
        """The entry of that name, or None."""
        return ScopeVariable(name, self._storages[name]) if name in self._storages else None


_current = Scope()


def global_scope() -> Scope:
    """The scope that programs use unless they are given another."""
    return _current


@contextlib.contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Make `scope` the global scope inside the block."""
    global _current
    outer, _current = _current, scope
    try:
        yield
    finally:
        _current = outer


@dataclass
class Scoped:
    """The elements of a static program's parameter: whatever a scope holds under its name."""

    name: str
    shape: tuple[int, ...]
    dtype: DType

    def storage(self, scope: Scope) -> Storage:
        storage = scope._storages.get(self.name)
        if storage is None:
            raise RuntimeError(
                f"{self.name!r} has no value in this scope. Run the start-up program first: "
                "executor.run(dpt.static.default_startup_program())."
            )
        if not self._fits(storage):
            raise RuntimeError(
                f"{self.name!r} is {describe(self)}, but the scope holds {describe(storage)} under "
                "that name. Run this program's start-up program, or give it a Scope of its own."
            )
        return storage

    def store(self, scope: Scope, array: Array) -> None:
        if self.name in scope._storages and self._fits(scope._storages[self.name]):
            scope._storages[self.name].write(array)
        else:
            scope._storages[self.name] = Storage(array)

    def read(self) -> np.ndarray:
        return self.storage(_current).gathered().read()

    def _fits(self, storage: Storage) -> bool:
        return (storage.shape, storage.dtype) == (self.shape, self.dtype)
