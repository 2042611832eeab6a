"""Writes losses and metrics for TensorBoard."""

import importlib
import os
import time
from collections.abc import Mapping
from typing import Any

from dpt import files
from dpt.callbacks.base import Callback, Logs, at_least, scalars_of
from dpt.distributed import get_rank


class TensorBoard(Callback):
    """Writes event files on rank 0. It needs `tensorboardX`, which dpt's extra `tensorboard` has.

    The tags begin with `train/` for batches, `epoch/` for epochs' means and `eval/` for validation.
    All go by the count of batches trained on. A resumed run replaces what followed its checkpoint.

    Args:
        log_dir: The folder.
        log_freq: Every how many batches to write.
    """

    def __init__(self, log_dir: str | os.PathLike[str], log_freq: int = 1) -> None:
        try:
            importlib.import_module("tensorboardX")  # now, so that no training is lost to it
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("TensorBoard needs: pip install tensorboardX") from error
        self.log_dir, self.log_freq = log_dir, at_least(1, "log_freq", log_freq)
        self._batches = 0
        self._purge_from: int | None = None
        self._writer: Any = None

    def on_train_batch_end(self, step: int, logs: Logs) -> None:
        self._batches += 1
        if self._batches % self.log_freq == 0:
            self._write("train", logs | {"learning_rate": self.model.optimizer.get_lr()})

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._write("epoch", logs)

    def on_eval_end(self, logs: Logs) -> None:
        self._write("eval", logs)
        if "epochs" not in self.params:
            self.on_train_end(logs)

    def on_train_end(self, logs: Logs) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = self._purge_from = None

    def state_dict(self) -> dict[str, Any]:
        # A kill must not lose what the checkpoint is past, and a flush leaves events in a queue.
        if self._writer is not None:
            self.on_train_end({})
        return {"batches": self._batches}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._batches = state_dict["batches"]
        self._purge_from = self._batches + 1

    def _write(self, group: str, logs: Logs) -> None:
        if get_rank() != 0 or files.is_dry_run:
            return
        if self._writer is None:
            self._writer = importlib.import_module("tensorboardX").SummaryWriter(
                os.path.expanduser(self.log_dir),
                purge_step=self._purge_from,
                flush_secs=5,
                filename_suffix=f".{time.time_ns()}",  # or it overwrites a file of the same second
            )
        for name, value in scalars_of(logs).items():
            self._writer.add_scalar(f"{group}/{name}", value, self._batches)
