"""Callbacks that act when validation has stopped improving."""

import math
import warnings
from typing import Any

from dpt.callbacks.base import Callback, Logs, at_least
from dpt.callbacks.checkpoints import save_on_rank_0
from dpt.distributed import get_rank

_FALLING = ("loss", "err", "mse", "mae", "perplexity")
_RISING = ("acc", "auc", "precision", "recall", "f1", "iou", "dice")


class _Plateau(Callback):
    def __init__(
        self, monitor: str, mode: str, patience: int, min_delta: float, verbose: int
    ) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode must be 'auto', 'min' or 'max', not {mode!r}.")
        self.monitor, self.mode = monitor, _mode_for(monitor) if mode == "auto" else mode
        self.patience, self.verbose = at_least(0, "patience", patience), verbose
        self.min_delta = abs(min_delta)
        self._restart()

    def on_train_begin(self, logs: Logs) -> None:
        self._restart()
        if not self.params.get("validates", True) and get_rank() == 0:
            warnings.warn(f"{type(self).__name__} does nothing without eval_data.", stacklevel=5)
        if "metrics" in self.params and self.monitor.startswith("val_"):  # Keras's habit
            self._require_among(self.params["metrics"])

    def state_dict(self) -> dict[str, Any]:
        return {"best_value": self.best_value, "_wait": self._wait}

    def _restart(self) -> None:
        self.best_value, self._wait = math.inf if self.mode == "min" else -math.inf, 0

    def _improves(self, logs: Logs) -> bool:
        """Takes note of the value if it does. NaN never does."""
        self._require_among([name for name in logs if name not in ("step", "batch_size")])
        value = logs[self.monitor]
        value = float(value[0] if isinstance(value, list | tuple) else value)
        sign = 1 if self.mode == "max" else -1
        if is_better := sign * value - self.min_delta > sign * self.best_value:
            self.best_value, self._wait = value, 0
        return is_better

    def _require_among(self, names: list[str]) -> None:
        if self.monitor not in names:
            raise ValueError(
                f"{type(self).__name__} monitors {self.monitor!r}, but validation gives {names}."
            )

    def _say(self, message: str) -> None:
        if self.verbose and get_rank() == 0:
            print(f"{message}: {self.monitor} has stalled at {self.best_value:.4g}", flush=True)


class EarlyStopping(_Plateau):
    """Ends `fit` once a value of the validation has stopped improving.

    Args:
        monitor: `"loss"`, or a metric's name.
        mode: `"min"` or `"max"`, whichever is better, or `"auto"` to go by a well-known name.
        patience: After how many validations in a row with no improvement to stop.
        verbose: Whether to say so.
        min_delta: By how much the value must beat the best so far.
        baseline: The best so far, to begin with.
        save_best_model: Whether to save the best as `best_model`, if `fit` has a `save_dir`.
    """

    def __init__(
        self,
        monitor: str = "loss",
        mode: str = "auto",
        patience: int = 0,
        verbose: int = 1,
        min_delta: float = 0,
        baseline: float | None = None,
        save_best_model: bool = True,
    ) -> None:
        self.baseline, self.save_best_model = baseline, save_best_model
        super().__init__(monitor, mode, patience, min_delta, verbose)

    def on_eval_end(self, logs: Logs) -> None:
        if not self._improves(logs):
            self._wait += 1
            if self._wait >= self.patience:
                self.model.stop_training = True
                self._say("Stopping early")
        elif self.save_best_model:
            save_on_rank_0(self.model, self.params["save_dir"], "best_model")

    def _restart(self) -> None:
        super()._restart()
        if self.baseline is not None:
            self.best_value = float(self.baseline)


class ReduceLROnPlateau(_Plateau):
    """Lowers a constant learning rate whenever a value of the validation has stopped improving.

    Args:
        monitor: `"loss"`, or a metric's name.
        factor: What the rate is multiplied by.
        patience: After how many validations in a row with no improvement.
        verbose: Whether to say so.
        mode: As for `EarlyStopping`.
        min_delta: By how much the value must beat the best so far.
        cooldown: For how many validations after a change to start no new count.
        min_lr: The lowest rate.
    """

    _cooling: int

    def __init__(
        self,
        monitor: str = "loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 1,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> None:
        if not 0 <= factor < 1:
            raise ValueError(f"factor must be at least 0 and below 1, not {factor}.")
        self.factor, self.cooldown, self.min_lr = factor, at_least(0, "cooldown", cooldown), min_lr
        super().__init__(monitor, mode, patience, min_delta, verbose)

    def on_train_begin(self, logs: Logs) -> None:
        if self.model.optimizer.get_lr_scheduler():
            raise ValueError(
                "ReduceLROnPlateau needs a constant rate, but this one has a schedule."
            )
        super().on_train_begin(logs)

    def on_eval_end(self, logs: Logs) -> None:
        self._cooling = max(self._cooling - 1, 0)
        if self._improves(logs) or self._cooling:
            return
        self._wait += 1
        optimizer = self.model.optimizer
        if self._wait >= self.patience and optimizer.get_lr() > self.min_lr:
            optimizer.set_lr(max(optimizer.get_lr() * self.factor, self.min_lr))
            self._cooling, self._wait = self.cooldown, 0
            self._say(f"Lowering the learning rate to {optimizer.get_lr():.4g}")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_cooling": self._cooling}

    def _restart(self) -> None:
        super()._restart()
        self._cooling = 0


def _mode_for(monitor: str) -> str:
    for mode, words in (("min", _FALLING), ("max", _RISING)):
        if any(word in monitor.lower() for word in words):
            return mode
    raise ValueError(f"Say whether {monitor!r} should fall or rise, with mode='min' or 'max'.")
