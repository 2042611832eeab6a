"""Puts Ctrl-C off while it would leave work half done."""

import _signal  # type: ignore[import-not-found]  # `signal` takes as long as a small update
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any


class HeldInterrupt:
    """A block at whose end an interrupt takes effect, if it came while `is_unsafe()`.

    A second one does not wait.
    """

    _handler: Any = None
    _is_due = False

    def __init__(self, is_unsafe: Callable[[], bool]) -> None:
        self._is_unsafe = is_unsafe

    def __enter__(self) -> None:
        if callable(handler := _signal.getsignal(signal.SIGINT)):
            self._handler = handler
            try:
                _signal.signal(signal.SIGINT, self)
            except ValueError:  # only the main thread is ever interrupted
                self._handler = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._is_due = not self._is_due and self._is_unsafe()
        if not self._is_due:
            try:
                self._handler(number, frame)
            except BaseException:  # it may be on its way into the block, or out
                self._restore()
                raise

    def __exit__(self, *exception: object) -> None:
        if self._handler:
            self._restore()
            if self._is_due:
                self._handler(signal.SIGINT, None)

    def _restore(self) -> None:
        if _signal.getsignal(signal.SIGINT) is self:  # or a handler has set another
            _signal.signal(signal.SIGINT, self._handler)
