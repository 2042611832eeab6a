"""Runs a whole-batch program op by op on its array kernels: the reference for compiled steps."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dpt.compiler.specialize import size_assumptions
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FEED, FETCH, LOAD, STORE
from dpt.runtime.execution.sizes import Sizes, confirm_sizes
from dpt.runtime.feeds import Feed
from dpt.tensor.device import Array
from dpt.tensor.mode import current_device


def interpret(
    program: Program,
    feeds: Mapping[str, Feed],
    load: Callable[[str], Array],
    observe: Callable[[Operation, Sequence[Array], Sequence[Array]], None] | None = None,
) -> tuple[list[np.ndarray], dict[str, Array]]:
    """The fetches, and the state to store. Nothing is written, so a failure changes nothing.

    `observe` is shown each operation, with its inputs and outputs.
    """
    assumptions = size_assumptions(program)
    confirm_sizes(assumptions, feeds)
    last_reader = {value: operation for operation in program for value in operation.inputs}
    device = current_device()
    arrays: dict[Value, Array] = {}
    sizes, fetched, stored = Sizes(assumptions), [], {}
    for operation in program:
        op, attrs = operation.op, operation.attrs
        inputs = [arrays[value] for value in operation.inputs]
        if op is FEED:
            rows = sizes.feed(operation, feeds)
            arrays[operation.output] = device.take(rows).astype(operation.output.dtype, copy=False)
        elif op is LOAD:
            arrays[operation.output] = device.take(load(attrs["name"]))
        elif op is STORE:
            stored[attrs["name"]] = inputs[0].copy()
        elif op is FETCH:
            fetched.append(np.array(device.download(inputs[0]), order="C"))
        else:
            arrays |= sizes.evaluate(operation, inputs, device)
        if observe:
            observe(operation, inputs, [arrays[value] for value in operation.outputs])
        for value in operation.inputs:
            if last_reader[value] is operation:
                arrays.pop(value, None)
    return fetched, stored
