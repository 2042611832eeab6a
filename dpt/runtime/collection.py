"""Keeps Python's garbage collector out of tracing and compiling."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 100_000


@contextlib.contextmanager
def pausing_collection() -> Iterator[None]:
    """For work that makes many lasting objects, which the collector would search again and again.

    They would soon set off a full collection, so that is done at the end, and not in a later step.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.collect()
