"""Moves a max pool in front of the ReLU and the bias that it follows, and does likewise for their
gradients. Neither changes which element is the largest, and after the pool there are fewer.
"""

from collections.abc import Callable

from dpt.compiler.specialize import prune
from dpt.ir.kinds import is_half
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import CONSTANT
from dpt.ops.activations import RELU
from dpt.ops.arithmetic import ADD
from dpt.ops.logic import WHERE
from dpt.ops.pooling import WINDOW_MAX, WINDOW_SPREAD
from dpt.ops.reductions import SUM


def pool_early(program: Program) -> Program:
    if not program.of(WINDOW_MAX):
        return program
    for rule in (_Rules.mask_first, _Rules.sum_first, _Rules.relu_last, _Rules.bias_last):
        program = _Rules(program).apply(rule)
    return program


class _Rules:
    """Each returns what takes an operation's place, or None."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._producers, self._consumers = program.producers(), program.consumers()

    def apply(self, rule: Callable[["_Rules", Operation], list[Operation] | None]) -> Program:
        return prune(Program(x for old in self._program for x in rule(self, old) or [old]))

    def mask_first(self, where: Operation) -> list[Operation] | None:
        """where(x > 0, spread(g), 0) is spread(where(max(x) > 0, g, 0))."""
        if not (x := self._mask_source(where)):
            return None
        test, spread = (self._producers[value] for value in where.inputs[:2])
        if not (pool := self._pool_of(spread)) or pool.inputs[0] is not x:
            return None
        largest, (g, places) = pool.outputs[0], spread.inputs
        mask, masked = _like(test.output, largest), _like(where.output, largest)
        return [
            test.replace(inputs=(largest, test.inputs[1]), outputs=(mask,)),
            where.replace(inputs=(mask, g, where.inputs[2]), outputs=(masked,)),
            spread.replace(inputs=(masked, places), outputs=where.outputs),
        ]

    def sum_first(self, total: Operation) -> list[Operation] | None:
        """Spreading over an image leaves its sum as it was."""
        if total.op is not SUM or not {1, 2} <= set(total.attrs["axes"]):
            return None
        spread = self._producers[total.inputs[0]]
        return [total.replace(inputs=spread.inputs[:1])] if self._pool_of(spread) else None

    def relu_last(self, pool: Operation) -> list[Operation] | None:
        """The place may change in a window that the ReLU zeroes, so no gradient may go there."""
        if not (relu := self._before(pool)) or relu.op is not RELU:
            return None
        gradients = (spread.inputs[0] for spread in self._consumers[pool.outputs[1]])
        is_masked = all(self._mask_source(self._producers[g]) is pool.outputs[0] for g in gradients)
        return _swapped(relu, pool) if is_masked else None

    def bias_last(self, pool: Operation) -> list[Operation] | None:
        """Of two elements that the bias rounds to one number, this takes the larger."""
        if not (add := self._before(pool)) or add.op is not ADD or is_half(add.output.dtype):
            return None
        x, bias = add.inputs
        is_even = all(size == 1 for size in bias.shape[-3:-1])
        return _swapped(add, pool) if is_even and x.shape == add.output.shape else None

    def _before(self, pool: Operation) -> Operation | None:
        """What feeds a max pool and nothing else, if only gradients use the pool's places."""
        if pool.op is not WINDOW_MAX or self._consumers[pool.inputs[0]] != [pool]:
            return None
        is_private = all(user.op is WINDOW_SPREAD for user in self._consumers[pool.outputs[1]])
        return self._producers[pool.inputs[0]] if is_private else None

    def _pool_of(self, spread: Operation) -> Operation | None:
        """The max pool of which this is the gradient."""
        if spread.op is not WINDOW_SPREAD or len(spread.inputs) < 2:
            return None
        pool = self._producers[spread.inputs[1]]
        return pool if pool.op is WINDOW_MAX else None

    def _mask_source(self, where: Operation) -> Value | None:
        """The x of where(x > 0, g, 0), which is a ReLU's gradient."""
        test = self._producers[where.inputs[0]] if where.op is WHERE else None
        if test is None or test.type != "greater_than":
            return None
        zeros = [self._producers[value] for value in (test.inputs[1], where.inputs[2])]
        are_zero = all(x.op is CONSTANT and not (x.output.shape or x.attrs["value"]) for x in zeros)
        return test.inputs[0] if are_zero else None


def _like(value: Value, pooled: Value) -> Value:
    return value.replace(name=f"{value.name}.pooled", shape=pooled.shape)


def _swapped(first: Operation, pool: Operation) -> list[Operation]:
    (x, *others), (largest, places) = first.inputs, pool.outputs
    pooled = _like(x, largest)
    return [
        pool.replace(inputs=(x,), outputs=(pooled, places)),
        first.replace(inputs=(pooled, *others), outputs=(largest,)),
    ]
