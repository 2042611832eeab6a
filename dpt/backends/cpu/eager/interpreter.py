"""Programs for interpreter.c, and the loops that run them."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_uint8, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpt.backends.cpu.eager.primitives import Signature, primitive_address, reducing_source
from dpt.backends.cpu.kernels import integers, load_kernels, make
from dpt.backends.cpu.loops.calls import loop_call
from dpt.backends.cpu.loops.codegen import COPYING
from dpt.ir.op import Op

_BODY = Path(__file__).with_suffix(".c").read_text()
_MOST_PLACES = 128


class Instruction(NamedTuple):
    signature: Signature
    operands: tuple[int, ...]
    """They count through a loop's inputs, and then through the instructions' results."""


class _Instruction(ctypes.Structure):
    _fields_ = (("body", c_void_p), ("places", c_uint8 * 8))


class _Program(ctypes.Structure):
    _fields_ = (
        *integers("operands", "registers", "instructions"),
        *[(name, c_uint8 * _MOST_PLACES) for name in ("itemsizes", "is_scalar")],
        ("code", _Instruction * _MOST_PLACES),
    )


def run_loop(
    instructions: tuple[Instruction, ...],
    inputs: Sequence[np.ndarray],
    output: np.ndarray,
    reduction: Op | None,
) -> None:
    """The last instruction's result, or with none the one input, is stored or reduced."""
    source = reducing_source(reduction, output.dtype) if reduction else COPYING
    if instructions:
        program = _assembled(instructions, tuple([(x.itemsize, not x.ndim) for x in inputs]))
        source, inputs = source._replace(body=_BODY), [program, *inputs]
    make(loop_call(source, inputs, [output]))


@functools.lru_cache(maxsize=1024)
def _assembled(
    instructions: tuple[Instruction, ...], inputs: tuple[tuple[int, bool], ...]
) -> np.ndarray:
    """As an array of shape [], whose address the driver passes on as it does a number's."""
    load_kernels([_BODY])
    operands = [*inputs, (instructions[-1].signature.output.itemsize, False)]
    program = _Program(len(operands), 0, len(instructions), *zip(*operands, strict=True))
    last_reads = {x: i for i, instruction in enumerate(instructions) for x in instruction.operands}
    places, free = list(range(len(inputs))), list[int]()
    for i, (signature, read) in enumerate(instructions):
        if i == len(instructions) - 1:
            free = [len(inputs)]
        elif not free:
            free = [program.operands + program.registers]
            program.registers += 1
        places.append(free.pop())
        own = (*(places[x] for x in read), places[-1])
        program.code[i] = _Instruction(primitive_address(signature), own)
        free += {places[x] for x in read if x >= len(inputs) and last_reads[x] == i}
    return np.ndarray((), np.int64, bytearray(program))
