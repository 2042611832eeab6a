"""Saves and restores a whole training run, on all workers together."""

import contextlib
import copy
import operator
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from collectives.world import connect
from dpt import files
from dpt.checkpoint.folder import Folder
from dpt.checkpoint.parts import Parts
from dpt.distributed import broadcast_object, get_rank
from dpt.io.loader import DataLoader
from dpt.runtime.workers import signals
from dpt.tensor.mode import mode

T = TypeVar("T")


class Checkpointer:
    """Keeps the last `keep` checkpoints of the parts, and of dpt's random state, in `folder`.

    A part is anything with `state_dict` and `set_state_dict`, or a dict. The first DataLoader among
    them is the training loop's: on SIGTERM or SIGUSR1, a checkpoint is saved between its batches.
    Every worker must make the same calls. Only rank 0 touches the folder.
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int | None = 3, **parts: Any) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep all, not {keep}.")
        self.folder = Path(folder).expanduser().absolute()
        self._parts = Parts(parts)
        self._files = Folder(self.folder, keep, self._parts.require_fit)
        self._loader_name = next((n for n, x in parts.items() if isinstance(x, DataLoader)), "")
        self._loader: DataLoader | None = parts.get(self._loader_name)
        self._epochs_in_loop: list[str] = []
        self._epochs_restored: list[str] = []
        if self._loader is not None and not files.is_dry_run:
            self._loader._position.observers.append(self._between_batches)
            signals.listen()

    def save(self) -> Path | None:
        """Write a checkpoint, and return its path on rank 0's host. A check writes nothing."""
        with _outside_steps("save"):
            if files.is_dry_run:
                return None
            state = self._parts.state()
            # Until the script has counted the epoch, a resumed run comes back to this same pass.
            is_same_epoch = self._epochs_in_loop and self._epochs_in_loop == self._parts.epochs()
            if self._loader is not None and is_same_epoch:
                position = self._loader._position.state(self._loader._source(), reopen=True)
                state["parts"][self._loader_name] |= position
            return _from_rank_0(lambda: self._files.add(state))

    def restore(self) -> bool:
        """Go back to the last whole checkpoint, if there is one. On an error, nothing changes."""
        with _outside_steps("restore"):
            if files.is_dry_run:  # a check's runs must start alike, and have steps left to take
                return False
            if self._loader is not None:  # of several Checkpointers, this is the one to resume from
                observers = self._loader._position.observers
                observers.sort(key=lambda observe: observe != self._between_batches)
            if (newest := _from_rank_0(self._files.newest)) is None:
                return False
            path, state = newest
            try:
                self._set_state(state)
            except ValueError as error:
                raise ValueError(
                    f"Cannot restore {path}. {error} To start afresh, use another folder."
                ) from error
            self._epochs_restored = self._parts.epochs()
            self._files.is_resumed = True
            return True

    def save_if_signalled(self) -> None:
        """Mark the end of an iteration outside the training loader's loop. It is next to free.

        After SIGUSR1 this saves. After SIGTERM it saves, and exits with status 143.
        """
        if files.is_dry_run:
            return
        signals.listen()
        if not (received := signals.take()):
            return
        path = self.save()
        if get_rank() == 0:
            print(f"dpt: saved {path} on {received[-1].name}", file=sys.stderr, flush=True)
        for number in received:
            signals.pass_on(number)
        if signal.SIGTERM in received:
            connect().barrier()  # a launcher ends all workers as soon as one has exited
            raise SystemExit(128 + signal.SIGTERM)

    def _between_batches(self) -> None:
        self._epochs_in_loop = self._parts.epochs()
        is_same_epoch = self._epochs_restored and self._epochs_restored == self._epochs_in_loop
        if self._loader is not None and is_same_epoch:
            self._loader._position.undo_peek(self._loader._source())
        self.save_if_signalled()

    def _set_state(self, state: Any) -> None:
        """On all workers or on none. Only trying shows whether a user's part takes its state."""
        before = copy.deepcopy(self._parts.state())
        with contextlib.ExitStack() as undo:
            try:
                self._parts.require_fit(state)
                undo.callback(self._parts.set_state, before)
                self._parts.set_state(state)
            except Exception as error:
                connect().all_gather_object(f"{type(error).__name__}: {error}")
                raise
            for rank, failure in enumerate(connect().all_gather_object("")):
                if failure:
                    raise ValueError(f"Rank {rank} failed with {failure}")
            undo.pop_all()


def _outside_steps(action: str) -> contextlib.AbstractContextManager[None]:
    if mode.recorder and mode.recorder.is_step:
        raise RuntimeError(f"Call Checkpointer.{action}() between steps, not inside one.")
    return mode.using(recorder=None)


def _from_rank_0(work: Callable[[], T]) -> T:
    """What `work` returns or raises on rank 0, on every rank."""
    result: Any = None
    if get_rank() == 0:
        try:
            result = work()
        except (OSError, TypeError, ValueError) as error:
            result = error
    if isinstance(result := broadcast_object(result), Exception):
        raise result
    return result
