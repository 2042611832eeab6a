"""Limits on the whole batch's gradients, for an optimizer's `grad_clip`."""

import abc
import functools
from collections.abc import Sequence

from dpt.ops.arithmetic import add, maximum
from dpt.ops.casting import as_double, convert
from dpt.ops.functions import sqrt
from dpt.ops.row_gradients import mapped, split
from dpt.tensor.tensor import Tensor


class ClipGradBase(abc.ABC):
    def __call__(
        self, params_grads: Sequence[tuple[Tensor, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        """The (parameter, gradient) pairs, clipped unless the parameter's `need_clip` is off."""
        chosen = {x: gradient for x, gradient in params_grads if _needs_clip(x)}
        if chosen:
            chosen = dict(zip(chosen, self._clip(list(chosen.values())), strict=True))
        return [(x, chosen.get(x, gradient)) for x, gradient in params_grads]

    @abc.abstractmethod
    def _clip(self, gradients: list[Tensor]) -> list[Tensor]: ...


class ClipGradByValue(ClipGradBase):
    """Clipping for an optimizer's `grad_clip` that limits each element of each gradient.

    The range is from `min`, by default `-max`, to `max`.
    """

    def __init__(self, max: float, min: float | None = None) -> None:
        self.max, self.min = float(max), float(-max if min is None else min)
        if not self.min <= self.max:
            raise ValueError(f"ClipGradByValue needs min <= max, not {self.min} and {self.max}.")

    def _clip(self, gradients: list[Tensor]) -> list[Tensor]:
        def limited(x: Tensor) -> Tensor:
            return x.clip(self.min, self.max)

        keeps_zeros = self.min <= 0 <= self.max
        return [mapped(limited, x) if keeps_zeros else limited(x) for x in gradients]


class ClipGradByNorm(ClipGradBase):
    """Clipping that scales each gradient down to an L2 norm of at most `clip_norm`."""

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = _positive(clip_norm)

    def _clip(self, gradients: list[Tensor]) -> list[Tensor]:
        return [_within([x], self.clip_norm)[0] for x in gradients]


class ClipGradByGlobalNorm(ClipGradBase):
    """Clipping that scales all gradients by one factor, to a joint L2 norm of at most `clip_norm`.

    Each of an optimizer's parameter groups is clipped on its own.

    Example:
        >>> model, clip = nn.Linear(4, 2), nn.ClipGradByGlobalNorm(1.0)
        >>> optimizer = dpt.optimizer.AdamW(parameters=model.parameters(), grad_clip=clip)
    """

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = _positive(clip_norm)

    def _clip(self, gradients: list[Tensor]) -> list[Tensor]:
        return _within(gradients, self.clip_norm)


def _within(gradients: list[Tensor], limit: float) -> list[Tensor]:
    norm = sqrt(functools.reduce(add, [(as_double(split(x)[1]) ** 2).sum() for x in gradients]))
    factor = limit / maximum(norm, limit)
    return [mapped(lambda rows: rows * convert(factor, rows.dtype), x) for x in gradients]


def _needs_clip(parameter: Tensor) -> bool:
    # Read as a field, so that a trace notices when it changes.
    return not hasattr(parameter, "need_clip") or parameter._get("need_clip")


def _positive(clip_norm: float) -> float:
    if not 0 < clip_norm < float("inf"):
        raise ValueError(f"clip_norm must be positive and finite, but is {clip_norm}.")
    return float(clip_norm)
