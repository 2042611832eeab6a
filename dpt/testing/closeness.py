"""Holds an op's result to what was expected, and says where it is furthest off."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dpt.ir.kinds import DType, epsilon, is_float

Limit: TypeAlias = float | Mapping[str, float] | None
"""One number, or one for each dtype by name."""


@dataclass(frozen=True)
class Tolerance:
    rtol: Limit
    atol: Limit
    defaults: Mapping[str, tuple[float, float]]

    def require(
        self,
        found: np.ndarray,
        expected: np.ndarray,
        inputs: Iterable[np.ndarray],
        what: str,
        source: str,
    ) -> None:
        """`what` describes `found`, and `source` is where `expected` is from."""
        if found.shape != expected.shape:
            raise AssertionError(
                f"{what} has shape {list(found.shape)}, not {list(expected.shape)} as {source}."
            )
        if is_float(expected.dtype):
            rtol, atol = self._limits(found.dtype, [x.dtype for x in (found, expected, *inputs)])
            ours, theirs = found.astype(np.float64), expected.astype(np.float64)
            # What is too large for the result's type is rightly infinite.
            with np.errstate(all="ignore"):
                is_off = ~np.isclose(ours, theirs, rtol, atol, equal_nan=True)
                is_off &= ours != theirs.astype(found.dtype)
                gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf)
            allowed = f" by more than rtol={rtol:g}, atol={atol:g}"
        else:
            is_off = gaps = found != expected
            allowed = ""
        if is_off.any():
            worst = np.unravel_index(np.where(is_off, gaps, -1).argmax(), found.shape)
            raise AssertionError(
                f"{what} is {found[worst]} at {list(map(int, worst))}, not {expected[worst]} as "
                f"{source}. {is_off.sum()} of {found.size} elements differ{allowed}."
            )

    def _limits(self, own: DType, involved: list[DType]) -> list[float]:
        """By default, those of the coarsest type that had a part in the result."""
        defaults = self.defaults[max(filter(is_float, involved), key=epsilon).name]
        given = [x.get(own.name) if isinstance(x, Mapping) else x for x in (self.rtol, self.atol)]
        return [usual if x is None else x for x, usual in zip(given, defaults, strict=True)]
