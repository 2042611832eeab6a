"""Orders a partitioned program so that its all-reduces travel together, in few rounds."""

from collections import defaultdict

from dpt.ir.op import DType
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_REDUCE, COLLECTIVES
from dpt.ops.checks import REQUIRE


def can_fail(operation: Operation) -> bool:
    """No state may be written until the last such operation has run."""
    return operation.op in COLLECTIVES or operation.op is REQUIRE


def schedule(program: Program, bucket_bytes: int) -> Program:
    """Each round runs all that it can and then reduces what that produced. A full bucket leaves
    early. What no collective or check waits for, such as the update, comes last.
    """
    urgent: set[Operation] = set()
    awaited: set[Value] = set()
    for operation in reversed(program.operations):
        if can_fail(operation) or not awaited.isdisjoint(operation.outputs):
            urgent.add(operation)
            awaited.update(operation.inputs)

    rounds: defaultdict[int, list[Operation]] = defaultdict(list)
    ready_in: dict[Value, int] = {}
    for operation in filter(urgent.__contains__, program):
        round_ = max((ready_in[value] for value in operation.inputs), default=0)
        rounds[round_].append(operation)
        ready_in |= dict.fromkeys(operation.outputs, round_ + (operation.op is ALL_REDUCE))

    ordered = [op for round_ in sorted(rounds) for op in _bucketed(rounds[round_], bucket_bytes)]
    return Program(ordered + [operation for operation in program if operation not in urgent])


def _bucketed(operations: list[Operation], bucket_bytes: int) -> list[Operation]:
    ordered = []
    buckets: defaultdict[DType, list[Operation]] = defaultdict(list)
    filled: defaultdict[DType, int] = defaultdict(int)
    for operation in operations:
        if operation.op is not ALL_REDUCE:
            ordered.append(operation)
            continue
        dtype = operation.output.dtype
        buckets[dtype].append(operation)
        filled[dtype] += operation.output.nbytes
        if filled[dtype] >= bucket_bytes:
            ordered.append(_merged(buckets.pop(dtype)))
            del filled[dtype]
    return ordered + [_merged(bucket) for bucket in buckets.values()]


def _merged(members: list[Operation]) -> Operation:
    return Operation(
        ALL_REDUCE,
        tuple(member.inputs[0] for member in members),
        tuple(member.output for member in members),
        {"causes": tuple((member.attrs["cause"], member.source) for member in members)},
    )
