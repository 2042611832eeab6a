"""Calls several callbacks in turn."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from dpt.callbacks import Callback
from dpt.hapi.batches import as_fields

C = TypeVar("C", bound=Callback)


class CallbackList:
    def __init__(self, callbacks: Callback | Iterable[Callback] | None) -> None:
        self._callbacks = list(as_fields(callbacks))
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"{callback!r} is not an instance of dpt.callbacks.Callback.")

    def ensure(self, default: C, first: bool = False) -> C:
        """The callback of the class of `default`, which is added if there is none."""
        for callback in self._callbacks:
            if isinstance(callback, type(default)):
                return callback
        self._callbacks.insert(0 if first else len(self._callbacks), default)
        return default

    def attach(self, model: object, **params: Any) -> None:
        self.call("set_model", model)
        self.call("set_params", params)

    def call(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(*arguments)

    def state_dict(self) -> dict[str, Any]:
        return {key: state for key, x in self._by_key().items() if (state := x.state_dict())}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, callback in self._by_key().items():
            if key in state:
                callback.set_state_dict(state[key])

    def _by_key(self) -> dict[str, Callback]:
        """Not by position, so that a resumed script may add or drop a callback."""
        seen, keyed = Counter[str](), {}
        for callback in self._callbacks:
            name = f"{type(callback).__name__} {getattr(callback, 'monitor', '')}".strip()
            seen[name] += 1
            keyed[f"{name} {seen[name]}"] = callback
        return keyed
