"""Runs a whole-batch program op by op on its array kernels: the reference for compiled steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from dpt.compiler.specialize import size_assumptions
from dpt.ir.evaluator import Handler
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program
from dpt.ir.structural import FEED, FETCH, LOAD, STORE
from dpt.runtime.execution.kernels import KernelEvaluator, confirm_sizes
from dpt.runtime.feeds import Feed
from dpt.tensor.device import Array
from dpt.tensor.mode import current_device

Observer: TypeAlias = Callable[[Operation, Sequence[Array], Sequence[Array]], None]
"""Is shown each operation, with its inputs and outputs."""


def interpret(
    program: Program,
    feeds: Mapping[str, Feed],
    load: Callable[[str], Array],
    observe: Observer | None = None,
) -> tuple[list[np.ndarray], dict[str, Array]]:
    """The fetches, and the state to store. Nothing is written, so a failure changes nothing."""
    interpreter = _Interpreter(program, feeds, load, observe)
    confirm_sizes(interpreter.assumptions, feeds)
    interpreter.walk(program)
    return interpreter.fetched, interpreter.stored


class _Interpreter(KernelEvaluator):
    def __init__(
        self,
        program: Program,
        feeds: Mapping[str, Feed],
        load: Callable[[str], Array],
        observe: Observer | None,
    ) -> None:
        handlers: dict[Op, Handler] = {
            FEED: lambda operation, _: [self.fed(operation, feeds)],
            LOAD: lambda operation, _: [self.device.take(load(operation.attrs["name"]))],
            STORE: self._store,
            FETCH: self._fetch,
        }
        super().__init__(handlers, current_device(), size_assumptions(program))
        self.fetched: list[np.ndarray] = []
        self.stored: dict[str, Array] = {}
        self._observe, self._last_readers = observe, program.last_readers()

    def evaluate(self, operation: Operation, handler: Handler | None = None) -> None:
        super().evaluate(operation, handler)
        if self._observe:
            inputs = [self.values[x] for x in operation.inputs]
            self._observe(operation, inputs, [self.values[x] for x in operation.outputs])
        for value in operation.inputs:
            if self._last_readers[value] is operation:
                self.values[value] = None

    def _store(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        self.stored[operation.attrs["name"]] = inputs[0].copy()
        return []

    def _fetch(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        self.fetched.append(np.array(self.device.download(inputs[0]), order="C"))
        return []
