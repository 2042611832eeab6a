"""Says when and where `Model.fit` saves."""

import os
from typing import Any

from dpt.callbacks.base import Callback, Logs, at_least
from dpt.optimizer import slots
from dpt.runtime.state import state_store


class ModelCheckpoint(Callback):
    """Has `fit` save in a folder, and resume from it. `fit(save_dir=...)` adds one.

    Beside the checkpoints to resume from, it writes files for `Model.load`: one named by each
    saved epoch's number, and `final`.

    Args:
        save_freq: Every how many epochs to save, beginning with the first.
        save_dir: The folder; by default, `fit`'s.
        save_steps: Also write a checkpoint after every so many batches.
        keep: How many checkpoints to keep, or None for all.
    """

    def __init__(
        self,
        save_freq: int = 1,
        save_dir: str | os.PathLike[str] | None = None,
        *,
        save_steps: int | None = None,
        keep: int | None = 3,
    ) -> None:
        self.save_freq, self.save_dir = at_least(1, "save_freq", save_freq), save_dir
        self.save_steps = None if save_steps is None else at_least(1, "save_steps", save_steps)
        self.keep = None if keep is None else at_least(1, "keep", keep)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch % self.save_freq == 0:
            save_on_rank_0(self.model, self.save_dir or self.params["save_dir"], str(epoch))

    def on_train_end(self, logs: Logs) -> None:
        save_on_rank_0(self.model, self.save_dir or self.params["save_dir"], "final")


def save_on_rank_0(model: Any, folder: str | os.PathLike[str] | None, name: str) -> None:
    if folder is None:
        return
    if model.optimizer:
        slots.gather(model.optimizer._slots)
    state_store.on_rank_0(lambda: model.save(os.path.join(folder, name)))
