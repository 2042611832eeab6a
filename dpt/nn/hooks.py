"""Functions that run before or after a layer's `forward`."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from dpt.runtime.tracing.tracer import untraceable
from dpt.tensor.mode import mode

Hook: TypeAlias = Callable[..., Any]


class HookRemoveHelper:
    """Takes a hook off its layer again."""

    def __init__(self, layer: object, attribute: str, hook: Hook) -> None:
        self._layer, self._attribute = layer, attribute
        self._entry = functools.partial(hook)  # an object of its own, should `hook` be added twice
        self._keep(*getattr(layer, attribute), self._entry)

    def remove(self) -> None:
        """Take the hook off. A second call does nothing."""
        self._keep(*(x for x in getattr(self._layer, self._attribute) if x is not self._entry))

    def _keep(self, *hooks: Hook) -> None:
        if mode.recorder and mode.recorder.is_step and not mode.recorder.can_read:
            raise untraceable("A layer's hooks change here", "Add and remove hooks between steps.")
        setattr(self._layer, self._attribute, hooks)
