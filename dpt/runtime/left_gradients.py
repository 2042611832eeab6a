"""Warns of gradients that undo what `shard_parameters` saves."""

import warnings

from dpt.ir.program import Program
from dpt.ir.roles import Role
from dpt.ir.structural import FETCH

_LEAST_BYTES = 2**25


def warn_of_whole_gradients(program: Program) -> None:
    """A step's results are whole on every worker, and what it leaves in `grad` is one."""
    results = (fetch.inputs[0] for fetch in program.of(FETCH))
    nbytes = sum(x.nbytes for x in results if x.role is Role.GRADIENT and not x.is_dynamic)
    if nbytes >= _LEAST_BYTES:
        warnings.warn(
            f"The step ends with {nbytes / 1e6:,.0f} MB of gradients, which every worker then has "
            "whole, despite shard_parameters. Call optimizer.clear_grad() at the end of the step, "
            "after optimizer.step().",
            RuntimeWarning,
            stacklevel=2,
        )
