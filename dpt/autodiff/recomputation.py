"""Blocks whose activations are computed again for their gradient.

It is their ops that are repeated, not their Python: eagerly from a tape, and in a program by the
compiler. So they draw the same numbers, write no state again, and have the graph that they had.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from dpt.ir.program import Block
from dpt.tensor.mode import mode
from dpt.tensor.provenance import provenance, within
from dpt.tensor.replay import Tape

T = TypeVar("T")


def recompute(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`function(*args, **kwargs)`, with its activations computed again in the backward pass.

    Only what it reads is kept until then, which saves memory for the price of a second forward
    pass. Results and gradients stay the same, bit for bit. Its Python runs once, so dropout keeps
    its masks and batch norm updates its statistics once.

    Args:
        function: A layer or any function. It may use parameters, and call `recompute` itself.
        *args: Its arguments, of any kind.
        **kwargs: Its keyword arguments.

    Example:
        >>> blocks = [nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)) for _ in "ab"]
        >>> x = dpt.randn([8, 4])
        >>> for block in blocks:
        ...     x = dpt.recompute(block, x)
        >>> x.sum().backward()
        >>> blocks[0][0].weight.grad.shape
        [4, 64]
    """
    if not callable(function):
        raise TypeError(
            f"recompute takes a layer or a function, not {type(function).__name__}. Write "
            "recompute(block, x), not recompute(block(x))."
        )
    if not mode.grad_enabled:
        return function(*args, **kwargs)
    if mode.recorder:
        outer = provenance.block.path if provenance.block else ()
        with within(Block((*outer, len(mode.recorder.program.operations)))):
            return function(*args, **kwargs)
    with contextlib.closing(Tape(mode.tape)) as tape, mode.using(tape=tape):
        return function(*args, **kwargs)
