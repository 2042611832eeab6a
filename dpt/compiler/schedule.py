"""Orders a partitioned program so that its all-reduces travel together, in few rounds."""

from collections import defaultdict

from dpt.ir.dims import Symbol
from dpt.ir.op import DType
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_REDUCE, COLLECTIVES, FETCH, STORE
from dpt.ops.checks import REQUIRE, reads_note


def is_joint(operation: Operation) -> bool:
    """Whether all of a worker's shards, and all workers, must get here before any goes on."""
    return operation.op in COLLECTIVES or operation.op is REQUIRE


def schedule(program: Program, bucket_bytes: float) -> Program:
    """Each all-reduce goes in the first round that it can, and a full bucket leaves early.

    Other ops wait for the round that needs them: a count of labels is then reduced at once, while
    the workers are still in step, and not between the forward and backward passes. What no
    collective or check needs, such as the update, comes last.
    """
    earliest: dict[Operation, int] = {}
    ready_in: dict[Value | Symbol, int] = {}
    for operation in program:
        sizes = operation.symbols
        needs: list[Value | Symbol] = [*operation.inputs, *(ready_in.keys() & sizes)]
        round_ = earliest[operation] = max((ready_in[x] for x in needs), default=0)
        ready_in |= dict.fromkeys(operation.outputs, round_ + (operation.op is ALL_REDUCE))
        if operation.op.measures:
            ready_in |= dict.fromkeys(sizes, round_)

    # A custom op's count of failures needs activations, so it waits and does not split the pass.
    last = max((earliest[operation] for operation in program.of(ALL_REDUCE)), default=0)
    producers = program.producers()
    for check in program.of(REQUIRE):
        reducer = producers[check.inputs[0]]
        if reads_note(*check.inputs[1:]) and reducer.op is ALL_REDUCE:
            earliest[reducer], earliest[check] = last, last + 1

    # Three rounds follow the last collective. Writes come after all arithmetic, so that none
    # stands between the loops that feed it.
    arithmetic, row_updates, stores = (len(program.operations) + i for i in range(3))
    rounds: defaultdict[int, list[Operation]] = defaultdict(list)
    needed_in: defaultdict[Value, int] = defaultdict(lambda: stores)
    for operation in reversed(program.operations):
        round_ = min((needed_in[value] for value in operation.outputs), default=stores)
        if is_joint(operation) or operation.op.measures:  # either may raise, so before any write
            round_ = earliest[operation]
        elif operation.op in (STORE, FETCH):
            round_ = stores
        elif operation.op.updates and round_ > arithmetic:
            round_ = row_updates
        else:
            round_ = min(round_, arithmetic)
        rounds[round_].append(operation)
        needed_in |= {value: min(needed_in[value], round_) for value in operation.inputs}
    ordered: list[list[Operation]] = []
    put_off: list[Operation] = []
    for round_ in sorted(rounds):
        operations = put_off + rounds[round_][::-1]
        patient = {
            operation
            for operation in operations
            if operation.op is ALL_REDUCE
            if round_ < last and needed_in[operation.output] > round_ + 1
        }
        now, put_off = _bucketed(operations, bucket_bytes, patient)
        ordered.append(now)
    return _checking_early(ordered)


def _checking_early(rounds: list[list[Operation]]) -> Program:
    """Move each check up to its inputs, so that it holds no memory and splits no pass.

    A total counts as ready when its round ends: to read it sooner would be to wait for its bucket.
    """
    operations: list[Operation] = []
    position: dict[Value, int] = {}
    for round_ in rounds:
        last = len(operations) + len(round_) - 1
        for i, operation in enumerate(round_, len(operations)):
            position |= dict.fromkeys(operation.outputs, last if operation.op is ALL_REDUCE else i)
        operations += round_
    places = {
        operation: max(map(position.__getitem__, operation.inputs)) + 0.5
        if operation.op is REQUIRE
        else i
        for i, operation in enumerate(operations)
    }
    return Program(sorted(operations, key=places.__getitem__))


def _bucketed(
    operations: list[Operation], bucket_bytes: float, patient: set[Operation]
) -> tuple[list[Operation], list[Operation]]:
    """The round with its all-reduces merged, and those of `patient` that it leaves to the next.

    The next round waits for this one's last bucket, as for a batch norm's sums. So a gradient
    neither rides in that bucket, nor goes just ahead of it with no work left to hide behind.
    """
    last_work = max((i for i, x in enumerate(operations) if _is_heavy(x)), default=-1)
    ordered, put_off = [], []
    buckets: defaultdict[DType, list[Operation]] = defaultdict(list)
    filled: defaultdict[DType, int] = defaultdict(int)
    for i, operation in enumerate(operations):
        if operation.op is not ALL_REDUCE:
            ordered.append(operation)
            continue
        if operation in patient and i > last_work:
            put_off.append(operation)
            continue
        dtype = operation.output.dtype
        buckets[dtype].append(operation)
        filled[dtype] += operation.output.nbytes
        if filled[dtype] >= bucket_bytes:
            ordered.append(_merged(buckets.pop(dtype)))
            del filled[dtype]
    left = [member for bucket in buckets.values() for member in bucket if member in patient]
    for bucket in buckets.values():
        if needed := [member for member in bucket if member not in patient]:
            ordered.append(_merged(needed))
    return ordered, left + put_off


def _is_heavy(operation: Operation) -> bool:
    """Whether it may do more than pass over its inputs once, as a matrix product does."""
    op = operation.op
    is_light = op.elementwise or op.folds or op.view or op is ALL_REDUCE
    return bool(operation.inputs) and not is_light


def _merged(members: list[Operation]) -> Operation:
    return Operation(
        ALL_REDUCE,
        tuple(member.inputs[0] for member in members),
        tuple(member.output for member in members),
        {"causes": tuple((member.attrs["cause"], member.source) for member in members)},
    )
