"""Checks for users' own tests."""

from dpt.testing.equivalence import check_equivalence
from dpt.testing.gradients import check_grad
from dpt.testing.outputs import check_output
from dpt.testing.unit import OpTest

__all__ = ["OpTest", "check_equivalence", "check_grad", "check_output"]
