"""What calling an op does in this thread: whether it is recorded, where it runs, and how."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dpt.ir.op import DType
from dpt.tensor.device import Device, default_device
from dpt.tensor.recorder import Recorder
from dpt.tensor.replay import Tape


class Mode(threading.local):
    recorder: Recorder[Any] | None = None
    grad_enabled = True
    device: Device | None = None
    """In place of the process's, as while an Executor runs."""
    precision: DType | None = None
    """Under `auto_cast`, the 16-bit type of matrix products."""
    is_lazy = False
    """Under `LazyGuard`."""
    tape: Tape | None = None
    """In eager code, that of the innermost `recompute`."""
    bytes_left: float = math.inf
    """While a model from a file runs, how large an op's results may be."""

    @contextlib.contextmanager
    def using(self, **settings: Any) -> Iterator[None]:
        outer = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(outer)


mode = Mode()


def current_device() -> Device:
    return mode.device or default_device()


def _switch_gradients(enabled: bool) -> bool:
    """Returns the setting that it replaces."""
    previous, mode.grad_enabled = mode.grad_enabled, enabled
    return previous


class _GradientBlock(contextlib.ContextDecorator):
    _enabled: bool

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(_switch_gradients(self._enabled))

    def __exit__(self, *exception: object) -> None:
        mode.grad_enabled = self._outer.pop()

    def _recreate_cm(self) -> _GradientBlock:
        return type(self)()  # a decorated function may run in several threads


class no_grad(_GradientBlock):
    """A block, or as `@no_grad()` a function, whose ops are left out of gradients.

    Example:
        >>> with dpt.no_grad():
        ...     print(nn.Linear(4, 2)(dpt.ones([8, 4])).stop_gradient)
        True
    """

    _enabled = False


class enable_grad(_GradientBlock):
    """A block or a function whose ops take part in gradients, even under `no_grad`."""

    _enabled = True


class set_grad_enabled:
    """Turn gradients on or off in this thread: from now on, for a block, or for a function."""

    def __init__(self, mode: bool) -> None:
        self._block = enable_grad() if mode else no_grad()
        self._replaced: bool | None = _switch_gradients(bool(mode))

    def _undo_call(self) -> None:
        """It turns out not to have been a bare call."""
        if self._replaced is not None:
            mode.grad_enabled, self._replaced = self._replaced, None

    def __enter__(self) -> None:
        self._undo_call()
        self._block.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._block.__exit__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._undo_call()
        return self._block(function)


def is_grad_enabled() -> bool:
    """Whether this thread's ops take part in gradients, as they do outside `no_grad`."""
    return mode.grad_enabled


class LazyGuard:
    """A block in which weights are built and loaded without taking memory yet.

    Their values are the same as without it, and are worked out when they are first read. A step
    with `shard_parameters` does that a few rows at a time, so the model is never whole anywhere.
    `dpt.load` and `from_pretrained` leave tensors in their files until then. Static programs are
    not affected.

    Example:
        >>> with dpt.LazyGuard():
        ...     table = nn.Embedding(10**9, 256)
        >>> table.weight.shape
        [1000000000, 256]
    """

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(mode.is_lazy)
        mode.is_lazy = True

    def __exit__(self, *exception: object) -> None:
        mode.is_lazy = self._outer.pop()


def can_read() -> bool:
    """Whether Python may look at the elements of what it computes."""
    return mode.recorder is None or mode.recorder.can_read
