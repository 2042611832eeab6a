"""Runs a whole-batch program op by op on its array kernels: the reference for compiled steps."""

from collections.abc import Callable, Mapping

import numpy as np

from dpt.compiler.specialize import size_assumptions
from dpt.ir.program import Program, Value
from dpt.ir.structural import FEED, FETCH, LOAD, STORE
from dpt.runtime.feeds import Feed
from dpt.runtime.sizes import Sizes, confirm_sizes


def interpret(
    program: Program, feeds: Mapping[str, Feed], load: Callable[[str], np.ndarray]
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """The fetches, and the state to store. Nothing is written, so a failure changes nothing."""
    confirm_sizes(size_assumptions(program), feeds)
    last_reader = {value: operation for operation in program for value in operation.inputs}
    arrays: dict[Value, np.ndarray] = {}
    sizes, fetched, stored = Sizes(), [], {}
    for operation in program:
        op, attrs = operation.op, operation.attrs
        inputs = [arrays[value] for value in operation.inputs]
        if op is FEED:
            rows = sizes.feed(operation, feeds)
            arrays[operation.output] = np.asarray(rows, operation.output.dtype)
        elif op is LOAD:
            arrays[operation.output] = load(attrs["name"])
        elif op is STORE:
            stored[attrs["name"]] = np.array(inputs[0], order="C")
        elif op is FETCH:
            fetched.append(np.array(inputs[0], order="C"))
        else:
            arrays[operation.output] = sizes.evaluate(operation, inputs)
        for value in operation.inputs:
            if last_reader[value] is operation:
                arrays.pop(value, None)
    return fetched, stored
