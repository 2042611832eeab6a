"""The table of converters.

A converter takes a node's inputs by position and its attributes by name, with the schema's
defaults, so an attribute that a later opset turned into an input is one parameter. An attribute
that it has no parameter for is refused. Several results are a tuple, and a sequence is a list.
Inputs come as tensors, unless they are annotated as `Known` or `Raw`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from dpt.onnx.importing.graph import Graph, shown
from dpt.onnx.importing.values import Value, as_known

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

Known: TypeAlias = Annotated[Any, "as Python numbers and lists, in which a free size is a symbol"]
Raw: TypeAlias = Annotated[Any, "as whatever kind of value it is"]


class Context(NamedTuple):
    """A converter gets it by having a parameter `context`."""

    opset: int
    outputs: Sequence[str]
    training: bool
    run: Callable[[Graph, Sequence[Value]], list[Value]]
    """Runs a subgraph, which sees the values around it."""
    run_with: Callable[[Mapping[str, Value], Graph, Sequence[Value]], list[Value]]

    def wants(self, position: int) -> bool:
        return any(self.outputs[position : position + 1])


class Converter:
    def __init__(self, function: Callable[..., Any], folds: bool) -> None:
        self.folds = folds
        """Whether it may run ahead of time if its inputs are constants."""
        self.parameters = inspect.signature(function).parameters
        self._function = function
        self._kinds = [x.annotation for x in self.parameters.values() if x.kind < x.KEYWORD_ONLY]

    def must_know(self, position: int) -> bool:
        return self._kind(position) is Known

    def _kind(self, position: int) -> object:
        return self._kinds[min(position, len(self._kinds) - 1)]

    def __call__(
        self,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        context: Context,
        as_tensor: Callable[[Value], Any],
    ) -> list[Value]:
        arguments = [
            x if (kind := self._kind(i)) is Raw else as_known(x) if kind is Known else as_tensor(x)
            for i, x in enumerate(inputs)
        ]
        extra = {"context": context} if "context" in self.parameters else {}
        results = self._function(*arguments, **attrs, **extra)
        return list(results) if isinstance(results, tuple) else [results]


CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, folds: bool = True) -> Callable[[F], F]:
    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, folds)))
        return function

    return register


def convert_all(functions: Mapping[str, Callable[..., Any]]) -> None:
    for op, function in functions.items():
        converts(op)(function)


def option(name: str, value: Any, choices: Mapping[Any, T]) -> T:
    if value not in choices:
        raise ValueError(f"{name}={shown(value)} is not among those implemented, {list(choices)}")
    return choices[value]
