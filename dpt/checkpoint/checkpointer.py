"""Saves and restores a whole training run, on all workers together."""

import contextlib
import copy
import operator
import os
import signal
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from collectives.world import connect
from dpt import files
from dpt.checkpoint.file import load
from dpt.checkpoint.fingerprints import Fingerprint, fingerprint, shows_training
from dpt.checkpoint.folder import Folder
from dpt.checkpoint.loop import Loop
from dpt.checkpoint.messages import warn
from dpt.checkpoint.names import Names, updated_by
from dpt.checkpoint.parts import Parts
from dpt.checkpoint.settings import Settings
from dpt.distributed import broadcast_object, get_rank
from dpt.io.loader import DataLoader
from dpt.optimizer.optimizer import Optimizer
from dpt.runtime.state import state_store
from dpt.runtime.workers import signals
from dpt.tensor.mode import mode
from dpt.tensor.registry import registered

T = TypeVar("T")


class Checkpointer:
    """Saves a training run's state in a folder, and resumes from it at any worker count.

    Every worker must make the same calls. Only rank 0 touches the folder.

    Args:
        folder: Where the checkpoints are kept.
        keep: How many of the latest to keep, or None for all.
        **parts: What to save beside dpt's random state: anything with `state_dict` and
            `set_state_dict`, or a dict. The first DataLoader among them is the training loop's: on
            SIGTERM or SIGUSR1, a checkpoint is saved between its batches.

    Example:
        >>> progress = {"epoch": 3}
        >>> checkpointer = dpt.Checkpointer("run", model=nn.Linear(4, 2), progress=progress)
        >>> path = checkpointer.save()
        >>> progress["epoch"] = 4
        >>> checkpointer.restore(), progress
        (True, {'epoch': 3})
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int | None = 3, **parts: Any) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep all, not {keep}.")
        self.folder = Path(folder).expanduser().absolute()
        self._parts = Parts(parts)
        self._files = Folder(self.folder, keep, self._parts)
        self._loader_name = next((n for n, x in parts.items() if isinstance(x, DataLoader)), "")
        self._loader: DataLoader | None = parts.get(self._loader_name)
        self._loop = None if self._loader is None else Loop(self._loader, self._parts)
        with mode.using(recorder=None):
            self._settings = Settings(self._parts)
            self._came_trained = shows_training(self._parts)
            self._at_head = fingerprint(self._parts, self._parts.own_state)
            """As of the last save or restore."""
        self._at_aside: Fingerprint | None = None
        """As of the last `save()`, if that was set aside."""
        self._requests = 0
        """How many batches the loader's latest pass has been asked for."""
        self._optimizers_known = weakref.WeakSet(_live_optimizers())
        if self._loader is not None and not files.is_dry_run:
            self._loader._position.observers.append(self._between_batches)
            signals.listen()

    def save(self) -> Path | None:
        """Write a checkpoint, and return its path on rank 0's host. A check writes nothing."""
        with _outside_steps("save"):
            return None if files.is_dry_run else self._save(is_signalled=False)

    def restore(self) -> bool:
        """Go back to the last whole checkpoint, and return whether there is one.

        On an error, nothing changes.
        """
        with _outside_steps("restore"):
            if files.is_dry_run:  # a check's runs must start alike, and have steps left to take
                return False
            if self._loader is not None:  # of several Checkpointers, this is the one to resume from
                observers = self._loader._position.observers
                observers.sort(key=lambda observe: observe != self._between_batches)
            now = fingerprint(self._parts, self._parts.own_state)
            is_resuming, found = _from_rank_0(lambda: (self._is_resuming(now), self._find(now)))
            if is_resuming:
                self._settings.note_start()
            if found is None:
                return False
            path, state = found
            try:
                names = self._set_state(state)
            except ValueError as error:
                raise ValueError(
                    f"Cannot restore {path}. {error} To start afresh, use another folder."
                ) from error
            if self._loop:
                self._loop.note_restore()
            if path.name != self._files.aside.name:
                self._at_head = fingerprint(self._parts, self._parts.own_state)
                self._at_aside = None
                _from_rank_0(lambda: self._files.resume(path, state))
            self._settings.restore(state, names, self._at_head.weights, is_resuming)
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
        with _outside_steps("save"):
            path = self._save(is_signalled=True)
        if get_rank() == 0:
            outcome = f"saved {path}" if path else f"had nothing newer to save in {self.folder}"
            print(f"dpt: {outcome} on {received[-1].name}", file=sys.stderr, flush=True)
        for number in received:
            signals.pass_on(number)
        if signal.SIGTERM in received:
            connect().barrier()  # a launcher ends all workers as soon as one has exited
            raise SystemExit(128 + signal.SIGTERM)

    def _between_batches(self, is_first: bool) -> None:
        assert self._loop
        self._requests = 1 if is_first else self._requests + 1
        if self._requests == 2:
            with mode.using(recorder=None):
                self._settings.note_modes()
                self._settings.warn_if_undone(is_first_iteration=True)
        if self._loop.note_request(is_first):
            self.save_if_signalled()

    def _save(self, is_signalled: bool) -> Path | None:
        if self._loop:
            self._loop.prepare_save()
        state = self._parts.state() | {"settings": self._settings.state()}
        if self._loop:
            state["parts"][self._loader_name] |= self._loop.state()
        now = fingerprint(self._parts, state["parts"].__getitem__)
        self._warn_of_new_optimizers()
        self._settings.warn_if_undone(is_first_iteration=False)
        return _from_rank_0(lambda: self._write(state, now, is_signalled))

    def _write(self, state: Any, now: Fingerprint, is_signalled: bool) -> Path | None:
        is_new_run = self._files.head is None
        has_trained = now.is_past(self._at_head) or (is_new_run and self._came_trained)
        # A script may warm up on a batch before it restores. That begins no run of its own.
        is_before_loop = self._loop is not None and not self._loop.is_under_way
        is_warm_up = is_signalled and is_new_run and is_before_loop
        counts = has_trained and not (is_warm_up and now.epochs == self._at_head.epochs)
        if not self._files.would_go_back(state, counts):
            path = self._files.add(state, has_trained)
            self._at_head, self._at_aside = now, None
            return path
        if is_signalled and not has_trained:
            return None
        path = self._files.set_aside(state)
        self._at_aside = None if is_signalled else now
        return path

    def _is_resuming(self, now: Fingerprint) -> bool:
        """As opposed to going back in mid-run."""
        has_trained = now.is_past(self._at_head) and shows_training(self._parts)
        return self._files.head is None and not has_trained

    def _find(self, now: Fingerprint) -> tuple[Path, Any] | None:
        """A run that saved its start, and then trained, means to go back to that."""
        if self._at_aside and now.is_past(self._at_aside):
            warn(
                f"Restored this run's own {self._files.aside.name}, since it has trained on from "
                f"it. To resume the run in {self.folder}, call restore() before training."
            )
            return self._files.aside, load(self._files.aside)
        return self._files.newest()

    def _warn_of_new_optimizers(self) -> None:
        """As when a script unfreezes layers, and binds its variable to a new optimizer."""
        if not (own := self._parts.of(Optimizer)):
            return
        for optimizer in _live_optimizers():
            if optimizer._slots and optimizer not in self._optimizers_known:
                self._optimizers_known.add(optimizer)
                if not self._parts.names().of.keys().isdisjoint(updated_by(optimizer)):
                    warn(
                        "An optimizer that was made after the Checkpointer trains its parameters, "
                        f"but only the state of {list(own)} is saved. Make it before the "
                        "Checkpointer and list it as a part; it leaves frozen parameters alone."
                    )

    def _set_state(self, state: Any) -> Names:
        """On all workers or on none. Only trying shows whether a user's part takes its state."""
        before = copy.deepcopy(self._parts.state())
        with contextlib.ExitStack() as undo:
            try:
                self._parts.require_fit(state)
                undo.callback(self._parts.set_state, before)
                names = self._parts.set_state(state)
            except Exception as error:
                connect().all_gather_object(f"{type(error).__name__}: {error}")
                raise
            for rank, failure in enumerate(connect().all_gather_object("")):
                if failure:
                    raise ValueError(f"Rank {rank} failed with {failure}")
            undo.pop_all()
        return names


def _live_optimizers() -> list[Optimizer]:
    return registered(Optimizer)  # type: ignore[type-abstract]


def _outside_steps(action: str) -> contextlib.AbstractContextManager[None]:
    if mode.recorder and mode.recorder.is_step:
        raise RuntimeError(f"Call Checkpointer.{action}() between steps, not inside one.")
    return mode.using(recorder=None)


def _from_rank_0(work: Callable[[], T]) -> T:
    """What `work` returns or raises on rank 0, on every rank."""
    result: Any
    try:
        result = state_store.on_rank_0(work)
    except (OSError, TypeError, ValueError, Warning) as error:
        result = error
    if isinstance(result := broadcast_object(result), Exception):
        raise result
    return result
