"""How deep the value stack is at each instruction, worked out as Python's compiler does."""

import dis
import types
from collections.abc import Iterator
from typing import Any

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")
_NEVER_FALLS_THROUGH = (*_EXITS, "JUMP_FORWARD", "JUMP_BACKWARD")


def stack_effect(instruction: dis.Instruction, jump: bool = False) -> int:
    """As `dis.stack_effect`, where that is not what the interpreter does."""
    name, count = instruction.opname, instruction.arg or 0
    if name == "CALL":
        return -count - 1
    if name in ("PRECALL", "RETURN_GENERATOR"):
        return int(name == "RETURN_GENERATOR")
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def jumps(instruction: dis.Instruction) -> bool:
    return instruction.opcode in _JUMPS and instruction.opname != "END_ASYNC_FOR"


def leaves(instruction: dis.Instruction) -> bool:
    """Whether it may return, yield or raise by design."""
    return instruction.opname.startswith((*_EXITS, "YIELD_VALUE", "CLEANUP_THROW", "END_ASYNC_FOR"))


def with_stacks(code: types.CodeType) -> Iterator[tuple[dis.Instruction, range]]:
    """Each instruction that can be reached, and the slots of the stack in use when it starts."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    positions = {instruction.offset: i for i, instruction in enumerate(instructions)}
    pending = [(0, 0)]
    pending += [(positions[x.target], x.depth + x.lasti + 1) for x in bytecode.exception_entries]
    depths: dict[int, int] = {}
    while pending:
        position, depth = pending.pop()
        if depths.get(position, depth) != depth or not 0 <= depth <= code.co_stacksize:
            raise ValueError(f"The bytecode of {code.co_qualname} is not understood.")
        if position not in depths:
            depths[position], instruction = depth, instructions[position]
            if jumps(instruction):
                target = positions[instruction.argval]
                pending.append((target, depth + stack_effect(instruction, jump=True)))
            if not instruction.opname.startswith(_NEVER_FALLS_THROUGH):
                pending.append((position + 1, depth + stack_effect(instruction)))
    base = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    return ((instructions[i], range(base, base + depths[i])) for i in sorted(depths))
