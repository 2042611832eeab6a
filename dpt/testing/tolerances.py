"""How far a value of the parallel run is from the eager run's, and how far it may be.

docs/check.md gives the reasons for these numbers.
"""

import math
from dataclasses import dataclass

import numpy as np

from dpt.ir.kinds import epsilon, is_float

FETCH, GRADIENT, HYPERPARAMETER, STATE = KINDS = "fetch", "gradient", "hyperparameter", "state"

_ABSOLUTE, _RELATIVE = 5e-5, 1e-5
_HYPERPARAMETER = 1e-6
_GRADIENT, _GRADIENT_WITHOUT_FLOAT64 = 1e-4, 5e-3
_DOUBTFUL = 0.2
_NEARLY_ZERO = 1e-3


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    size: float
    limit: float
    detail: str
    may_be_rounding: bool = False
    """Whether a comparison that rounding tipped, as in a ReLU or an argmax, could explain it."""

    @property
    def is_too_large(self) -> bool:
        return not self.size <= self.limit

    @property
    def is_tolerable(self) -> bool:
        """Whether it passes if the script cannot be run in float64."""
        return self.size <= (_GRADIENT_WITHOUT_FLOAT64 if self.kind == GRADIENT else self.limit)


def norm(array: np.ndarray) -> float:
    return _length(array[np.isfinite(array)])


def _length(array: np.ndarray) -> float:
    # Not through BLAS, whose threads would compete with the workers.
    return math.sqrt(np.square(array, dtype=np.float64).sum())


def measure(
    kind: str,
    name: str,
    eager: np.ndarray | None,
    parallel: np.ndarray | None,
    largest_gradient: float,
) -> Difference:
    if eager is None or parallel is None:
        run = "parallel" if eager is None else "eager"
        return Difference(kind, name, math.inf, 0, f"only the {run} run has it")
    if eager.shape != parallel.shape:
        detail = f"its shape is {list(eager.shape)} eagerly and {list(parallel.shape)} in parallel"
        return Difference(kind, name, math.inf, 0, detail)
    differs = (eager != parallel) & ~(np.isnan(eager) & np.isnan(parallel))
    if not differs.any():
        return Difference(kind, name, 0, 0, "")
    gaps = np.zeros(eager.shape)
    gaps[differs] = np.abs(eager[differs].astype(np.float64) - parallel[differs])
    gaps[np.isnan(gaps)] = math.inf
    worst = np.unravel_index(gaps.argmax(), gaps.shape)
    detail = f"{eager[worst].item():.8g} eagerly and {parallel[worst].item():.8g} in parallel"
    if eager.size > 1:
        detail += f" at {list(map(int, worst))}"

    gap = float(gaps.max())
    is_near = _length(gaps) <= _DOUBTFUL * norm(eager)
    if not is_float(eager.dtype):
        is_one = differs.sum() == 1 and (eager.size > 1 or gap == 1)
        return Difference(kind, name, max(gap, 1), 0, detail, is_near or bool(is_one))
    if kind == GRADIENT:
        scale = max(norm(eager), _NEARLY_ZERO * largest_gradient)
        size = _length(gaps) / scale if scale else math.inf
        return Difference(kind, name, size, _GRADIENT, detail, size <= _DOUBTFUL)
    scale = float(np.abs(eager[np.isfinite(eager)]).max(initial=0))
    if kind == HYPERPARAMETER:
        return Difference(kind, name, gap / scale if scale else math.inf, _HYPERPARAMETER, detail)
    relative = max(_RELATIVE, 4 * epsilon(eager.dtype))
    return Difference(kind, name, gap, max(_ABSOLUTE, relative * scale), detail, is_near)
