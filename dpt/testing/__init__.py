"""Checks for users' own tests."""

from dpt.testing.equivalence import check_equivalence

__all__ = ["check_equivalence"]
