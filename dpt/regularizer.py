"""Weight decay, as a term that an optimizer adds to a parameter's gradient."""

from dataclasses import dataclass

from dpt.ops.arithmetic import sign
from dpt.tensor.tensor import Tensor

__all__ = ["L1Decay", "L2Decay"]


@dataclass
class L2Decay:
    """A weight decay that adds `coeff * parameter` to the parameter's gradient."""

    coeff: float = 0.0

    def __call__(self, parameter: Tensor) -> Tensor:
        return self.coeff * parameter


@dataclass
class L1Decay:
    """A weight decay that adds `coeff * sign(parameter)` to the parameter's gradient."""

    coeff: float = 0.0

    def __call__(self, parameter: Tensor) -> Tensor:
        return self.coeff * sign(parameter)
