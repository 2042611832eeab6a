"""Runs a whole-batch program op by op on its array kernels: the reference for compiled steps."""

from collections.abc import Callable, Mapping

import numpy as np

from dpt.ir.program import Program, Value
from dpt.ir.structural import FEED, FETCH, LOAD, STORE


def interpret(
    program: Program, feeds: Mapping[str, np.ndarray], load: Callable[[str], np.ndarray]
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """The fetches, and the state to store. Nothing is written, so a failure changes nothing."""
    last_reader = {value: operation for operation in program for value in operation.inputs}
    arrays: dict[Value, np.ndarray] = {}
    fetched, stored = [], {}
    for operation in program:
        op, attrs = operation.op, operation.attrs
        inputs = [arrays[value] for value in operation.inputs]
        if op is FEED:
            arrays[operation.output] = np.asarray(feeds[attrs["name"]], operation.output.dtype)
        elif op is LOAD:
            arrays[operation.output] = load(attrs["name"])
        elif op is STORE:
            stored[attrs["name"]] = np.array(inputs[0], order="C")
        elif op is FETCH:
            fetched.append(np.array(inputs[0], order="C"))
        else:
            arrays[operation.output] = op.evaluate(inputs, attrs, operation.output.dtype)
        for value in operation.inputs:
            if last_reader[value] is operation:
                arrays.pop(value, None)
    return fetched, stored
