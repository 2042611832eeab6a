"""Tells whether a run has trained between two moments, since only that makes its state newer."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dpt.checkpoint.file import digest
from dpt.checkpoint.parts import Parts
from dpt.io.loader import DataLoader
from dpt.nn.layer import Layer
from dpt.ops.row_gradients import split
from dpt.optimizer.matching import checksum
from dpt.optimizer.optimizer import Optimizer
from dpt.runtime.accumulation import DeferredGradient
from dpt.runtime.state import state_store
from dpt.static.program import Program
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.tensor import Tensor

_SMALL = 4096


@dataclass
class Fingerprint:
    """It leaves out what a look at the data changes: loaders, statistics and random state."""

    epochs: list[str]
    weights: dict[Tensor, int | None]
    others: str | None
    """For a run with no optimizer, the digest of its dicts and its own parts. None if unknown."""

    def is_past(self, earlier: "Fingerprint") -> bool:
        return (
            self.epochs != earlier.epochs
            or self.others is None
            or self.others != earlier.others
            or any(_has_changed(x, now, earlier.weights.get(x)) for x, now in self.weights.items())
        )


def fingerprint(parts: Parts, state_of: Callable[[str], Any], weighs: bool = True) -> Fingerprint:
    """All workers call this, as a part's `state_dict` may gather. Only rank 0's is filled in."""
    others: str | None = ""
    if not parts.of(Optimizer):
        skipped = parts.of(Layer | Program | DataLoader)
        is_only_loaders = len(parts.of(DataLoader)) == len(list(parts))
        others = None
        with contextlib.suppress(Exception):  # a user's part may have no state to give yet
            states = [state_of(name) for name in parts if is_only_loaders or name not in skipped]
            others = state_store.on_rank_0(lambda: digest(states)) or ""
    weighed = parts.names().of if weighs else {}
    weights = state_store.on_rank_0(lambda: {x: checksum(x) for x in weighed}) or {}
    return Fingerprint(parts.epochs(), weights, others)


def shows_training(parts: Parts) -> bool:
    """Whether the parts have trained at all, as far as that shows without a fingerprint."""
    moments = (x for optimizer in parts.of(Optimizer).values() for x in optimizer._slots.values())
    return any(not isinstance(x._data, Scoped) for x in moments) or any(
        _was_updated(x) if isinstance(x._data, Scoped) else x._had_grad for x in parts.names().of
    )


def brief_fingerprint(parameters: Iterable[Tensor]) -> list[int | None]:
    """Of the small weights and their gradients only, so that it can be taken at every epoch."""
    trainable = [x for x in parameters if not x.stop_gradient]
    limit = max(_SMALL, min((x.size for x in trainable), default=0))
    small = [x for x in trainable if x.size <= limit]
    gradients = [x._grad for x in small if x._grad is not None]
    return [checksum(x) for x in small] + [
        x.serial if isinstance(x, DeferredGradient) else checksum(split(x)[1]) for x in gradients
    ]


def _has_changed(parameter: Tensor, now: int | None, earlier: int | None) -> bool:
    if parameter.stop_gradient and not parameter._had_grad:
        return False
    if earlier is None and isinstance(parameter._data, Scoped):  # the start-up program came later
        return _was_updated(parameter)
    return now != earlier


def _was_updated(variable: Tensor) -> bool:
    """By a plain run, which writes it, or by a compiled one, which works on its buffer."""
    storage = global_scope()._storages.get(variable.name)
    return storage is not None and bool(storage.version or storage._holder or storage.shared_in)
