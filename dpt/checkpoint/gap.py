"""Acts on a signal that comes between two passes of the training loop, as during validation.

The state of that moment cannot be resumed from: the code after the loop has half run, and may have
stepped a schedule. So the state is captured when a pass ends, and that is what is saved. Its
trainable and large tensors are not copied, so the gap closes if any of them changes.
"""

import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

from collectives.health import recovery
from collectives.world import connect
from dpt.checkpoint.capture import Capture
from dpt.checkpoint.ranks import storage_of
from dpt.distributed import get_rank, get_world_size
from dpt.ir.structural import STORE
from dpt.runtime.step import Step
from dpt.runtime.workers import signals
from dpt.tensor.mode import mode
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Tensor

_LARGEST_COPIED_TENSOR = 2**16
_MOST_COPIED_BYTES = 2**26


class Gap:
    def __init__(self, act: Callable[[bool], None]) -> None:
        """`act` is a method. It is told whether all ranks call it, or only rank 0."""
        self.capture: Capture | None = None
        """Rank 0's, and that of any rank that may have to save in its place, until it is saved."""
        self.path: Path | None = None
        self.is_tried = False
        """Whether rank 0 has tried to save it alone."""
        self._act = weakref.WeakMethod(act)
        self._versions: dict[Storage, int] = {}
        self._harmless: weakref.WeakSet[Step] = weakref.WeakSet()
        self._is_sharded = False

    def hold(self, capture: Capture) -> bool:
        """Returns False if that would take too much memory."""

        def stays(tensor: Tensor) -> bool:
            if (storage := storage_of(tensor)) is None:
                return False
            is_large = tensor.size * tensor.dtype.itemsize > _LARGEST_COPIED_TENSOR
            if is_watched := bool(is_large or tensor.requires_grad or storage.sharded_in):
                self._versions[storage] = storage.version
                self._is_sharded |= bool(storage.sharded_in)
            return is_watched

        self.capture = capture.copied(_MOST_COPIED_BYTES, stays)
        return self.capture is not None

    def watch(self, tensors: Iterable[Tensor]) -> None:
        self._versions |= {x._storage(): x._storage().version for x in tensors}

    def is_unchanged(self) -> bool:
        return all(x.version == version for x, version in self._versions.items())

    def is_changed_by(self, step: Step) -> bool:
        if step not in self._harmless:
            if any(step.state[x.attrs["name"]] in self._versions for x in step.frame.of(STORE)):
                return True
            self._harmless.add(step)
        return False


_open: weakref.ref[Gap] | None = None


def open_gap(gap: Gap) -> None:
    """All ranks must call this. The gap is open for as long as its Checkpointer keeps it."""
    global _open
    _open = weakref.ref(gap)
    signals.before_step, signals.before_batch = _before_step, _before_batch


def close_gap() -> None:
    global _open
    if gap := _open and _open():
        gap.capture, gap._versions = None, {}
    _open = None


def _usable() -> tuple[Gap, Callable[[bool], None]] | None:
    gap = _open and _open()
    return (gap, act) if gap and gap.is_unchanged() and (act := gap._act()) else None


def save_as_survivor() -> None:
    """It does not return if the gap can be saved."""
    if recovery.is_alone and (usable := _usable()):
        with mode.using(recorder=None):
            usable[1](True)


def _before_step(step: Step | None) -> None:
    """All ranks come here together. An untraced step's writes show in versions."""
    if step and (gap := _open and _open()) and gap.is_changed_by(step):
        close_gap()
    if recovery.is_alone:
        save_as_survivor()
    elif signals.are_pending() and not mode.recorder:
        usable = _usable()
        with recovery.dispensable:
            if all(connect().all_gather_object(usable is not None)) and usable:
                usable[1](True)


def _before_batch() -> None:
    """One rank may validate alone, so under a launcher rank 0 saves without the others."""
    if recovery.is_alone:
        save_as_survivor()
    elif signals.have_come() and not mode.recorder and (usable := _usable()):
        gap, act = usable
        if get_world_size() == 1:
            act(True)
        elif get_rank() == 0 and gap.capture and not (gap.is_tried or gap._is_sharded):
            gap.is_tried = True
            act(False)
