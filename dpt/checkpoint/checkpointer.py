"""Saves and restores a whole training run, on all workers together."""

import contextlib
import operator
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from collectives import environment
from collectives.free_memory import free_bytes
from collectives.group import Tag
from collectives.health import recovery
from collectives.world import connect
from dpt import files
from dpt.checkpoint import restoring
from dpt.checkpoint.background import Interval, SnapshotMemory, Write, wait_for_writes
from dpt.checkpoint.capture import Capture
from dpt.checkpoint.file import Contents, SavedFile
from dpt.checkpoint.fingerprints import Fingerprint, fingerprint, shows_training
from dpt.checkpoint.folder import Folder, verified
from dpt.checkpoint.gap import Gap, close_gap, open_gap
from dpt.checkpoint.loop import Loop
from dpt.checkpoint.messages import warn
from dpt.checkpoint.names import updated_by
from dpt.checkpoint.parts import Parts
from dpt.checkpoint.ranks import from_rank_0
from dpt.checkpoint.rescue import Rescue
from dpt.checkpoint.settings import Settings
from dpt.checkpoint.sharded import stays_sharded
from dpt.distributed import broadcast_object, get_rank, get_world_size
from dpt.io.loader import DataLoader
from dpt.io.position import Pass
from dpt.optimizer.optimizer import Optimizer
from dpt.runtime.workers import signals
from dpt.tensor.mode import mode
from dpt.tensor.registry import registered

_IS_DUE, _HAS_WRITTEN = 1, 2
_GAP_SECONDS, _GAP_SHARE = 1.0, 0.02
"""What capturing the state at the ends of passes may cost: at first, and of all time since."""
_NOT_COPIED = {
    *("_optimizers_known", "_interval", "_in_flight", "_memory", "_gap", "_steps_before"),
    "_rescue",
}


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
        self._start_following()
        if self._loop and not files.is_dry_run:
            signals.listen()

    def _start_following(self) -> None:
        """Set up all that belongs to this process, and that a copy or a pickle must make anew."""
        self._optimizers_known = weakref.WeakSet(_live_optimizers())
        self._interval: Interval | None = None
        self._in_flight: Write | None = None
        self._memory, self._rescue = SnapshotMemory(), Rescue(self.folder, self._parts)
        self._gap: Gap | None = None
        self._gap_seconds, self._made_at = 0.0, time.monotonic()
        self._steps_before: weakref.WeakKeyDictionary[Pass, int] = weakref.WeakKeyDictionary()
        """For each pass, how many steps launched workers had taken when it began."""
        if self._loop and not files.is_dry_run:
            self._loop.position.observers.append(self._between_batches)
            self._loop.position.end_observers.append(self._after_pass)

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_following()

    def save(self) -> Path | None:
        """Write a checkpoint, and return its path on rank 0's host. A check writes nothing."""
        with _outside_steps("save"):
            if files.is_dry_run:
                return None
            with recovery.dispensable:
                return self._save(is_signalled=False)
            return self._save(is_signalled=False)  # again, as a survivor

    def save_every(self, *, minutes: float | None = None, iterations: int | None = None) -> None:
        """From now on, save at the end of an iteration whenever that much has passed since a save.

        If memory has room for a snapshot, training goes on while it is written, and a write that
        fails raises its error at the end of a later iteration. With no DataLoader among the parts,
        mark each iteration's end with `save_if_signalled`.

        Args:
            minutes: By rank 0's clock.
            iterations: Of the training loop. With both, whichever comes first counts.

        Example:
            >>> loader = dpt.io.DataLoader(list(range(10)))
            >>> checkpointer = dpt.Checkpointer("periodic", model=nn.Linear(4, 2), loader=loader)
            >>> checkpointer.save_every(minutes=10)
        """
        with _outside_steps("save_every"):
            interval = Interval(minutes, iterations)
            if not files.is_dry_run:
                from_rank_0(self._claim)  # now, and not after the first interval's work
                if self._others_on_folder():
                    self._take_over()
                self._interval = interval

    def restore(self) -> bool:
        """Go back to the last whole checkpoint, and return whether there is one.

        On an error, nothing changes.
        """
        with _outside_steps("restore"):
            if files.is_dry_run:  # a check's runs must start alike, and have steps left to take
                return False
            from_rank_0(self._finish_writing)
            now = fingerprint(self._parts, self._parts.own_state)
            with contextlib.ExitStack() as stack:
                file: SavedFile | None = None

                def find() -> tuple[bool, tuple[Path, Contents] | None]:
                    nonlocal file
                    if (file := self._find(now)) is None:
                        return self._is_resuming(now), None
                    return self._is_resuming(now), (file.path, stack.enter_context(file).contents())

                is_resuming, found = from_rank_0(find)
                if is_resuming:
                    self._settings.note_start()
                if found is None:
                    self._take_over()
                    self._note_restore(0, None)
                    return False
                path, contents = found
                try:
                    state, names = restoring.restore(self._parts, contents, file, self.folder)
                except ValueError as error:
                    raise ValueError(
                        f"Cannot restore {path}. {error} To start afresh, use another folder."
                    ) from error
                close_gap()
                self._take_over()
                if self._interval:
                    self._interval.restart()
                if self._loop:
                    self._loop.note_restore()
                if path.name != self._files.aside.name:
                    self._at_head = fingerprint(self._parts, self._parts.own_state)
                    self._at_aside = None
                    from_rank_0(lambda: None if file is None else self._files.resume(file))
            self._settings.restore(state, names, self._at_head.weights, is_resuming)
            self._note_restore(state.get("history", {}).get("steps", 0), path)
            return True

    def _note_restore(self, steps: int, path: Path | None) -> None:
        self._rescue.note_restore(steps, path)
        if environment.max_restarts():  # any rank may have to tell whether the run has trained
            parameters, head = list(self._parts.names().of), self._at_head
            sums, others = broadcast_object((list(map(head.weights.get, parameters)), head.others))
            if get_rank():
                weights = dict(zip(parameters, sums, strict=False))
                self._at_head = replace(head, weights=weights, others=others)

    def save_if_signalled(self) -> None:
        """Mark the end of an iteration outside the training loader's loop. It is next to free.

        After SIGUSR1 this saves. After SIGTERM it saves, and exits with status 143. With no
        DataLoader among the parts, it is also where `save_every` saves.
        """
        if not files.is_dry_run:
            self._end_iteration(counts=self._loop is None)

    def _take_over(self) -> None:
        """Of several Checkpointers with one loader, this is now the one to resume from.

        A loader keeps them alive. One from an earlier run of a notebook's cell would go on saving
        the model that it had.
        """
        if self._loop:
            self._loop.position.observers.sort(key=lambda x: x != self._between_batches)
        for other in self._others_on_folder():
            self._interval, other._interval = self._interval or other._interval, None

    def _others_on_folder(self) -> list["Checkpointer"]:
        """That follow the same loader."""
        observers = self._loop.position.observers if self._loop else ()
        owners = (getattr(observe, "__self__", None) for observe in observers)
        others = (x for x in owners if isinstance(x, Checkpointer) and x is not self)
        return [x for x in others if x.folder == self.folder]

    def _between_batches(self, is_first: bool) -> None:
        assert self._loop
        self._requests = 1 if is_first else self._requests + 1
        if self._loader is not None and (current := self._loader._position.current):
            self._steps_before.setdefault(current, _steps_taken())
        if self._requests == 2:
            with mode.using(recorder=None):
                self._settings.note_modes()
                self._settings.warn_if_undone(is_first_iteration=True)
        counts = bool(self._interval) and (not is_first or self._loop.has_trained_on_one_batch())
        if self._loop.note_request(is_first) and not files.is_dry_run:
            self._end_iteration(counts)

    def _end_iteration(self, counts: bool) -> None:
        close_gap()
        signals.listen()
        if recovery.is_alone:
            pass
        elif signals.are_pending():
            with recovery.dispensable:
                self._answer_signals(lambda: self._save(is_signalled=True))
        elif counts and self._interval:
            with recovery.dispensable:
                self._save_if_due(self._interval)
        if recovery.is_alone:
            self._save_as_survivor(lambda: self._save(is_signalled=True))
        elif not self._loop or self._loop.position.observers[:1] == [self._between_batches]:
            self._rescue.note_iteration()

    def _save_as_survivor(self, save: Callable[[], Path | None]) -> None:
        if self._rescue.is_in_charge:
            with _outside_steps("save"):
                self._rescue.save_and_exit(save)

    def _answer_signals(self, save: Callable[[], Path | None]) -> None:
        received = signals.take()
        with _outside_steps("save"):
            path = save()
        if get_rank() == 0:
            outcome = f"saved {path}" if path else f"had nothing newer to save in {self.folder}"
            print(f"dpt: {outcome} on {received[-1].name}", file=sys.stderr, flush=True)
        for number in received:
            signals.pass_on(number)
        if signal.SIGTERM in received:
            connect().barrier()  # a launcher ends all workers as soon as one has exited
            raise SystemExit(128 + signal.SIGTERM)

    def _save_if_due(self, interval: Interval) -> None:
        """Rank 0 has the clock and the thread, so it tells the others."""
        has_written = self._in_flight is not None and not self._in_flight.is_alive()
        own = _IS_DUE * interval.count_iteration() | _HAS_WRITTEN * has_written
        news = connect().gather_counts(Tag.COLLECTIVE, own, "the end of an iteration")[0]
        if news:
            from_rank_0(self._report_write)
        if news & _IS_DUE:
            with _outside_steps("save"):
                capture = self._capture()
                from_rank_0(lambda: self._start_writing(capture))
            interval.restart()

    def _start_writing(self, capture: Capture) -> None:
        def write(chosen: Capture) -> None:
            try:
                self._write(chosen, is_signalled=True)
            finally:
                self._memory.offer_back()

        # Training may come to want more memory too. Sharded weights are never whole in one place.
        room = 0 if any(map(stays_sharded, capture.weights)) else free_bytes() / 2
        try:
            snapshot = capture.copied(room, allocate=self._memory.take)
        except MemoryError:
            snapshot = None
        if snapshot is None:
            write(capture)
        else:
            self._in_flight = Write(lambda: write(snapshot))

    def _report_write(self) -> None:
        wait_for_writes()
        write, self._in_flight = self._in_flight, None
        if write:
            write.report()

    def _finish_writing(self) -> None:
        """A periodic save that failed must not keep the script from saving or going back."""
        try:
            self._report_write()
        except (MemoryError, OSError, TypeError, ValueError) as error:
            warn(f"The last periodic checkpoint was not saved: {error}")

    def _claim(self) -> None:
        wait_for_writes()
        self._files.claim()

    def _after_pass(self) -> None:
        """Ranks may have looked at the loader alone, so only rank 0's word decides what differs."""
        assert self._loader is not None
        position = self._loader._position
        if mode.recorder or position.observers[0] != self._between_batches:
            return
        if threading.current_thread() is not threading.main_thread():
            return  # it may be reading ahead of a step that is under way
        gap, steps = Gap(self._answer_in_gap), _steps_taken()
        assert position.current
        if self._requests == 1 and position.current.batches:  # it was restored to this pass's end
            gap.watch(x for x in self._parts.names().of if x.requires_grad)
        elif get_world_size() > 1 and steps == self._steps_before.get(position.current, steps):
            return  # this rank may have gone through the loader alone
        elif not self._fill_or_save(gap, position.is_nested):
            return
        self._gap = gap
        open_gap(gap)

    def _fill_or_save(self, gap: Gap, is_nested: bool) -> bool:
        is_filled = False
        with recovery.dispensable:
            is_filled = self._fill(gap, is_nested)
        if recovery.is_alone and not is_nested:
            self._save_as_survivor(lambda: self._save(is_signalled=True))
        return is_filled

    def _fill(self, gap: Gap, is_nested: bool) -> bool:
        start = time.monotonic()
        has_time = self._gap_seconds < _GAP_SECONDS + _GAP_SHARE * (start - self._made_at)
        is_wanted = has_time and not is_nested
        if not connect().gather_counts(Tag.COLLECTIVE, is_wanted, "the end of a pass")[0]:
            return False
        is_filled = False
        with contextlib.suppress(Exception):  # a part that cannot be saved is for a save to report
            capture = self._state()
            is_filled = (get_rank() > 0 and not recovery.is_prepared()) or gap.hold(capture)
        self._gap_seconds += time.monotonic() - start
        return broadcast_object(is_filled)

    def _answer_in_gap(self, is_together: bool) -> None:
        if recovery.is_alone:
            self._save_as_survivor(self._write_gap)
            return
        if is_together:
            self._answer_signals(lambda: from_rank_0(self._write_gap))
            return
        try:
            if path := self._write_gap():
                print(f"dpt: saved {path} after a signal", file=sys.stderr, flush=True)
        except OSError as error:  # the other ranks would not hear of it
            warn(f"Could not save after a signal: {error}")

    def _write_gap(self) -> Path | None:
        assert self._gap
        self._finish_writing()
        if self._gap.capture:
            self._gap.path = self._write(self._gap.capture, is_signalled=True)
            self._gap.capture = None
        return self._gap.path

    def _save(self, is_signalled: bool) -> Path | None:
        def write() -> Path | None:
            self._finish_writing()
            return self._write(capture, is_signalled)

        capture = self._capture()
        path = from_rank_0(write)
        self._rescue.has_used_folder = True
        if self._gap:  # the script has made this the point to resume from
            self._gap.capture = self._gap.path = None
        if self._interval:
            self._interval.restart()
        return path

    def _capture(self) -> Capture:
        if self._loop:
            self._loop.prepare_save()
        capture = self._state()
        self._warn_of_new_optimizers()
        self._settings.warn_if_undone(is_first_iteration=False)
        return capture

    def _state(self) -> Capture:
        state = self._parts.state() | {"settings": self._settings.state()}
        if self._loop:
            state["parts"][self._loader_name] |= self._loop.state()
        capture = Capture.of(self._parts, state, bool(self._loop and not self._loop.is_under_way))
        capture.steps = self._rescue.steps
        capture.is_as_restored = bool(self._loop and self._loop.is_as_restored())
        return capture

    def _write(self, capture: Capture, is_signalled: bool) -> Path | None:
        if recovery.is_alone:
            if is_signalled and capture.steps == self._rescue.saved_steps:
                return None
            self._rescue.require_fit_to_save(capture)
        state, now = capture.state, capture.weigh()
        is_new_run = self._files.head is None
        has_trained = now.is_past(self._at_head) or (is_new_run and self._came_trained)
        # A script may warm up on a batch before it restores. That begins no run of its own.
        is_warm_up = is_signalled and is_new_run and capture.is_before_loop
        counts = has_trained and not (is_warm_up and now.epochs == self._at_head.epochs)
        if is_signalled and not has_trained and self._is_only_reading(capture):
            return None
        if get_rank() and self._rescue.has_used_folder and not self._files.is_claimed:
            self._files.take_over()
        if not self._files.would_go_back(state, counts):
            path = self._files.add(state, has_trained, capture.outline, capture.steps)
            self._rescue.saved_steps = capture.steps
            self._at_head, self._at_aside = now, None
            return path
        if is_signalled and not has_trained:
            return None
        path = self._files.set_aside(state)
        self._at_aside = None if is_signalled else now
        return path

    def _is_only_reading(self, capture: Capture) -> bool:
        """Whether an untrained run is an evaluator, which must leave the folder to the trainer."""
        return not self._files.is_claimed and (capture.is_as_restored or self._files.is_taken())

    def _is_resuming(self, now: Fingerprint) -> bool:
        """As opposed to going back in mid-run."""
        has_trained = now.is_past(self._at_head) and shows_training(self._parts)
        return self._files.head is None and not has_trained

    def _find(self, now: Fingerprint) -> SavedFile | None:
        """A run that saved its start, and then trained, means to go back to that."""
        if self._at_aside and now.is_past(self._at_aside):
            warn(
                f"Restored this run's own {self._files.aside.name}, since it has trained on from "
                f"it. To resume the run in {self.folder}, call restore() before training."
            )
            return verified(self._files.aside)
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


def _steps_taken() -> int:
    return connect()._steps if get_world_size() > 1 else 0


def _live_optimizers() -> list[Optimizer]:
    return registered(Optimizer)  # type: ignore[type-abstract]


def _outside_steps(action: str) -> contextlib.AbstractContextManager[None]:
    if mode.recorder and mode.recorder.is_step:
        raise RuntimeError(f"Call Checkpointer.{action}() between steps, not inside one.")
    return mode.using(recorder=None)
