"""Reads the operands of the instruction that a traced frame is about to run.

Python shows a trace function each instruction, but has no API for the value stack. That lies in
memory right after the frame's variables. This is the only file that reads it, and it never writes.
No word is taken for an object until a self-test, which only compares addresses, has passed.
"""

import _ctypes
import ctypes
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from dpt.runtime.guards import hook
from dpt.runtime.guards.stack_depth import with_stacks

NULL = object()
"""An empty slot, as beside a callable that is not a method."""

_NEWEST_PYTHON = (3, 15)
_TAG = 3
"""Since Python 3.14 a reference has flags in these bits. With both set, it is a bare number."""
_Words = ctypes.c_size_t * 2**24
_RECORD, _TRACE_FUNCTION = 1, 2
"""Fields of a frame object. The record is the interpreter's own, and holds the slots."""
_LONGEST_HEADER = 16
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class _Layout(NamedTuple):
    """Where a record has its function and its first slot."""

    function: int
    slots: int


class Slots:
    """A frame's variables and cells, and after them its stack. Valid only during its events."""

    def __init__(self, frame: types.FrameType) -> None:
        layout = _layout()
        assert layout
        self._words, self._code = _record_of(frame), frame.f_code
        self._function, self._first = layout

    def __getitem__(self, index: int) -> Any:
        word = self._words[self._first + index]
        if word <= _TAG or word & _TAG == _TAG:
            return NULL
        return _ctypes.PyObj_FromPtr(word & ~_TAG)

    def function(self) -> types.FunctionType:
        return self[self._function - self._first]

    def arguments(self) -> list[Any]:
        """Not from `f_locals`, whose snapshot Python writes back over other threads' changes."""
        code = self._code
        count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC).bit_count()
        found = list(map(self.__getitem__, range(count)))
        if code.co_cellvars:
            return [contents_of(x) if type(x) is types.CellType else x for x in found]
        return found


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return NULL


def can_be_read() -> bool:
    return _layout() is not None


@functools.cache
def _layout() -> _Layout | None:
    if sys.implementation.name != "cpython" or sys.version_info[:2] > _NEWEST_PYTHON:
        return None
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    try:
        layout = _find_layout(object())
        return layout if layout and _passes_self_test(layout) else None
    except RecursionError:  # which says nothing about Python, so it must not be remembered
        raise
    except Exception:  # such as from an audit hook that forbids ctypes
        return None


def _fields_of(frame: types.FrameType) -> Any:
    return _Words.from_address(id(frame) + object.__basicsize__)


def _record_of(frame: types.FrameType) -> Any:
    return _Words.from_address(_fields_of(frame)[_RECORD])


def _find_layout(first_variable: object) -> _Layout | None:
    frame = sys._getframe()
    try:
        # The pointer to the record is followed only if the field after it is in its place.
        trace_function = frame.f_trace
        frame.f_trace = marker = trace_function or (lambda *event: None)
        is_known = _fields_of(frame)[_TRACE_FUNCTION] == id(marker)
        frame.f_trace = trace_function
        header = [x & ~_TAG for x in _record_of(frame)[:_LONGEST_HEADER]] if is_known else []
    finally:
        del frame
    return _Layout(header.index(id(_find_layout)), header.index(id(first_variable)))


def _passes_self_test(layout: _Layout) -> bool:
    """Whether the operands of each `is` in the sample lie where they are expected."""
    left, right = object(), object()
    stacks = {x.offset: stack for x, stack in with_stacks(_sample.__code__) if x.opname == "IS_OP"}
    found = []

    def note(frame: types.FrameType, event: str, argument: Any) -> hook.TraceFunction | None:
        if frame.f_code is not _sample.__code__:
            return None
        frame.f_trace = note
        hook.report_instructions(frame, event != "return")
        if event == "opcode" and frame.f_lasti in stacks:
            places = layout.function, *(layout.slots + i for i in stacks[frame.f_lasti][-2:])
            found.append([_record_of(frame)[i] & ~_TAG for i in places])
        return note

    hook.call_with(note, lambda: list(_sample(left, right)))
    return found == [[id(_sample), id(left), id(right)]] * 5


def _sample(left: object, right: object) -> Iterator[object]:
    """Each construct leaves something else on the stack, or among the variables."""
    yield max(0, left is right, key=lambda _: id(left))
    for _ in "a":
        with memoryview(b""):
            yield left is right
    try:
        raise KeyError(left is right)
    except KeyError:
        yield from [left is right]
    yield dict(*[{} for _ in "a"], named=left is right)
