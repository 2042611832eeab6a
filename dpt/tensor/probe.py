"""Lets a check of equivalence take charge of steps, and see values that they do not return."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dpt.ir.program import Value
from dpt.tensor import dtypes
from dpt.tensor.dispatch import constant
from dpt.tensor.mode import mode
from dpt.tensor.recorder import Recorder
from dpt.tensor.tensor import Tensor


@dataclass(frozen=True)
class Call:
    """A step that is about to run, and the two ways to run it."""

    name: str
    eagerly: Callable[[], Any]
    in_parallel: Callable[[], Any]
    state: Mapping[str, Tensor] | None = None
    """Known only for a static program, as are the names of the fetches."""
    fetch_names: Sequence[str] | None = None
    needs_launcher: bool = False


listener: Callable[[str, str, Tensor | float], None] | None = None
runner: Callable[[Call], Any] | None = None
"""Both are set only while a check runs."""

_recorded: list[tuple[str, str, Value]] = []


def is_active() -> bool:
    """Whether a check is running, in which case nothing should be saved."""
    return listener is not None


def note(kind: str, name: str, value: Tensor | float) -> None:
    """Have the check compare `value`, a "gradient" or a "hyperparameter", between its runs."""
    if listener is None:
        return
    if mode.recorder:
        tensor = value if isinstance(value, Tensor) else constant(value, dtypes.float64)
        _recorded.append((kind, name, mode.recorder.value_of(tensor)))
    else:
        listener(kind, name, value)


def noted_in(recorder: Recorder) -> list[tuple[str, str, Value]]:
    """What each run of the recorded program must fetch and note."""
    return [(kind, name, value) for kind, name, value in _recorded if value in recorder.values]


@contextlib.contextmanager
def attached(
    listen: Callable[[str, str, Tensor | float], None], run: Callable[[Call], Any]
) -> Iterator[None]:
    global listener, runner
    if is_active():
        raise RuntimeError("A check is running already; checks cannot be nested.")
    listener, runner = listen, run
    try:
        yield
    finally:
        listener = runner = None
        _recorded.clear()
