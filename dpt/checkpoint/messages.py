"""Warnings about checkpoints."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

from dpt.distributed import get_rank
from dpt.tensor.provenance import user_level

_thread = threading.local()


def warn(message: str) -> None:
    """On rank 0, and at the script's line, which may be a loop over a loader."""
    if (held := getattr(_thread, "held", None)) is not None:
        held.append(message)
    elif get_rank() == 0:
        warnings.warn(message, RuntimeWarning, stacklevel=user_level())


@contextlib.contextmanager
def held_in(messages: list[str]) -> Iterator[None]:
    """For a thread that is at no line of the script."""
    _thread.held = messages
    try:
        yield
    finally:
        del _thread.held
