"""Has the gradient of a `recompute` block read a repeat of the block's work, not the original.

The program is partitioned already, so a repeat has the original's placements and rounding, and
needs no collective. No later pass merges equal operations, or moves one ahead of its place.
"""

import itertools
from collections.abc import Iterator

from dpt.compiler.specialize import prune
from dpt.ir.placement import PARTIAL
from dpt.ir.program import Block, Operation, Program, Value


def repeat_blocks(program: Program) -> Program:
    """The outer blocks first. Those inside their repeats are then repeated in their turn."""
    for depth in itertools.count(1):
        if not any(x.block and len(x.block.path) >= depth for x in program):
            break
        program = prune(Program(_with_repeats(program, depth)))
    return program


def _with_repeats(program: Program, depth: int) -> Iterator[Operation]:
    """Each is put just before the first operation that needs it."""
    producers, positions = program.producers(), {x: i for i, x in enumerate(program)}
    made_in: dict[Value, tuple[int, ...]] = {}
    repeats: dict[Value, Value] = {}

    def reading_repeats(operation: Operation, path: tuple[int, ...]) -> Operation:
        inputs = (repeats[x] if made_in.get(x) == path else x for x in operation.inputs)
        return operation.replace(inputs=tuple(inputs))

    def missing_for(reader: Operation, path: tuple[int, ...]) -> list[Operation]:
        found, waiting = set(), list(reader.inputs)
        while waiting:
            value = waiting.pop()
            if made_in.get(value) == path and value not in repeats:
                repeats.update(
                    {x: x.replace(name=f"{x.name}.again") for x in producers[value].outputs}
                )
                found.add(producers[value])
                waiting += producers[value].inputs
        return sorted(found, key=positions.__getitem__)

    for operation in program:
        block = operation.block
        if block is None and operation.op.view and operation.inputs[0] in made_in:
            made_in[operation.output] = made_in[operation.inputs[0]]  # a pass has added it
        elif block is None or len(path := block.path[:depth]) < depth:
            pass
        elif block.is_gradient:
            for original in missing_for(operation, path):
                outputs = tuple(repeats[x] for x in original.outputs)
                repeat = reading_repeats(original, path).replace(outputs=outputs)
                yield repeat.replace(block=original.block or Block(path))
            operation = reading_repeats(operation, path)
        elif _is_worth_repeating(operation):
            made_in |= dict.fromkeys(operation.outputs, path)
        yield operation


def _is_worth_repeating(operation: Operation) -> bool:
    """Not a scalar, which is cheap to keep, nor a term of a sum over the workers."""
    outputs = operation.outputs
    return (
        operation.op.is_repeatable
        and bool(operation.inputs)
        and any(x.shape for x in outputs)
        and not all(x.placement == PARTIAL for x in outputs)
    )
