"""The base class of learning rate schedules."""

import abc
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from dpt import unique_name
from dpt.ir.roles import Role
from dpt.optimizer.settings import non_negative
from dpt.runtime.tracing.tracer import untraceable
from dpt.tensor.dispatch import named_state
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Strength, Tensor


def run_time_number(stem: str, number: float, role: Role | None = None) -> Tensor:
    """A tensor that acts like a number. A compiled step reads it at each run."""
    return named_state(unique_name.generate(stem), number, role, Strength.NUMBER)


def kept_in(attribute: str) -> Any:
    """A number kept in a tensor: steps watch Python attributes, and would retrace as it changed."""
    return property(
        lambda self: getattr(self, attribute).item(),
        lambda self, number: getattr(self, attribute).set_value(number),
    )


def require_untraced() -> None:
    if mode.recorder and mode.recorder.is_step and not mode.recorder.can_read:
        raise untraceable(
            "A learning rate schedule is stepped here", "Call scheduler.step() between steps."
        )


class LRScheduler(abc.ABC):
    """The base class of learning-rate schedules, which an optimizer takes as its rate.

    An epoch is one call of `step`, whether that comes after each batch or after each pass. Calling
    the schedule gives the current rate. A subclass defines `get_lr`.

    Args:
        learning_rate: The rate at the start.
        last_epoch: The epoch before the first.
        verbose: Whether to print each new rate.

    Attributes:
        base_lr: The rate at the start.
        last_epoch: The current epoch.
        last_lr: The current rate.
        keys: The attributes that `state_dict` holds.

    Example:
        >>> schedule = dpt.optimizer.lr.StepDecay(1.0, step_size=1, gamma=0.5)
        >>> optimizer = dpt.optimizer.SGD(schedule, nn.Linear(4, 2).parameters())
        >>> schedule.step()
        >>> optimizer.get_lr()
        0.5
    """

    base_lr: float
    last_lr = kept_in("_rate")
    last_epoch = kept_in("_epoch")
    keys: Sequence[str] = ("last_epoch", "last_lr")

    def __init__(
        self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.base_lr, self.verbose = non_negative("The learning rate", learning_rate), verbose
        self._rate = run_time_number("learning_rate", self.base_lr, Role.HYPERPARAMETER)
        self._epoch = run_time_number("last_epoch", last_epoch)
        LRScheduler.step(self)

    @abc.abstractmethod
    def get_lr(self) -> float:
        """The rate for `last_epoch`."""

    def __call__(self) -> float:
        return self.last_lr

    def step(self, epoch: int | None = None) -> None:
        """Move on by one, or to `epoch`."""
        require_untraced()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rate(self.get_lr())

    def _set_rate(self, rate: float) -> None:
        if self.last_lr >= 0 and not rate >= 0:
            warnings.warn(
                f"{type(self).__name__} gives the learning rate {rate} at epoch {self.last_epoch}, "
                "so updates will no longer lower the loss. Keep the schedule at or above 0.",
                stacklevel=3,
            )
        self.last_lr = float(rate)
        if self.verbose:
            print(f"Epoch {self.last_epoch}: {type(self).__name__} set learning rate to {rate}.")

    def state_keys(self) -> None:  # noqa: B027
        """A subclass with more state sets `self.keys` here."""

    def state_dict(self) -> dict[str, Any]:
        """The schedule's position, for a checkpoint."""
        self.state_keys()
        return {key: getattr(self, key) for key in self.keys}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to the position that `state_dict` returned."""
        self._require_fit(state_dict)
        for key in self.keys:
            setattr(self, key, state_dict[key])

    def _require_fit(self, state_dict: Mapping[str, Any]) -> None:
        if missing := [key for key in self.state_dict() if key not in state_dict]:
            raise ValueError(f"The state lacks {missing}; it is not a {type(self).__name__}'s.")
