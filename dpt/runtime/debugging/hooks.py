"""The hooks through which a check of equivalence takes charge of steps. Otherwise they are None."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dpt.tensor.tensor import Tensor


@dataclass(frozen=True)
class PendingStep:
    """A step that is about to run, and the two ways to run it."""

    name: str
    eagerly: Callable[[], Any]
    in_parallel: Callable[[], Any]
    state: Mapping[str, Tensor] | None = None
    """Known only for a static program, as are the names of the fetches."""
    fetch_names: Sequence[str] | None = None
    needs_launcher: bool = False


around_step: Callable[[PendingStep], Any] | None = None
"""Runs each step, in the way that it chooses, and returns the result."""
before_update: Callable[[Any, list[tuple[Tensor, Tensor]]], None] | None = None
"""Is shown an optimizer and its (parameter, gradient) pairs, inside a step or outside."""
