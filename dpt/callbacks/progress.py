"""Shows how far a pass through the data has got, and what came of it."""

import sys
import time
from typing import Any

from dpt.callbacks.base import Callback, Logs, at_least, scalars_of
from dpt.distributed import get_rank

_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{remaining} left{postfix}]"


class ProgBarLogger(Callback):
    """Reports on rank 0: results on standard output, and progress on standard error.

    Args:
        log_freq: Every how many batches to print a line, if `verbose` is 2.
        verbose: 0 for silence, 1 for results and a bar on a terminal, 2 for results and lines.
    """

    def __init__(self, log_freq: int = 1, verbose: int = 2) -> None:
        if verbose not in (0, 1, 2):
            raise ValueError(f"verbose must be 0, 1 or 2, not {verbose!r}.")
        self.log_freq, self.verbose = at_least(1, "log_freq", log_freq), verbose
        self._epoch = ""
        self._bar: Any = None

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._epoch = f"epoch {epoch + 1}"
        self._begin(self._epoch, self.params["steps"])

    def on_eval_begin(self, logs: Logs) -> None:
        self._begin(f"{self._epoch}, validation" if self._epoch else "evaluation", logs["steps"])

    def on_predict_begin(self, logs: Logs) -> None:
        self._begin("prediction", logs["steps"])

    def on_train_batch_end(self, step: int, logs: Logs) -> None:
        self._samples += logs["batch_size"]
        if not self.verbose or get_rank() != 0:
            return
        if self.verbose == 1 and sys.stderr.isatty():
            self._draw_bar(step, logs)
        elif self.verbose == 2 and (step + 1) % self.log_freq == 0:
            count = f"batch {step + 1}" + (f" of {self._steps}" if self._steps else "")
            print(f"{self._title}: {count}: {self._status(logs)}", file=sys.stderr)

    on_eval_batch_end = on_predict_batch_end = on_train_batch_end

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self.on_eval_end(logs)

    def on_eval_end(self, logs: Logs) -> None:
        if self._bar is not None:
            self._bar.close()
        if self.verbose and get_rank() == 0 and (results := _shown(logs)):
            print(f"{self._title}: {', '.join(results)}", flush=True)

    on_predict_end = on_eval_end

    def on_train_end(self, logs: Logs) -> None:
        self._epoch = ""

    def _begin(self, title: str, steps: int | None) -> None:
        self._title, self._steps, self._bar = title, steps, None
        self._start, self._samples = time.monotonic(), 0

    def _draw_bar(self, step: int, logs: Logs) -> None:
        if self._bar is None:
            from tqdm import tqdm  # slow to import, and only one worker needs it

            layout = _BAR if self._steps else None
            self._bar = tqdm(None, self._title, self._steps, False, initial=step, bar_format=layout)
        self._bar.set_postfix_str(self._status(logs), refresh=False)
        self._bar.update()

    def _status(self, logs: Logs) -> str:
        rate = self._samples / max(time.monotonic() - self._start, 1e-9)
        return ", ".join([f"{rate:,.0f} samples/s", *_shown(logs)])


def _shown(logs: Logs) -> list[str]:
    return [f"{name} {value:.4g}" for name, value in scalars_of(logs).items()]
