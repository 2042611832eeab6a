"""Warnings about checkpoints."""

import warnings

from dpt.distributed import get_rank
from dpt.tensor.provenance import user_level


def warn(message: str) -> None:
    """On rank 0, and at the script's line, which may be a loop over a loader."""
    if get_rank() == 0:
        warnings.warn(message, RuntimeWarning, stacklevel=user_level())
