"""Learning rate schedules. Pass one as `learning_rate`, and call its `step` between steps."""

import bisect
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dpt.optimizer.cycles import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from dpt.optimizer.scheduler import LRScheduler, kept_in, require_untraced, run_time_number
from dpt.optimizer.settings import positive
from dpt.tensor.provenance import user_level
from dpt.tensor.tensor import TensorLike

__all__ = [
    "CosineAnnealingDecay",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRScheduler",
    "LambdaDecay",
    "LinearLR",
    "LinearWarmup",
    "MultiStepDecay",
    "MultiplicativeDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycleLR",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "StepDecay",
]


class StepDecay(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(
        self,
        learning_rate: float,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.step_size, self.gamma = positive("step_size", step_size), _fraction("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** (self.last_epoch // self.step_size)


class MultiStepDecay(LRScheduler):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self,
        learning_rate: float,
        milestones: Sequence[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.milestones, self.gamma = _rising("milestones", milestones), _fraction("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** bisect.bisect(self.milestones, self.last_epoch)


class ExponentialDecay(LRScheduler):
    """Multiplies the rate by `gamma` every epoch."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = _fraction("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma**self.last_epoch


class NaturalExpDecay(LRScheduler):
    """The rate times `exp(-gamma * epoch)`."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = positive("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.exp(-self.gamma * self.last_epoch)


class InverseTimeDecay(LRScheduler):
    """The rate divided by `1 + gamma * epoch`."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        if gamma < 0:
            _warn(
                f"InverseTimeDecay will raise the rate, since gamma is {gamma}. Make it positive."
            )
        self.gamma = gamma
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr / (1 + self.gamma * self.last_epoch)


class PolynomialDecay(LRScheduler):
    """Falls to `end_lr` at `decay_steps`, by that `power` of the share of them that is left.

    With `cycle`, it rises and falls again toward each multiple of `decay_steps`.
    """

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.decay_steps = positive("decay_steps", decay_steps)
        self.end_lr, self.power, self.cycle = end_lr, positive("power", power), cycle
        super().__init__(learning_rate, last_epoch, verbose)
        if end_lr > learning_rate:
            _warn(_not_falling("PolynomialDecay", learning_rate, "end_lr", end_lr))

    def get_lr(self) -> float:
        progress = self.last_epoch / self.decay_steps
        progress = progress / max(math.ceil(progress), 1) if self.cycle else min(progress, 1)
        return (self.base_lr - self.end_lr) * (1 - progress) ** self.power + self.end_lr


class PiecewiseDecay(LRScheduler):
    """`values[i]` until `boundaries[i]`, and then the last value."""

    def __init__(
        self,
        boundaries: Sequence[int],
        values: Sequence[float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if len(values) <= len(boundaries):
            raise ValueError(f"{len(boundaries)} boundaries need more than {len(values)} values.")
        if unused := list(values[len(boundaries) : -1]):
            _warn(f"PiecewiseDecay will skip the values {unused}. Give each of them a boundary.")
        self.boundaries, self.values = _rising("boundaries", boundaries), list(values)
        super().__init__(last_epoch=last_epoch, verbose=verbose)

    def get_lr(self) -> float:
        piece = bisect.bisect(self.boundaries, self.last_epoch)
        return self.values[piece if piece < len(self.boundaries) else -1]


class CosineAnnealingDecay(LRScheduler):
    """Follows a cosine down to `eta_min` at `T_max`, and back up after that."""

    def __init__(
        self,
        learning_rate: float,
        T_max: int,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_max, self.eta_min = positive("T_max", T_max), eta_min
        super().__init__(learning_rate, last_epoch, verbose)
        if eta_min > learning_rate:
            _warn(_not_falling("CosineAnnealingDecay", learning_rate, "eta_min", eta_min))

    def get_lr(self) -> float:
        height = (1 + math.cos(math.pi * self.last_epoch / self.T_max)) / 2
        return self.eta_min + (self.base_lr - self.eta_min) * height


class LinearWarmup(LRScheduler):
    """Rises from `start_lr` to `end_lr`, then follows `learning_rate`: a number or a schedule.

    With 0 `warmup_steps` it follows `learning_rate` from the start.

    Example:
        >>> decay = dpt.optimizer.lr.CosineAnnealingDecay(1.0, T_max=100)
        >>> schedule = dpt.optimizer.lr.LinearWarmup(decay, 4, start_lr=0, end_lr=1.0)
        >>> schedule.step()
        >>> schedule()
        0.25
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if isinstance(learning_rate, ReduceOnPlateau):
            raise TypeError("LinearWarmup cannot lead into ReduceOnPlateau, which needs a metric.")
        if warmup_steps and not start_lr < end_lr:
            raise ValueError(f"A warm-up needs start_lr < end_lr, not {start_lr} and {end_lr}.")
        self.learning_rate, self.start_lr, self.end_lr = learning_rate, start_lr, end_lr
        self.warmup_steps = _count("warmup_steps", warmup_steps)
        super().__init__(start_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        if self.last_epoch < self.warmup_steps:
            rise = self.end_lr - self.start_lr
            return rise * self.last_epoch / self.warmup_steps + self.start_lr
        if not isinstance(self.learning_rate, LRScheduler):
            return self.learning_rate
        self.learning_rate.step(self.last_epoch - self.warmup_steps)
        return self.learning_rate()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if isinstance(self.learning_rate, LRScheduler):
            state["LinearWarmup_LR"] = self.learning_rate.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._require_fit(state_dict)
        if isinstance(self.learning_rate, LRScheduler):
            self.learning_rate.set_state_dict(state_dict["LinearWarmup_LR"])
        super().set_state_dict(state_dict)


class NoamDecay(LRScheduler):
    """Rises linearly for `warmup_steps`, then falls with the root of the epoch."""

    def __init__(
        self,
        d_model: int,
        warmup_steps: int,
        learning_rate: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.d_model = positive("d_model", d_model)
        self.warmup_steps = _count("warmup_steps", warmup_steps)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        rising = self.warmup_steps**-1.5 * self.last_epoch if self.warmup_steps else math.inf
        falling = max(self.last_epoch, 1) ** -0.5
        return self.base_lr * self.d_model**-0.5 * min(rising, falling)


class LambdaDecay(LRScheduler):
    """The rate times `lr_lambda(epoch)`."""

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.lr_lambda(self.last_epoch)


class MultiplicativeDecay(LRScheduler):
    """Multiplies the rate by `lr_lambda(epoch)` at each epoch from 1 on."""

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if not callable(lr_lambda):
            raise TypeError(f"lr_lambda must be a function of the epoch, not {lr_lambda!r}.")
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return math.prod(map(self.lr_lambda, range(1, self.last_epoch + 1)), start=self.base_lr)

    def step(self, epoch: int | None = None) -> None:
        require_untraced()
        if epoch in (None, following := self.last_epoch + 1):  # so that a run takes linear time
            rate, self.last_epoch = self.last_lr * self.lr_lambda(following), following
            self._set_rate(rate)
        else:
            super().step(epoch)


class LinearLR(LRScheduler):
    """Moves a factor on the rate along a straight line, and then holds it.

    Args:
        total_steps: The epoch at which the line ends.
        start_factor: The factor at epoch 0; above 0 and at most 1.
        end_factor: The last factor; from 0 to 1.
    """

    def __init__(
        self,
        learning_rate: float,
        total_steps: int,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "LinearLR needs 0 < start_factor <= 1 and 0 <= end_factor <= 1, not "
                f"{start_factor} and {end_factor}."
            )
        self.total_steps = positive("total_steps", total_steps)
        self.start_factor, self.end_factor = start_factor, end_factor
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        progress = min(self.last_epoch / self.total_steps, 1)
        return self.base_lr * ((1 - progress) * self.start_factor + progress * self.end_factor)


class ReduceOnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has stalled for more than `patience` epochs.

    Args:
        mode: "min" if a lower metric is better, else "max".
        threshold: The least gain that counts.
        threshold_mode: "rel" if that is a share of the best metric, or "abs".
        cooldown: How many epochs are ignored after a reduction.
        min_lr: The rate goes no lower.
        epsilon: A smaller reduction is left out.
    """

    keys = ("cooldown_counter", "best", "num_bad_epochs", "last_epoch", "last_lr")
    cooldown_counter = kept_in("_cooldown_counter")
    num_bad_epochs = kept_in("_num_bad_epochs")

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        epsilon: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        self.mode, self.threshold_mode = mode.lower(), threshold_mode.lower()
        if self.mode not in ("min", "max") or self.threshold_mode not in ("rel", "abs"):
            raise ValueError(
                "mode is 'min' or 'max' and threshold_mode is 'rel' or 'abs', "
                f"not {mode!r} and {threshold_mode!r}."
            )
        self.factor, self.patience = _fraction("factor", factor), patience
        self.threshold, self.cooldown = threshold, cooldown
        self.min_lr, self.epsilon = min_lr, epsilon
        self._best = run_time_number("best", math.nan)
        self._cooldown_counter = run_time_number("cooldown_counter", 0)
        self._num_bad_epochs = run_time_number("num_bad_epochs", 0)
        super().__init__(learning_rate, verbose=verbose)
        if min_lr > learning_rate:
            _warn(_not_falling("ReduceOnPlateau", learning_rate, "min_lr", min_lr))

    @property
    def best(self) -> float | None:
        """The best metric so far, or None."""
        return None if math.isnan(self._best.item()) else self._best.item()

    @best.setter
    def best(self, metric: float | None) -> None:
        self._best.set_value(math.nan if metric is None else metric)

    def get_lr(self) -> float:
        return self.last_lr

    def step(self, metrics: TensorLike, epoch: int | None = None) -> None:  # type: ignore[override]
        """End an epoch whose metric was `metrics`, a number or a tensor of one."""
        require_untraced()
        metric = float(metrics.item() if hasattr(metrics, "item") else metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
            return
        if self._is_best(metric):
            self.best, self.num_bad_epochs = metric, 0
        else:
            self.num_bad_epochs += 1
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            rate = max(self.last_lr * self.factor, self.min_lr)
            if self.last_lr - rate > self.epsilon:
                self._set_rate(rate)

    def _is_best(self, metric: float) -> bool:
        if (best := self.best) is None:
            return True
        margin = best * self.threshold if self.threshold_mode == "rel" else self.threshold
        return metric < best - margin if self.mode == "min" else metric > best + margin


def _warn(message: str) -> None:
    """About settings that Paddle accepts too, at the line that made the schedule."""
    warnings.warn(message, stacklevel=user_level())


def _not_falling(schedule: str, rate: float, name: str, floor: float) -> str:
    return (
        f"{schedule} will not lower the rate, since {name}={floor} is above "
        f"learning_rate={rate}. Pass a smaller {name}, such as 0."
    )


def _count(name: str, number: float) -> float:
    if not number >= 0:
        raise ValueError(f"{name} must be at least 0, but is {number}.")
    return number


def _fraction(name: str, number: float) -> float:
    if not 0 <= number < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, but is {number}.")
    return number


def _rising(name: str, epochs: Sequence[int]) -> list[int]:
    if any(a >= b for a, b in itertools.pairwise(epochs)):
        raise ValueError(f"{name} must rise, but are {list(epochs)}.")
    return list(epochs)
