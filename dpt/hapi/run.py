"""A call of `Model.fit`: its epochs, and its place in them, which a checkpoint holds."""

import copy
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from dpt.callbacks import ModelCheckpoint
from dpt.checkpoint.checkpointer import Checkpointer
from dpt.distributed import barrier, broadcast_object, get_rank
from dpt.hapi.batches import length_of
from dpt.hapi.callback_list import CallbackList
from dpt.hapi.passes import go_through
from dpt.hapi.tally import Tally
from dpt.io import DataLoader
from dpt.nn import Layer

BETWEEN, TRAINING, VALIDATING = "between epochs", "training", "validating"


@dataclass
class Run:
    model: Any
    loader: DataLoader
    eval_loader: DataLoader | None
    callbacks: CallbackList
    saving: ModelCheckpoint
    epochs: int
    eval_freq: int
    accumulate: int
    num_iters: int | None

    def __post_init__(self) -> None:
        self._tally, self._steps = Tally(self.model._metrics), length_of(self.loader)
        self._progress: dict[str, Any] = {"epoch": 0, "batches": 0, "phase": BETWEEN}
        self._progress["has_gradients"] = False
        self._logs: dict[str, Any] = {}
        self._checkpointer: Checkpointer | None = None

    def fit(self) -> None:
        self.model.stop_training = False
        self.callbacks.call("on_train_begin", {})
        self.model.network.train()
        try:
            if folder := self.saving.save_dir or self.saving.params["save_dir"]:
                self._resume_from(folder)
            while self._progress["phase"] != BETWEEN or not self._is_finished():
                self._finish_epoch()
        finally:
            self._checkpointer = None  # it refers back to this, and would keep the folder locked
        self.callbacks.call("on_train_end", self._logs)
        barrier()  # so that any rank may load what rank 0 has saved

    def _finish_epoch(self) -> None:
        progress, epoch = self._progress, self._progress["epoch"]
        if progress["phase"] == BETWEEN:
            self.model.network.train()
            self.callbacks.call("on_epoch_begin", epoch, {})
            progress["phase"] = TRAINING
        if progress["phase"] == TRAINING:
            self._train()
            if self.eval_loader is not None and epoch % self.eval_freq == 0:
                self._begin_validation()
                progress["phase"] = VALIDATING
        if progress["phase"] == VALIDATING and self.eval_loader is not None:
            self._validate(self.eval_loader)
        self._tally.reset()
        progress.update(epoch=epoch + 1, phase=BETWEEN)
        # A callback may go by the clock, or run on one rank.
        self.model.stop_training = broadcast_object(bool(self.model.stop_training))
        if self._checkpointer and (epoch % self.saving.save_freq == 0 or self._is_finished()):
            self._checkpointer.save()

    def _train(self) -> None:
        progress, every = self._progress, self.saving.save_steps
        left = self.num_iters and max(self.num_iters - progress["batches"], 0)
        for _ in go_through(self.loader, self._learn, "train", self.callbacks, self._tally, left):
            if self._checkpointer and every and progress["batches"] % every == 0:
                self._checkpointer.save()
            self._save_if_signalled()
        if progress["has_gradients"]:  # a stream does not say which batch is its last
            self.model._update()
            progress["has_gradients"] = False
        self._logs = self._tally.totals()
        self.callbacks.call("on_epoch_end", progress["epoch"], copy.copy(self._logs))
        self._tally.reset()

    def _learn(self, batch: Any) -> list[Any]:
        done, batches = self._tally.steps + 1, self._progress["batches"] + 1
        update = done % self.accumulate == 0 or done == self._steps or batches == self.num_iters
        losses = self.model._train_on(batch, update)
        self._progress.update(batches=batches, has_gradients=not update)
        return losses

    def _begin_validation(self) -> None:
        assert self.eval_loader is not None
        logs = {"steps": length_of(self.eval_loader), "metrics": self.model._log_names()}
        self.callbacks.call("on_eval_begin", logs)

    def _validate(self, loader: DataLoader) -> None:
        for _ in go_through(loader, self.model._evaluate_on, "eval", self.callbacks, self._tally):
            self._save_if_signalled()
        self.callbacks.call("on_eval_end", self._tally.totals())

    def _is_finished(self) -> bool:
        if self.num_iters is None:
            return self.model.stop_training or self._progress["epoch"] >= self.epochs
        return self.model.stop_training or self._progress["batches"] >= self.num_iters

    def _save_if_signalled(self) -> None:
        if self._checkpointer:
            self._checkpointer.save_if_signalled()

    def _resume_from(self, folder: Any) -> None:
        setup, progress = self.model._setup, self._progress
        parts = {"model": setup.network, "optimizer": setup.optimizer}
        if isinstance(setup.loss, Layer) and setup.loss.state_dict():
            parts["loss"] = setup.loss
        keep = self.saving.keep
        self._checkpointer = Checkpointer(folder, keep, progress=progress, fit=self, **parts)
        if self._checkpointer.restore():
            self._announce(folder)
        if progress["phase"] != BETWEEN:
            # Callbacks may set themselves up in these. What else they change is then put back.
            self.callbacks.call("on_epoch_begin", progress["epoch"], {})
            if progress["phase"] == VALIDATING and self.eval_loader is not None:
                self._begin_validation()
            self._checkpointer.restore()
        self._checkpointer.save_if_signalled()  # it listens from its first call

    def _announce(self, folder: Any) -> None:
        epoch, batches = self._progress["epoch"], self._progress["batches"]
        if get_rank() != 0:
            return
        if self._progress["phase"] == BETWEEN and self._is_finished():
            how = "stopped early" if self.model.stop_training else "finished"
            warnings.warn(
                f"Nothing is left to train: the run in {folder} {how} after {epoch} epochs, and "
                "its weights are loaded. For a new run, use another save_dir.",
                stacklevel=5,
            )
        else:
            message = f"dpt: resuming {folder} in epoch {epoch + 1}, after {batches} batches in all"
            print(message, file=sys.stderr, flush=True)

    def state_dict(self) -> dict[str, Any]:
        """The loaders are no parts of their own, so that only this loop says when to save."""
        layers = self.model.network.named_sublayers(include_self=True)
        return {name: part.state_dict() for name, part in self._parts().items()} | {
            "in_eval_mode": [path for path, layer in layers if not layer.training],
            "stop_training": bool(self.model.stop_training),
            "logs": {k: x for k, x in self._logs.items() if k == "loss" or isinstance(x, Real)},
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            if name in state:
                part.set_state_dict(state[name])
        in_eval_mode = set(state["in_eval_mode"])
        for path, layer in self.model.network.named_sublayers(include_self=True):
            layer.training = path not in in_eval_mode
        self.model.stop_training, self._logs = state["stop_training"], state["logs"]

    @property
    def _owners_of_state(self) -> list[Any]:
        """What the script might change on one rank alone, which a recovery has to know."""
        savers = ((x, type(x).state_dict.__module__) for x in self.callbacks._callbacks)
        return [x for x, module in savers if not module.startswith("dpt.")]

    def _parts(self) -> dict[str, Any]:
        parts = {"loader": self.loader, "eval_loader": self.eval_loader, "tally": self._tally}
        others = {"callbacks": self.callbacks, "scaler": self.model._setup.scaler}
        return {name: part for name, part in (parts | others).items() if part is not None}
