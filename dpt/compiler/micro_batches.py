"""Refuses micro-batches where they cannot save memory."""

from dpt.ir.kinds import is_float
from dpt.ir.placement import REPLICATED
from dpt.ir.program import Program, Value
from dpt.ir.structural import COLLECTIVES, FEED, FETCH, LOAD


def check_micro_batches(program: Program) -> None:
    """Raise if work on one shard must wait for a total of all shards' activations.

    A total of the inputs alone, such as a count of real tokens, is taken first and costs nothing.
    """
    from_weights: set[Value] = set()
    from_rows: set[Value] = set()
    waits_for: dict[Value, str] = {}
    """Values that depend on a total of activations, with the line that asked for it."""
    for operation in program:
        op, inputs, outputs = operation.op, operation.inputs, operation.outputs
        is_weight = op is LOAD and is_float(operation.output.dtype) and operation.output.shape
        if is_weight or not from_weights.isdisjoint(inputs):
            from_weights.update(outputs)
        if op in COLLECTIVES:
            if inputs[0] in from_weights and inputs[0] in from_rows:
                waits_for[operation.output] = operation.source
            continue
        if op is FETCH or not outputs:
            continue
        if outputs[0].placement != REPLICATED and (op is FEED or not from_rows.isdisjoint(inputs)):
            from_rows.update(outputs)
        lines = [waits_for[value] for value in inputs if value in waits_for]
        if not lines:
            continue
        waits_for |= dict.fromkeys(outputs, lines[0])
        if any(x in from_rows and x in from_weights and x not in waits_for for x in inputs):
            raise ValueError(
                f"{lines[0]}: this needs all rows' activations at once, as batch norm and losses "
                "that mix rows do, so micro_batches cannot give the same update in less memory. "
                "Remove micro_batches, or use something that treats each row alone."
            )
