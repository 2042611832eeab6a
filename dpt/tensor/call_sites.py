"""What a calling statement does with a method's target and with its result."""

import bisect
import dis
import enum
import functools
import sys
from types import CodeType, FrameType
from typing import Any

# Elsewhere no object counts as a temporary, since reference counts may mean something else.
_COUNTS_ARE_KNOWN = sys.implementation.name == "cpython" and sys.version_info < (3, 15)
_BORROWS_LOCALS = sys.version_info >= (3, 14)


class Result(enum.Enum):
    """What becomes of a call's result."""

    DISCARDED = enum.auto()
    CHAINED = enum.auto()
    """An in-place method is called on it next."""
    RETURNED = enum.auto()
    KEPT = enum.auto()


def is_in(frame: FrameType, package: str = "dpt.") -> bool:
    return str(frame.f_globals.get("__name__")).startswith(package)


def is_temporary(arguments: Any, key: int | str, caller: FrameType) -> bool:
    """Whether nothing holds `arguments[key]` but the call that `caller` is making.

    `arguments` is the callee's own `*args` or `**kwargs`, which a trace function's copy of its
    locals shares. Every holder adds to the count, so a debugger can only make the answer False.
    """
    current, _ = _instructions_at(caller.f_code, caller.f_lasti)
    # One for `arguments` and one for the count. Unlike a call, `x[i] = y` leaves x on the stack.
    own = 3 if current.opname in ("STORE_SUBSCR", "STORE_SLICE") else 2
    if not _COUNTS_ARE_KNOWN or sys.getrefcount(arguments[key]) != own:
        return False
    return not (_BORROWS_LOCALS and any(x is arguments[key] for x in caller.f_locals.values()))


def result_of_call(caller: FrameType) -> Result:
    _, following = _instructions_at(caller.f_code, caller.f_lasti)
    is_echoed = following.opname == "PRINT_EXPR" or following.argrepr == "INTRINSIC_PRINT"
    if following.opname == "POP_TOP" or is_echoed:  # a prompt or a notebook echoes a statement
        return Result.DISCARDED
    if following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval.endswith("_"):
        return Result.CHAINED
    return Result.RETURNED if following.opname == "RETURN_VALUE" else Result.KEPT


@functools.lru_cache(maxsize=1024)
def _instructions_at(code: CodeType, offset: int) -> tuple[dis.Instruction, dis.Instruction]:
    """The one that is running, and the next that does more than jump."""
    instructions = list(dis.get_instructions(code))
    offsets = [instruction.offset for instruction in instructions]
    current = bisect.bisect_right(offsets, offset) - 1  # the offset may be in its inline cache
    position = min(current + 1, len(offsets) - 1)
    while (following := instructions[position]).opname in ("JUMP_FORWARD", "EXTENDED_ARG", "NOP"):
        is_jump = following.opname == "JUMP_FORWARD"
        position = offsets.index(following.argval) if is_jump else position + 1
    return instructions[current], following
