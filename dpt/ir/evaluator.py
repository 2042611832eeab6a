"""The one walk over a program. What a value stands for, such as an array, is up to a subclass."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from dpt.ir.dims import Symbol, bind_symbols, substitute
from dpt.ir.op import Op
from dpt.ir.program import Operation, Value

Handler: TypeAlias = Callable[[Operation, list[Any]], Sequence[Any]]
"""(operation, inputs) -> outputs. None stands for one that only a later run can give."""


class Evaluator(abc.ABC):
    """Gives each operation to its op's handler, or else to `apply`, and binds symbols.

    It does not keep handlers: they refer to it, and the cycle would keep all its values alive.
    """

    def __init__(self) -> None:
        self.values: dict[Value, Any] = {}
        self.sizes: dict[Symbol, int] = {}

    @abc.abstractmethod
    def apply(self, operation: Operation, inputs: list[Any]) -> Sequence[Any]: ...

    @abc.abstractmethod
    def check_sizes(self, operation: Operation, inputs: list[Any]) -> None:
        """Raise unless the program holds for the sizes that this operation has just bound."""

    def walk(self, operations: Iterable[Operation], handlers: Mapping[Op, Handler]) -> None:
        for operation in operations:
            self.evaluate(operation, handlers.get(operation.op))

    def evaluate(self, operation: Operation, handler: Handler | None) -> None:
        inputs = [self.values[value] for value in operation.inputs]
        outputs = (handler or self.apply)(operation, inputs)
        known = len(self.sizes)
        for value, output in zip(operation.outputs, outputs, strict=True):
            self.values[value] = output
            if value.is_dynamic and output is not None:
                bind_symbols(self.sizes, value.shape, output.shape)
        if len(self.sizes) > known:
            self.check_sizes(operation, inputs)

    def attrs(self, operation: Operation) -> dict[str, Any]:
        if not operation.is_dynamic:
            return operation.attrs
        return {key: substitute(item, self.sizes) for key, item in operation.attrs.items()}
