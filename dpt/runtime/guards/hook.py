"""Borrows this thread's trace function, which a debugger or a coverage tool may be using."""

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

TraceFunction = Callable[[FrameType, Any, Any], Any]
_TOOL_IDS = 6


def install(trace_function: TraceFunction | None) -> None:
    """The debugger of PyCharm and VS Code wraps `sys.settrace` to warn that it may get lost."""
    holder = getattr(sys.modules.get("pydevd_tracing"), "TracingFunctionHolder", None)
    (getattr(holder, "_original_tracing", None) or sys.settrace)(trace_function)


def can_be_borrowed() -> bool:
    """One that was set from C may be any object, which Python can neither call nor put back."""
    if (current := sys.gettrace()) is not None:
        try:
            inspect.signature(current).bind("frame", "event", "argument")
        except (TypeError, ValueError) as error:
            return isinstance(error, ValueError)  # it has no signature, as with coverage.py's
    return True


def call_with(
    trace_function: TraceFunction, function: Callable[..., Any], *arguments: Any
) -> tuple[Any, bool]:
    """Returns the result, and whether the trace function kept its place to the end."""
    outer = sys.gettrace()
    _announce_interest_in_instructions()
    try:
        install(trace_function)
        result = sys.call_tracing(function, arguments)  # at a debugger's prompt, tracing is off
    except BaseException:
        if sys.gettrace() in (trace_function, None):  # Ctrl-C within it has Python remove it
            install(outer)
        raise
    if is_in_place := sys.gettrace() is trace_function:
        install(outer)
    return result, is_in_place


def _has_other_users() -> bool:
    """Whether a debugger, a profiler or a coverage tool is watching this thread."""
    monitoring = getattr(sys, "monitoring", None)
    tools = map(monitoring.get_tool, range(_TOOL_IDS)) if monitoring else ()
    return bool(sys.gettrace() or sys.getprofile() or any(tools))


def call_untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """To remove the trace function instead would make Python 3.12 rewrite all running code."""
    thread_state, suspend, resume = _c_api()
    thread = thread_state()
    suspend(thread)
    try:
        return function(*arguments)
    finally:
        resume(thread)


@functools.cache
def _c_api() -> tuple[Any, Any, Any]:
    getter, switch = ctypes.PYFUNCTYPE(ctypes.c_void_p), ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    return (
        getter(("PyThreadState_Get", ctypes.pythonapi)),
        switch(("PyThreadState_EnterTracing", ctypes.pythonapi)),
        switch(("PyThreadState_LeaveTracing", ctypes.pythonapi)),
    )


def can_suspend() -> bool:
    try:
        return bool(_c_api()) and not _has_other_users()
    except AttributeError:  # a program that embeds Python may not export them
        return False


def report_instructions(frame: FrameType, is_wanted: bool) -> None:
    """Python 3.12 crashes if a frame asks for them while only another thread has a trace function.

    Later versions turn them off for all frames of a code object once one of them does not ask.
    """
    frame.f_trace_opcodes = is_wanted or sys.version_info >= (3, 13)


def _announce_interest_in_instructions() -> None:
    """Python 3.12 reports none unless some frame has asked before the trace function is set."""
    never_run: Any = (x for x in range(0))
    never_run.gi_frame.f_trace_opcodes = True
    never_run.gi_frame.f_trace_opcodes = False
