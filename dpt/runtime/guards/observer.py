"""Runs a function under `sys.settrace`, and notes what the code it reaches reads and writes."""

import functools
import gc
import inspect
import io
import sys
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from dpt.runtime.guards import frames, hook
from dpt.runtime.guards.calls import Output, Takeover
from dpt.runtime.guards.footprint import Depth, Footprint
from dpt.runtime.guards.frames import Slots
from dpt.runtime.guards.hook import TraceFunction
from dpt.runtime.guards.instructions import Frame, Instruction, instructions_of
from dpt.runtime.guards.locations import is_a
from dpt.runtime.guards.trust import OUTPUT_METHODS, Trust, Unguardable, trust_in
from dpt.tensor.device import Device
from dpt.tensor.provenance import diagnostics
from dpt.tensor.tensor import Tensor


def _call(function: Callable[..., Any], positional: Any, keywords: Any) -> Any:
    """The first frame that is observed, so that the function may be any kind of callable."""
    return function(*positional, **keywords)


class Abandoned(BaseException):
    """Ends a trial before it does what cannot be undone. It passes the function's own handlers."""


class Observer:
    """A trace function that was set already, such as a debugger's, still gets all its events."""

    def __init__(self, is_trial: bool = False) -> None:
        """A trial is a run that may have to be undone."""
        self.footprint = Footprint(is_trial)
        self.unguardable: str | None = None
        """The first thing that the function did which no guard can check, and the remedy."""
        self.is_complete = True
        """False if instructions ran unseen, as when a debugger takes over."""
        self.running: dict[FrameType | None, Frame] = {}
        self._ignoring: FrameType | None = None
        self._engine: set[str | None] = set()
        self._entered: set[tuple[object, type]] = set()
        self._inner_codes: set[int] = set()

    def run(self, function: Callable[..., Any], /, *positional: Any, **keywords: Any) -> Any:
        if not hook.can_be_borrowed():
            self.unguardable = f"a {type(sys.gettrace()).__name__} holds Python's trace function."
        elif not frames.can_be_read():
            self.unguardable = "dpt cannot see what it reads in this build or version of Python."
        if self.unguardable and self.footprint.is_trial:
            raise Abandoned
        if self.unguardable:
            return function(*positional, **keywords)
        ours, collects = self._trace_function(sys.gettrace()), gc.isenabled()
        try:
            gc.disable()  # the finalizers of other objects would pass for part of the function
            result, is_in_place = hook.call_with(ours, _call, function, positional, keywords)
        finally:
            self.let_go()
            if collects:
                gc.enable()
        is_balanced = bool(self._entered) and not self.running and not self._ignoring
        self.is_complete &= is_in_place and is_balanced
        if self.footprint.readings.by_id and not self.unguardable:
            self._find_kept_readings(result)
        return result

    def _find_kept_readings(self, result: Any) -> None:
        """Later calls would return or assign the same time again."""
        footprint = self.footprint
        written = [(x.label, x.content()) for x in footprint.locations.values() if x.write]
        for label, content in [("its result", result), *written]:
            if footprint.readings.are_kept_by(content, footprint.is_outside):
                self.unguardable = f"it keeps the time in {label}. Read the clock between steps."

    def _trace_function(self, outer: TraceFunction | None) -> TraceFunction:
        """What Python calls when a frame starts, or a generator's resumes."""
        engine, running, start = self._engine, self.running, self._start

        def alone(frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
            if frame.f_globals.get("__name__") in engine and frame.f_back not in running:
                return None  # as for nearly all frames, so it must be quick
            return start(frame, None)

        def chained(frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
            assert outer
            ours, theirs = sys.gettrace(), outer(frame, event, argument)
            if sys.gettrace() is outer:  # coverage.py puts itself back
                hook.install(ours)
            elif sys.gettrace() is None:
                self.let_go()
                return theirs
            if frame.f_globals.get("__name__") in engine and frame.f_back not in running:
                return theirs
            return start(frame, theirs) or theirs

        return chained if outer else alone

    def _start(self, frame: FrameType, theirs: TraceFunction | None) -> TraceFunction | None:
        ours = None
        try:
            ours = None if self._ignoring else self._follower(frame, theirs)
        except Exception as error:
            self.give_up(error, frame)
        if ours:
            frame.f_trace, frame.f_trace_lines = ours, theirs is not None
        if ours or not theirs:
            hook.report_instructions(frame, frame in self.running)
        return ours

    def _follower(self, frame: FrameType, theirs: TraceFunction | None) -> TraceFunction | None:
        """What is to get the frame's events, if anything."""
        module, caller = frame.f_globals.get("__name__"), self.running.get(frame.f_back)
        trust = trust_in(module)
        if not caller and trust in (Trust.STANDARD, Trust.GLUE):
            return None
        slots = Slots(frame)
        function, arguments = slots.function(), slots.arguments()
        if trust is Trust.IGNORED and _gives_a_result(function):
            trust = Trust.STANDARD
        elif trust is Trust.DPT and function in diagnostics:
            trust = Trust.IGNORED
        if trust is Trust.IGNORED or (caller and caller.is_output) or _is_aside(frame, arguments):
            return self._ignore(frame, arguments, theirs)
        if trust is Trust.ENGINE or trust is Trust.PURE:
            self._engine.add(module)
            if caller:
                self._hand_over(function, arguments, trust, caller)
            return None
        observed = Frame(frame, slots, self.footprint, trust in (Trust.DPT, Trust.GLUE))
        follower = _Follower(self, observed, theirs)
        self._enter(observed, function, arguments[0] if frame.f_code.co_argcount else None)
        return follower.on_event

    def _hand_over(
        self, function: FunctionType, arguments: list[Any], trust: Trust, caller: Frame
    ) -> None:
        """Observed code calls code that is trusted to read nothing else."""
        footprint = self.footprint
        if trust is Trust.ENGINE:
            footprint.read(*arguments, depth=Depth.NESTED)
        else:
            footprint.misread += footprint.read(*arguments, depth=Depth.ATTRIBUTES)
        for item in function, *arguments:
            if not issubclass(type(item), Tensor) and footprint.is_outside(item):
                footprint.lend(item)
                if caller.is_dpt and type(item) is dict:
                    footprint.caches.add(id(item))

    def _enter(self, observed: Frame, function: FunctionType, first: Any) -> None:
        """Note what the function itself brings: its code, its closure and its defaults."""
        frame, footprint = observed.frame, self.footprint
        code = frame.f_code
        if code.co_name[:2] == "__" and not observed.is_dpt and footprint.is_outside(first):
            footprint.look_up(first, None, "type({})", functools.partial(type, first))
        if code.co_name == "<genexpr>":  # Python 3.15 begins to iterate before the frame is shown
            footprint.read(first, depth=Depth.MEMBERS)
        if not code.co_flags & inspect.CO_NEWLOCALS and "<locals>" in code.co_qualname:
            footprint.own_classes.add(code.co_qualname)
        is_new = id(code) in self._inner_codes and not footprint.is_outside(function)
        if (key := (id(code) if is_new else function, type(first))) not in self._entered:
            self._entered.add(key)
            self._inner_codes.update(map(id, code.co_consts))
            footprint.mark(frame.f_globals, "globals()")
            footprint.read_special_methods(first, function)
            if not is_new and code.co_flags & inspect.CO_NEWLOCALS:
                footprint.read_function(function, observed.is_dpt)
        self.running[frame] = observed

    def leave(self, frame: FrameType, result: Any) -> None:
        """What a frame gives to code that is not observed, that code may read."""
        del self.running[frame]
        hook.report_instructions(frame, False)
        caller = self.running.get(frame.f_back)
        if depth := caller.depth if caller else Depth.NESTED:
            self.footprint.read(result, depth=depth)

    def _ignore(
        self, frame: FrameType, arguments: list[Any], theirs: TraceFunction | None
    ) -> TraceFunction | None:
        # A progress bar hands on what it is given, from a generator.
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return None
        named = dict(zip(frame.f_code.co_varnames, arguments, strict=False))
        self.footprint.read(named.get("iterable"), depth=Depth.MEMBERS)

        def on_event(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal theirs
            if event == "return":
                self._ignoring = None
            if theirs and event != "opcode":
                theirs = theirs(frame, event, argument) or theirs

        self._ignoring = frame
        return on_event

    def let_go(self) -> None:
        """The trace function is about to be removed, or has been."""
        for frame in filter(None, self.running):
            hook.report_instructions(frame, False)

    def give_up(self, error: Exception, frame: FrameType) -> None:
        """An error here must not reach the function, which will meet it itself if it is real."""
        if self.footprint.is_trial:
            raise Abandoned from error
        if not self.unguardable:
            what = str(error) if isinstance(error, Unguardable) else f"meets {error!r}"
            remedy = "Do that between steps, and pass in the value."
            self.unguardable = f"{_users_line(frame)} {what}. {remedy}"


class _Follower:
    """Takes the events of one observed frame, and notices if any instruction goes unannounced.

    Since Python 3.12, another thread that runs the same code can turn those events off.
    """

    def __init__(self, observer: Observer, observed: Frame, theirs: TraceFunction | None) -> None:
        self._observer, self._observed, self._theirs = observer, observed, theirs
        self._instructions = instructions_of(observed.frame.f_code, observed.is_dpt)
        self._last: Instruction | None = self._instructions.get(observed.frame.f_lasti)

    def on_event(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        observer, observed, last, offset = self._observer, self._observed, self._last, frame.f_lasti
        try:
            if frame is not observed.frame:  # a debugger has copied `f_trace`
                pass
            elif event == "opcode":
                self._last = instruction = self._instructions[offset]
                if last and offset not in last.onward and offset not in last.by_jump:
                    observer.is_complete &= last.leaves
                if not (last and last.offset == instruction.offset):
                    if observed.gives_reading:
                        observed.take_reading(last, instruction)
                    if instruction.effect:
                        observed.run(instruction)
            elif event == "exception":
                self._last = None
                observer.footprint.may_misread_any |= issubclass(argument[0], TypeError)
                if last and offset not in last.onward and offset not in last.by_jump:
                    observer.is_complete &= last.leaves
            elif event == "return":
                observer.is_complete &= last is None or last.leaves
                frame.f_trace = self._theirs
                observer.leave(frame, argument)
        except Output:
            observed.is_output = True
        except Takeover:
            observer.is_complete = False
            observer.let_go()
        except Exception as error:
            observer.give_up(error, frame)
        if not self._theirs or event == "opcode":
            return None
        self._theirs = self._theirs(frame, event, argument) or self._theirs
        if sys.gettrace() is None:
            observer.let_go()
        return None if event == "return" else self.on_event  # they may have taken `f_trace`


def _gives_a_result(function: FunctionType) -> bool:
    """Of a library for output: a wrapper, as by `logger.catch`, or a progress bar's length."""
    return hasattr(function, "__wrapped__") or function.__name__ == "__len__"


def _is_aside(frame: FrameType, arguments: list[Any]) -> bool:
    """Whether it is a finalizer, a stream's output, a device's work or a signal handler."""
    code = frame.f_code
    if code.co_name == "__del__":
        return True
    if code.co_name in OUTPUT_METHODS and arguments and is_a(arguments[0], io.IOBase):
        return True
    if arguments and is_a(arguments[0], Device):
        return True
    if code.co_flags & inspect.CO_VARARGS:
        rest = arguments[code.co_argcount + code.co_kwonlyargcount]
        arguments = [*arguments[: code.co_argcount], *(rest[-2:] if type(rest) is tuple else ())]
    for position, item in enumerate(arguments):
        if issubclass(type(item), weakref.ref) and item() is None:
            return True
        if type(item) is FrameType and item is frame.f_back and position:
            return type(arguments[position - 1]) is int
    return False


def _users_line(frame: FrameType | None) -> str:
    """The innermost line that is not a library's, within the observed function."""
    line = "its body"
    while frame and frame.f_code is not _call.__code__:
        if trust_in(frame.f_globals.get("__name__")) is Trust.USER:
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if "-packages/" not in line:
                break
        frame = frame.f_back
    return line
