"""Learning rate schedules that both rise and fall."""

import itertools
import math
from collections.abc import Callable

from dpt.optimizer.scheduler import LRScheduler, kept_in, require_untraced, run_time_number
from dpt.optimizer.settings import non_negative, positive


class OneCycleLR(LRScheduler):
    """Rises once to a peak, and then falls to a low rate. Step it after each batch.

    Args:
        max_learning_rate: The peak.
        total_steps: The length of the run. To step more often is an error.
        divide_factor: The rate starts at the peak over this.
        end_learning_rate: The rate of the last batch.
        phase_pct: The share of the run in which it rises.
        anneal_strategy: "cos" or "linear".
        three_phase: Whether it first falls back to the start as fast as it rose.

    Example:
        >>> schedule = dpt.optimizer.lr.OneCycleLR(1.0, total_steps=10)
        >>> [(round(schedule(), 2), schedule.step())[0] for _ in range(4)]
        [0.04, 0.52, 1.0, 0.95]
    """

    def __init__(
        self,
        max_learning_rate: float,
        total_steps: int,
        divide_factor: float = 25.0,
        end_learning_rate: float = 0.0001,
        phase_pct: float = 0.3,
        anneal_strategy: str = "cos",
        three_phase: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}.")
        if not 0 <= phase_pct <= 1 or (three_phase and phase_pct >= 0.5):
            raise ValueError(
                f"phase_pct must be from 0 to 1, and below 0.5 with three_phase, not {phase_pct}."
            )
        self.max_lr = non_negative("max_learning_rate", max_learning_rate)
        self.end_lr = non_negative("end_learning_rate", end_learning_rate)
        self.total_steps, self.phase_pct = positive("total_steps", total_steps), phase_pct
        self.anneal_strategy, self.three_phase = anneal_strategy, three_phase
        self._require_within(last_epoch + 1)
        super().__init__(
            self.max_lr / positive("divide_factor", divide_factor), last_epoch, verbose
        )

    def get_lr(self) -> float:
        peak = self.phase_pct * self.total_steps - 1
        back = [(2 * peak, self.base_lr)] if self.three_phase else []
        corners = [
            (0, self.base_lr),
            (peak, self.max_lr),
            *back,
            (self.total_steps - 1, self.end_lr),
        ]
        phases = list(itertools.pairwise(corners))
        (start, first), (end, last) = next(
            (phase for phase in phases if self.last_epoch <= phase[1][0]), phases[-1]
        )
        progress = (self.last_epoch - start) / (end - start) if end != start else 1
        if self.anneal_strategy == "cos":
            return _along_cosine(first, last, progress)
        return max(first + (last - first) * progress, 0)  # the last step() overshoots the line

    def step(self, epoch: int | None = None) -> None:
        require_untraced()
        self._require_within(self.last_epoch + 1 if epoch is None else epoch)
        super().step(epoch)

    def _require_within(self, epoch: int) -> None:
        if epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR has total_steps={self.total_steps}, and cannot go on to step {epoch}. "
                "Count all batches of all epochs in total_steps."
            )


class CyclicLR(LRScheduler):
    """Goes up and down between two rates, in straight lines. Step it after each batch.

    Args:
        base_learning_rate: The bottom, where it starts.
        max_learning_rate: The top.
        step_size_up: The length of a rise.
        step_size_down: That of a fall; by default the same.
        mode: "triangular" keeps the height, "triangular2" halves it in each cycle, and "exp_range"
            multiplies it by `exp_gamma` at each step.
        exp_gamma: For "exp_range".
        scale_fn: Gives a factor on the height, in place of `mode`.
        scale_mode: What `scale_fn` is given: the "cycle", from 1, or the "iterations" so far.

    Example:
        >>> schedule = dpt.optimizer.lr.CyclicLR(0.5, 1.0, step_size_up=2)
        >>> [(schedule(), schedule.step())[0] for _ in range(5)]
        [0.5, 0.75, 1.0, 0.75, 0.5]
    """

    def __init__(
        self,
        base_learning_rate: float,
        max_learning_rate: float,
        step_size_up: int,
        step_size_down: int | None = None,
        mode: str = "triangular",
        exp_gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if scale_fn is None and mode not in ("triangular", "triangular2", "exp_range"):
            raise ValueError(f"mode is 'triangular', 'triangular2' or 'exp_range', not {mode!r}.")
        if scale_mode not in ("cycle", "iterations"):
            raise ValueError(f"scale_mode is 'cycle' or 'iterations', not {scale_mode!r}.")
        self.max_lr = non_negative("max_learning_rate", max_learning_rate)
        self.step_size_up = positive("step_size_up", step_size_up)
        down = step_size_up if step_size_down is None else step_size_down
        self.step_size_down = positive("step_size_down", down)
        self.mode, self.gamma = mode, exp_gamma
        self.scale_fn, self.scale_mode = scale_fn, scale_mode
        super().__init__(base_learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        up, down = self.step_size_up, self.step_size_down
        cycles, position = divmod(self.last_epoch, up + down)
        height = min(position / up, (up + down - position) / down)
        if self.scale_fn is not None:
            height *= self.scale_fn(cycles + 1 if self.scale_mode == "cycle" else self.last_epoch)
        elif self.mode != "triangular":
            height *= 0.5**cycles if self.mode == "triangular2" else self.gamma**self.last_epoch
        return self.base_lr + (self.max_lr - self.base_lr) * height


class CosineAnnealingWarmRestarts(LRScheduler):
    """Follows a cosine down, and then starts again from the top.

    Args:
        T_0: The epoch of the first restart.
        T_mult: How many times longer each fall is than the one before; a whole number.
        eta_min: The rate that a fall approaches.

    Example:
        >>> schedule = dpt.optimizer.lr.CosineAnnealingWarmRestarts(1.0, T_0=2)
        >>> [(schedule(), schedule.step())[0] for _ in range(4)]
        [1.0, 0.5, 1.0, 0.5]
    """

    keys = ("last_epoch", "last_lr", "_fraction")
    _fraction = kept_in("_part_of_epoch")

    def __init__(
        self,
        learning_rate: float,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if not (T_mult >= 1 and T_mult % 1 == 0):
            raise ValueError(f"T_mult must be a whole number of at least 1, but is {T_mult}.")
        self.T_0, self.T_mult, self.eta_min = positive("T_0", T_0), T_mult, eta_min
        self._part_of_epoch = run_time_number("part_of_epoch", 0.0)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        position, length = self.last_epoch + self._fraction, self.T_0
        while self.T_mult > 1 and position >= length:
            position, length = position - length, length * self.T_mult
        return _along_cosine(self.base_lr, self.eta_min, position % length / length)

    def step(self, epoch: float | None = None) -> None:
        """Move on by one, or to `epoch`, which may be such as `epoch + batch / batches`."""
        require_untraced()
        if epoch is not None:
            self._fraction = non_negative("epoch", epoch) % 1
        super().step(None if epoch is None else math.floor(epoch))


def _along_cosine(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2
