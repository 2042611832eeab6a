"""A scheduler's signals, and how workers that get them at different moments act on them together.

A signal is only noted. The next step's handshake tells all workers, so that each of them finds
it at the same point of the script.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from dpt.distributed import get_world_size
from dpt.runtime.step import Step

_BITS = {signal.SIGUSR1: 1, signal.SIGTERM: 2}

received = 0
"""The bits of the signals that this process has had, and that nobody has taken yet."""
_agreed = 0
_earlier_handlers: dict[signal.Signals, Any] = {}

helpers: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()
"""The processes without which the step that is under way cannot end."""

before_step: Callable[[Step | None], None] | None = None
"""Where a signal may be acted on outside the training loop. It gets None for an untraced step."""
before_batch: Callable[[], None] | None = None
"""Likewise, when any loader is asked for a batch."""


def listen() -> None:
    if not _earlier_handlers and _is_main_thread():
        _earlier_handlers.update({number: signal.signal(number, _note) for number in _BITS})


def stop_listening() -> None:
    global received, _agreed, before_step, before_batch
    before_step = before_batch = None
    while _earlier_handlers:
        number, handler = _earlier_handlers.popitem()
        if signal.getsignal(number) is _note:  # or the script has set another since
            signal.signal(number, handler or signal.SIG_DFL)
    received = _agreed = 0


@contextlib.contextmanager
def listening_ends() -> Iterator[None]:
    """Listening that begins in the block ends with it. A signal that nobody took is obeyed then."""
    if _earlier_handlers or not _is_main_thread():
        yield
        return
    try:
        yield
        late = [number for number, bit in _BITS.items() if (received | _agreed) & bit]
        for number in late:
            pass_on(number)
        if signal.SIGTERM in late:
            raise SystemExit(128 + signal.SIGTERM)
    finally:
        if not isinstance(sys.exception(), SystemExit):  # another must not cut the exit short
            stop_listening()


def agree(by_rank: Iterable[int]) -> None:
    """Take note of what each worker had `received` at a handshake."""
    global _agreed
    for bits in by_rank:
        _agreed |= bits


def have_come() -> bool:
    """To this process, or to any other as of the last step."""
    return bool(received or _agreed) and _is_main_thread()


def is_told_to_end() -> bool:
    return bool((received | _agreed) & _BITS[signal.SIGTERM])


def are_pending() -> bool:
    """Whether `take` would return any."""
    return bool(_agreed if get_world_size() > 1 else received) and _is_main_thread()


def take() -> list[signal.Signals]:
    """The signals that all workers know of. Each is returned once."""
    global received, _agreed
    if not (received or _agreed) or not _is_main_thread():
        return []
    known = _agreed if get_world_size() > 1 else received
    received &= ~known
    _agreed = 0
    return [number for number, bit in _BITS.items() if known & bit]


def pass_on(number: signal.Signals) -> None:
    """Call the handler that the script had set, if any."""
    if callable(handler := _earlier_handlers.get(number)):
        handler(number, None)


def _note(number: int, frame: FrameType | None) -> None:
    global received
    received |= _BITS[signal.Signals(number)]
    for process in list(helpers):
        process.send_signal(signal.SIGCONT)  # it may have been stopped


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


os.register_at_fork(after_in_child=stop_listening)  # multiprocessing ends its children by SIGTERM
