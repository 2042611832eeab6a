"""Lets a check of equivalence see values that a step does not return."""

from collections.abc import Callable

from dpt.tensor.tensor import Tensor

listener: Callable[[str, str, Tensor | float], None] | None = None
"""Set only while a check runs."""


def is_active() -> bool:
    """Whether a check is running, in which case nothing should be saved."""
    return listener is not None


def note(kind: str, name: str, value: Tensor | float) -> None:
    """Have the check compare `value`, a "gradient" or a "hyperparameter", between its runs."""
    if listener is not None:
        listener(kind, name, value)
