"""Where a recorded operation comes from: the user's line, and the forward operation behind it."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from dpt.ir.program import Block, Operation

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_UNRECORDED = contextlib.nullcontext()


class _Provenance(threading.local):
    source: str | None = None
    sequence_number = 0
    block: Block | None = None


provenance = _Provenance()
diagnostics: set[Callable[..., Any]] = set()


def diagnostic(function: F) -> F:
    """Declare that it only finds something to warn of, so no trace depends on what it reads."""
    diagnostics.add(function)
    return function


@contextlib.contextmanager
def attributed_to(source: str | None, sequence_number: int = 0) -> Iterator[None]:
    """The block's operations get these in place of their own, as a gradient's get its op's."""
    outer = provenance.source, provenance.sequence_number
    provenance.source, provenance.sequence_number = source, sequence_number
    try:
        yield
    finally:
        provenance.source, provenance.sequence_number = outer


@contextlib.contextmanager
def within(block: Block | None) -> Iterator[None]:
    outer, provenance.block = provenance.block, block
    try:
        yield
    finally:
        provenance.block = outer


@contextlib.contextmanager
def _differentiating(forward: Operation) -> Iterator[None]:
    block = forward.block and forward.block._replace(is_gradient=True)
    with attributed_to(forward.source, forward.sequence_number), within(block):
        yield


def as_gradient_of(forward: Operation | None) -> contextlib.AbstractContextManager[None]:
    """`forward` is None in eager code."""
    return _differentiating(forward) if forward else _UNRECORDED


def user_line() -> str:
    """The file and line of the innermost caller outside dpt."""
    if provenance.source:
        return provenance.source
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((_PACKAGE_FOLDER, contextlib.__file__)):
        frame = frame.f_back
    return sys.intern(f"{frame.f_code.co_filename}:{frame.f_lineno}") if frame else ""


def user_level() -> int:
    """The `stacklevel` that makes the caller's warning name the innermost line outside dpt."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    return level
