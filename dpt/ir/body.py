"""The body of a loop: a program that an operation holds as an attribute."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

from dpt.ir.dims import HasSizes, Symbol, substitute, symbols_in
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FEED, FETCH


class Body(Program, HasSizes):
    """It reads only its inputs, which are its feeds, and has no effect but to give its outputs.

    Its symbols are those of the program around it. It is never changed once it is made.
    """

    def __init__(
        self, inputs: Iterable[Value], work: Iterable[Operation], outputs: Iterable[Value]
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.work = [operation for operation in work if operation.op not in (FEED, FETCH)]
        feeds = [
            Operation(FEED, (), (value,), {"name": str(position), "rows": False})
            for position, value in enumerate(self.inputs)
        ]
        fetches = [Operation(FETCH, (value,), ()) for value in self.outputs]
        super().__init__([*feeds, *self.work, *fetches])

    @functools.cached_property
    def symbols(self) -> set[Symbol]:  # type: ignore[override]
        shapes = [value.shape for operation in self for value in operation.outputs]
        return symbols_in((*shapes, *(tuple(operation.attrs.values()) for operation in self)))

    def substitute(self, sizes: Mapping[Symbol, int]) -> Body:
        if self.symbols.isdisjoint(sizes):
            return self
        bound = {x: x.replace(shape=substitute(x.shape, sizes)) for x in self.producers()}
        work = [
            operation.replace(
                inputs=tuple(bound[x] for x in operation.inputs),
                outputs=tuple(bound[x] for x in operation.outputs),
                attrs={key: substitute(item, sizes) for key, item in operation.attrs.items()},
            )
            for operation in self.work
        ]
        return Body((bound[x] for x in self.inputs), work, (bound[x] for x in self.outputs))


def body_of(operation: Operation) -> Body | None:
    body = operation.attrs.get("body")
    return body if isinstance(body, Body) else None


def with_body(operation: Operation, body: Body) -> Operation:
    return operation.replace(attrs={**operation.attrs, "body": body})


def flattened(program: Iterable[Operation]) -> Program:
    """Its operations, and those of its bodies at any depth. It is for searching, not running."""
    found = Program()
    for operation in program:
        found.operations.append(operation)
        if body := body_of(operation):
            found.operations += flattened(body.work)
    return found


def descend(rewrite: Callable[[Program], Program], program: Program) -> Program:
    """Apply a pass to a program and to each body in it. The pass must keep feeds' values."""

    def rewritten(operation: Operation) -> Operation:
        if (body := body_of(operation)) is None:
            return operation
        work = descend(rewrite, body)
        return with_body(operation, Body(body.inputs, work, (x.inputs[0] for x in work.of(FETCH))))

    return rewrite(Program(map(rewritten, program)))


def leading_to(values: Iterable[Value], operations: Iterable[Operation]) -> list[Operation]:
    """Those of the operations that the values need, in their order."""
    needed, kept = set(values), []
    for operation in reversed(list(operations)):
        if not needed.isdisjoint(operation.outputs):
            kept.append(operation)
            needed.update(operation.inputs)
    return kept[::-1]
