"""Follows the training loop through its loader, and tells its passes from looks at one batch."""

from typing import Any, NamedTuple

from dpt.checkpoint.fingerprints import brief_fingerprint
from dpt.checkpoint.names import updated_by
from dpt.checkpoint.parts import Parts
from dpt.io.loader import DataLoader
from dpt.io.position import Pass
from dpt.optimizer.optimizer import Optimizer
from dpt.tensor.mode import mode


class _Moment(NamedTuple):
    current: Pass | None
    epochs: list[str]
    weights: list[int | None] | None = None


class Loop:
    def __init__(self, loader: DataLoader, parts: Parts) -> None:
        self._loader, self.position, self._parts = loader, loader._position, parts
        self.is_under_way = False
        """Whether a pass has gone beyond its first batch."""
        self._latest = _Moment(None, [])
        """Of the last pass that was more than a look."""
        self._begun: _Moment | None = None
        """Of a later pass that has been asked for only one batch."""
        self._restored: _Moment | None = None

    def note_restore(self) -> None:
        self._latest, self._begun = _Moment(None, []), None
        self._restored = _Moment(None, self._parts.epochs(), self._weights())

    def note_request(self, is_first: bool) -> bool:
        """The loader is asked for a batch. Returns whether an iteration of the loop ends here."""
        epochs = self._parts.epochs()
        if not is_first:
            self._latest, self._begun = _Moment(self.position.current, epochs), None
            self.is_under_way = True
            return True
        self._latest = self._last_trained()
        self._undo_peek(is_beginning=True)
        batches = self._latest.current.batches if self._latest.current else 0
        # Where each pass is one batch, that is no look, and a fingerprint would slow every step.
        weights = None if batches == 1 else self._weights()
        self._begun = _Moment(self.position.current, epochs, weights)
        is_same_epoch = batches > 1 and bool(epochs) and epochs == self._latest.epochs
        return not (self.position.is_nested or is_same_epoch)

    def has_trained_on_one_batch(self) -> bool:
        """Whether a pass that was dropped after its first batch was an iteration, and no look."""
        has_weights = bool(self._parts.of(Optimizer))
        return has_weights and self._begun is not None and self._last_trained() is self._begun

    def is_as_restored(self) -> bool:
        """As far as the optimizers' weights and gradients show."""
        return self._restored is not None and self._restored.weights == self._weights()

    def prepare_save(self) -> None:
        self._undo_peek(is_beginning=False)

    def state(self) -> dict[str, Any]:
        """Until the script has counted the epoch, a resumed run comes back to this same pass."""
        latest = self._last_trained()
        is_same_epoch = latest.epochs and latest.epochs == self._parts.epochs()
        ended = latest.current if is_same_epoch else None
        return self.position.state(self._loader._source(), ended)

    def _last_trained(self) -> _Moment:
        if self._begun is None or self._is_untrained_since(self._begun):
            return self._latest
        return self._begun

    def _undo_peek(self, is_beginning: bool) -> None:
        restored = self._restored
        if not (restored and self.position._before_peek):
            return
        if restored.epochs == self._parts.epochs():
            is_look = self._is_untrained_since(restored)
            if is_look or (is_beginning and restored.epochs):
                self.position.undo_peek(self._loader._source(), once=not is_look)

    def _is_untrained_since(self, moment: _Moment) -> bool:
        return moment.weights is not None and moment.weights == self._weights()

    def _weights(self) -> list[int | None] | None:
        """None if the parts would not show that a batch was trained on."""
        optimizers = self._parts.of(Optimizer).values()
        with mode.using(recorder=None):
            return brief_fingerprint(x for each in optimizers for x in updated_by(each)) or None
