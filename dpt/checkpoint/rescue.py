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
    DIGEST,
    EARLIER_STEPS,
    FOLDER,
    RANK_0_DIGEST,
    STEPS,
    Stage,
    page,
)
from dpt.checkpoint.background import wait_for_writes
from dpt.checkpoint.capture import Capture
from dpt.checkpoint.digests import Digests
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
        self._digests: Digests | None = None
        """If this worker may have to save in place of others."""
        self._unseen_steps = 0
        """How many steps a survivor's checkpoint has that rank 0 is not known to have finished."""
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
        self.saved_steps, self.has_used_folder = None, True
        has_survivors = page.is_supervised and get_world_size() > 1 and environment.max_restarts()
        self._digests = Digests(self._parts) if has_survivors else None
        if (lost := environment.take_progress(self._key) - steps) > 0 and get_rank() == 0:
            source = path.name if path else f"the start, as {self._folder} has no checkpoint"
            print(f"dpt: the restart cost {_steps(lost)}; going on from {source}", file=sys.stderr)
        if self.is_in_charge or not recovery.is_prepared():
            self._take_charge(Stage.UNPREPARED)

    def note_iteration(self) -> None:
        """At the end of each.

        Only a script that has asked for its last checkpoint has any use for a newer one. Until its
        first step the ranks' weights may differ, and there is nothing to lose.
        """
        steps = page.words[STEPS]
        if self._restored_at is not None:
            if steps == self._restored_at:
                return
            self._restored_at = None
            if self._digests and current_device() is HOST:
                self._digests.start()
                state_store.has_followed = False
            else:
                self._digests = None
            self._take_charge(Stage.PREPARED if self._digests else Stage.UNPREPARED)
        if self._digests and self.is_in_charge:
            page.words[DIGEST] = self._digests.take(steps)

    def require_fit_to_save(self, capture: Capture) -> None:
        """For a survivor, of anything that it is about to write."""
        if state_store.has_followed:
            recovery.give_up("the script changes weights on one rank alone")
        chief = _in_charge and _in_charge()
        if get_rank() and (digests := chief and chief._digests):
            if not page.words[RANK_0_DIGEST]:
                recovery.give_up("rank 0 was lost before its first iteration had been reported")
            digests.take(page.words[STEPS])  # rank 0 may have come this far
            steps = (capture.steps or 0) - self._earlier_steps
            if (unseen := digests.steps_since(page.words[RANK_0_DIGEST], steps)) is None:
                recovery.give_up("a part of the checkpoint differs from rank 0's")
            self._unseen_steps = unseen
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
        if self._unseen_steps:
            outcome += f" (what rank 0 alone does is left out for {_steps(self._unseen_steps)})"
        page.report(Stage.SAVED, outcome)
        raise SystemExit(128 + signal.SIGTERM)

    def _take_charge(self, stage: Stage) -> None:
        global _in_charge
        if recovery.is_alone:
            return
        _in_charge, recovery.before_giving_up = weakref.ref(self, _resign), _save_what_is_left
        words = page.words
        words[FOLDER], words[EARLIER_STEPS], words[DIGEST] = self._key, self._earlier_steps, 0
        page.report(stage)


_in_charge: weakref.ref[Rescue] | None = None


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"


def _resign(_: object) -> None:
    if recovery.is_prepared():
        page.report(Stage.UNPREPARED)


def _save_what_is_left() -> None:
    wait_for_writes()
    save_as_survivor()
