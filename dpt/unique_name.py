"""Names for variables and layers: fc_0, fc_1, and so on."""

import contextlib
from collections import Counter
from collections.abc import Iterator

__all__ = ["generate", "guard"]

_counts: Counter[str] = Counter()
_prefix = ""


def generate(key: str) -> str:
    """A name that no earlier call gave: `key`, an underscore and a count."""
    _counts[key] += 1
    return f"{_prefix}{key}_{_counts[key] - 1}"


@contextlib.contextmanager
def guard(new_generator: str | None = None) -> Iterator[None]:
    """Count from zero inside the block, putting `new_generator` before each name."""
    global _counts, _prefix
    outer = _counts, _prefix
    _counts, _prefix = Counter(), new_generator or ""
    try:
        yield
    finally:
        _counts, _prefix = outer
