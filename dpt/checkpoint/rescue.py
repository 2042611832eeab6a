"""A Checkpointer's part in recovery: it counts the run's steps, and saves as a lone survivor."""

import os
import signal
import sys
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np

from collectives import environment
from collectives.health import recovery
from collectives.health.status_page import (
    CHANGES,
    EARLIER_STEPS,
    FOLDER,
    RANK_0_CHANGES,
    STEPS,
    Stage,
    page,
)
from dpt.checkpoint.background import wait_for_writes
from dpt.checkpoint.capture import Capture
from dpt.checkpoint.changes import Changes
from dpt.checkpoint.gap import save_as_survivor
from dpt.checkpoint.parts import Parts
from dpt.distributed import get_rank, get_world_size
from dpt.ir.kinds import is_float
from dpt.runtime.state import state_store
from dpt.tensor.device import HOST
from dpt.tensor.mode import current_device


class Rescue:
    def __init__(self, folder: Path, parts: Parts) -> None:
        self.saved_steps: int | None = None
        """Those of the last checkpoint that this process wrote."""
        self.has_used_folder = False
        """Whether rank 0 has restored or saved, so that the newest checkpoint is its run's."""
        self._folder, self._key = folder, zlib.crc32(os.fsencode(folder)) + 1
        self._parts = parts
        self._changes: Changes | None = None
        self._earlier_steps = -page.words[STEPS]
        self._restored_at: int | None = None
        """The process's count of steps then, until an iteration with a step has followed."""

    @property
    def steps(self) -> int | None:
        """How many the run has taken. They are counted only if something may restart the job."""
        is_counted = page.is_supervised or environment.max_restarts()
        return self._earlier_steps + page.words[STEPS] if is_counted else None

    @property
    def is_in_charge(self) -> bool:
        """Of a script's Checkpointers, one saves after a failure."""
        return _in_charge is not None and _in_charge() is self

    def note_restore(self, steps: int, path: Path | None) -> None:
        """The run is back after so many `steps`, which the checkpoint at `path` held."""
        self._restored_at, self._earlier_steps = page.words[STEPS], steps - page.words[STEPS]
        self._changes, self.saved_steps, self.has_used_folder = None, None, True
        if (lost := environment.take_progress(self._key) - steps) > 0 and get_rank() == 0:
            source = path.name if path else f"the start, as {self._folder} has no checkpoint"
            cost = "1 step" if lost == 1 else f"{lost} steps"
            print(f"dpt: the restart cost {cost}; going on from {source}", file=sys.stderr)
        if self.is_in_charge or not recovery.is_prepared():
            self._take_charge(Stage.UNPREPARED)

    def note_iteration(self) -> None:
        """At the end of each.

        Only a script that has asked for its last checkpoint has any use for a newer one. Until its
        first step the ranks' weights may differ, and there is nothing to lose.
        """
        if self._changes:
            if self._changes.look_if_due() and self.is_in_charge:
                page.words[CHANGES] = self._changes.bits
        elif self._restored_at is not None and page.words[STEPS] > self._restored_at:
            self._restored_at = None
            has_survivors = page.is_supervised and get_world_size() > 1
            if has_survivors and environment.max_restarts() and current_device() is HOST:
                self._changes, state_store.has_followed = Changes(self._parts), False
            self._take_charge(Stage.PREPARED if self._changes else Stage.UNPREPARED)

    def require_fit_to_save(self, capture: Capture) -> None:
        """For a survivor, of anything that it is about to write."""
        if state_store.has_followed:
            recovery.give_up("the script changes weights on one rank alone")
        theirs = page.words[RANK_0_CHANGES] if get_rank() and self.is_in_charge else 0
        if self._changes and (name := self._changes.missed(theirs)):
            recovery.give_up(f"the script changes {name} on rank 0 alone")
        # The lost worker may have raised because of it, and good checkpoints would be deleted.
        weights = (x for parameter, x in capture.weights.items() if not parameter.stop_gradient)
        if any(is_float(x.dtype) and np.isnan(x._storage().peek()).any() for x in weights):
            recovery.give_up("the weights hold a NaN")

    def save_and_exit(self, save: Callable[[], Path | None]) -> NoReturn:
        try:
            path = save()
        except (MemoryError, OSError, TypeError, ValueError) as error:
            recovery.give_up(str(error) or type(error).__name__)
        outcome = f"saved {path}" if path else f"had nothing newer to save in {self._folder}"
        page.report(Stage.SAVED, outcome)
        raise SystemExit(128 + signal.SIGTERM)

    def _take_charge(self, stage: Stage) -> None:
        global _in_charge
        if recovery.is_alone:
            return
        _in_charge, recovery.before_giving_up = weakref.ref(self, _resign), _save_what_is_left
        words = page.words
        words[FOLDER], words[EARLIER_STEPS], words[CHANGES] = self._key, self._earlier_steps, 0
        page.report(stage)


_in_charge: weakref.ref[Rescue] | None = None


def _resign(_: object) -> None:
    if recovery.is_prepared():
        page.report(Stage.UNPREPARED)


def _save_what_is_left() -> None:
    wait_for_writes()
    save_as_survivor()
