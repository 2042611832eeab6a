"""Warnings about checkpoints."""

import inspect
import warnings

from dpt.distributed import get_rank


def warn(message: str) -> None:
    """On rank 0, and at the script's line, which may be a loop over a loader."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("dpt."):
        frame, level = frame.f_back, level + 1
    if get_rank() == 0:
        warnings.warn(message, RuntimeWarning, stacklevel=level)
