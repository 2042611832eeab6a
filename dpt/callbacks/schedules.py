"""Moves the optimizer's learning rate schedule on."""

from dpt.callbacks.base import Callback, Logs
from dpt.optimizer.lr import ReduceOnPlateau


class LRScheduler(Callback):
    """Steps the optimizer's schedule. Unless it is given one, `fit` does so after **each batch**.

    A `ReduceOnPlateau` schedule is instead given each validation's loss, or with no validation each
    epoch's.

    Args:
        by_step: Whether to step it after each batch.
        by_epoch: Whether to step it after each epoch, which needs `by_step=False`.
    """

    def __init__(self, by_step: bool = True, by_epoch: bool = False) -> None:
        if by_step and by_epoch:
            raise ValueError("To step a schedule by epoch, pass by_step=False too.")
        self.by_step, self.by_epoch = by_step, by_epoch

    def on_train_begin(self, logs: Logs) -> None:
        if (plateau := self._plateau()) and plateau.mode == "max":
            raise ValueError(
                "fit gives a ReduceOnPlateau the loss, which should fall. To follow a metric, use "
                "a constant rate and dpt.callbacks.ReduceLROnPlateau."
            )

    def on_train_batch_end(self, step: int, logs: Logs) -> None:
        if self.by_step:
            self._step()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.by_epoch:
            self._step()
        if not self.params["validates"]:
            self.on_eval_end(logs)

    def on_eval_end(self, logs: Logs) -> None:
        if plateau := self._plateau():
            plateau.step(sum(logs["loss"]))

    def _step(self) -> None:
        schedule = self.model.optimizer.get_lr_scheduler()
        if schedule and not isinstance(schedule, ReduceOnPlateau):
            schedule.step()

    def _plateau(self) -> ReduceOnPlateau | None:
        schedule = self.model.optimizer and self.model.optimizer.get_lr_scheduler()
        is_ours = isinstance(schedule, ReduceOnPlateau) and (self.by_step or self.by_epoch)
        return schedule if is_ours else None
