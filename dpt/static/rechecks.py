"""Checks a loaded program again in mid-run, whenever an op finds a size from elements."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from dpt.ir.dims import Symbol, bind_symbols, same_shape, substitute
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program

RunCheck: TypeAlias = Callable[[tuple[tuple[Symbol, int], ...]], None]
"""Raises ValueError unless a program is safe to run at these sizes."""


class _StandIn(Op):
    def __post_init__(self) -> None:
        """It is not registered, since it has the name of the op that it stands in for."""


def with_rechecks(program: Program, fed: Mapping[Symbol, int], check: RunCheck) -> Program:
    known: set[object] = set(fed)
    found: dict[Symbol, int] = {}

    def rechecked(operation: Operation) -> Operation:
        op, shapes = operation.op, tuple(value.shape for value in operation.outputs)
        new = {x for shape in shapes for x in shape if isinstance(x, Symbol) and not x.operands}
        new -= known
        if not new or (original := op.kernel) is None:
            return operation
        known.update(new)

        def kernel(*arguments: Any, **attrs: Any) -> Any:
            results = original(*arguments, **attrs)
            actual = tuple(x.shape for x in (results if op.several else [results]))
            if not new.isdisjoint(found):  # so this is the next run
                found.clear()
            for shape, sizes in zip(shapes, actual, strict=True):
                bind_symbols(found, shape, sizes)
            if not all(map(same_shape, substitute(shapes, found), actual)):
                raise ValueError(f"{op} gave shapes {actual}, not {shapes} (at {operation.source})")
            check(tuple({**fed, **found}.items()))
            return results

        return operation.replace(op=_StandIn(**{**vars(op), "kernel": kernel}))

    return Program(map(rechecked, program))
