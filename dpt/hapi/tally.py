"""Adds up the losses and metrics of a pass through the data."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from dpt.callbacks.base import Logs
from dpt.hapi.batches import as_fields
from dpt.metric import Metric


def names_of(metrics: Sequence[Metric]) -> list[str]:
    return [name for metric in metrics for name in as_fields(metric.name())]


class Tally:
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = {repr(metric.name()): metric for metric in metrics}
        self._renewed: dict[str, set[str]] = {}
        """The attributes that each metric's `reset` sets anew, which must hold its totals."""
        self.reset()

    def reset(self) -> None:
        self.steps = self._samples = self._last_rows = 0
        self._sums: list[float] = []
        for key, metric in self._metrics.items():
            before = dict(vars(metric))
            metric.reset()
            self._renewed[key] = {k for k, x in vars(metric).items() if before.get(k) is not x}

    def add(self, losses: Sequence[Any], rows: int) -> Logs:
        """Returns the batch's logs. Its metrics have been updated already."""
        losses = [float(loss.item() if hasattr(loss, "item") else loss) for loss in losses]
        earlier = self._sums or [0.0] * len(losses)
        self._sums = [total + loss * rows for total, loss in zip(earlier, losses, strict=True)]
        self.steps, self._samples, self._last_rows = self.steps + 1, self._samples + rows, rows
        return self._logs(losses)

    def totals(self) -> Logs:
        return self._logs([total / self._samples for total in self._sums])

    def state_dict(self) -> dict[str, Any]:
        metrics = {key: x.state_dict() for key, x in self._metrics.items() if self.steps}
        for key, state in metrics.items():
            is_default = type(self._metrics[key]).state_dict is Metric.state_dict
            if is_default and (lost := sorted(self._renewed[key] - state.keys())):
                warnings.warn(
                    f"A checkpoint cannot hold {lost} of the metric {key}, so its value would be "
                    "wrong in a resumed epoch. Give it a state_dict and a set_state_dict.",
                    stacklevel=1,
                )
        counts = self.steps, self._samples, self._last_rows
        return {"counts": counts, "sums": self._sums, "metrics": metrics}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        (self.steps, self._samples, self._last_rows), self._sums = state["counts"], state["sums"]
        for key in self._metrics.keys() & state["metrics"].keys():
            self._metrics[key].set_state_dict(state["metrics"][key])

    def _logs(self, losses: list[float]) -> Logs:
        logs: Logs = {"loss": losses} if losses else {}
        for metric in self._metrics.values():
            names, values = as_fields(metric.name()), metric.accumulate()
            is_one = len(names) == 1 and not (isinstance(values, list | tuple) and len(values) == 1)
            if len(values := [values] if is_one else list(values)) != len(names):
                raise ValueError(f"The metric {list(names)} gave {len(values)} values.")
            logs |= zip(names, values, strict=True)
        return logs | {"step": self.steps - 1, "batch_size": self._last_rows}
