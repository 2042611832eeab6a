"""The base class of callbacks."""

import numbers
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

Logs: TypeAlias = dict[str, Any]


class Callback:
    """The base class of callbacks. A subclass defines the methods that it needs.

    Every worker calls them, with the same `logs`: `"loss"` (a list), each metric so far, `"step"`
    and `"batch_size"`. At a batch's end the loss is that batch's. At the end of an epoch or an
    evaluation it is the mean over the samples.

    Example:
        >>> class History(dpt.callbacks.Callback):
        ...     def on_train_begin(self, logs):
        ...         self.losses = []
        ...
        ...     def on_epoch_end(self, epoch, logs):
        ...         self.losses += logs["loss"]
        >>> model = dpt.Model(nn.Linear(1, 1))
        >>> model.prepare(dpt.optimizer.SGD(0.1, model.parameters()), nn.MSELoss())
        >>> samples = dpt.io.TensorDataset([np.ones((4, 1)), np.zeros((4, 1))])
        >>> model.fit(samples, epochs=3, verbose=0, callbacks=(history := History()))
        >>> len(history.losses)
        3
    """

    model: Any = None
    """The `dpt.Model` that calls it."""
    params: Mapping[str, Any] = {}
    """The call's `epochs`, `steps` in an epoch, `verbose`, `save_dir` and names of `metrics`."""

    def set_model(self, model: Any) -> None:
        """Called first, to set `self.model`."""
        self.model = model

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Called next, to set `self.params`."""
        self.params = params

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs of it, which `dpt.save` must accept. By default, nothing."""
        return {}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Called on resuming, after `on_train_begin`. By default it sets each as an attribute."""
        vars(self).update(state_dict)

    def on_train_begin(self, logs: Logs) -> None:
        """Called once by `fit`, before it looks for a checkpoint."""

    def on_train_end(self, logs: Logs) -> None:
        """Called once by `fit`, with the last epoch's logs."""

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        """Called before each epoch, which counts from 0, with the network in training mode."""

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        """Called after each epoch's training, before its validation."""

    def on_train_batch_begin(self, step: int, logs: Logs) -> None:
        """Called before each training batch, which counts from 0 in each epoch."""

    def on_train_batch_end(self, step: int, logs: Logs) -> None:
        """Called after each training batch."""

    def on_eval_begin(self, logs: Logs) -> None:
        """Called before an evaluation, with its count of `"steps"` and names of `"metrics"`."""

    def on_eval_end(self, logs: Logs) -> None:
        """Called after an evaluation."""

    def on_eval_batch_begin(self, step: int, logs: Logs) -> None:
        """Called before each batch of an evaluation."""

    def on_eval_batch_end(self, step: int, logs: Logs) -> None:
        """Called after each batch of an evaluation."""

    def on_predict_begin(self, logs: Logs) -> None:
        """Called once by `predict`, with its count of `"steps"`."""

    def on_predict_end(self, logs: Logs) -> None:
        """Called once by `predict`, at its end."""

    def on_predict_batch_begin(self, step: int, logs: Logs) -> None:
        """Called before each batch of `predict`."""

    def on_predict_batch_end(self, step: int, logs: Logs) -> None:
        """Called after each batch of `predict`."""


def scalars_of(logs: Logs) -> dict[str, float]:
    """The losses and metrics that are numbers. The items of a longer list are numbered."""
    flat: Logs = {}
    for name, value in logs.items():
        if isinstance(value, list | tuple) and len(value) > 1:
            flat |= {f"{name}_{index}": item for index, item in enumerate(value)}
        elif name not in ("step", "batch_size"):
            flat[name] = value[0] if isinstance(value, list | tuple) and value else value
    return {name: float(x) for name, x in flat.items() if isinstance(x, numbers.Real)}


def at_least(least: int, name: str, count: int) -> int:
    if not isinstance(count, numbers.Integral) or count < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")
    return operator.index(count)
