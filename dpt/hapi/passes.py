"""One pass through a loader, with its callbacks."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dpt.callbacks.base import Logs
from dpt.hapi.batches import rows_of
from dpt.hapi.callback_list import CallbackList
from dpt.hapi.tally import Tally
from dpt.io import DataLoader


def go_through(
    loader: DataLoader,
    run_batch: Callable[[Any], Sequence[Any]],
    mode: str,
    callbacks: CallbackList,
    tally: Tally,
    limit: int | None = None,
) -> Iterator[None]:
    """Takes up to `limit` batches, and yields after each. `run_batch` returns a batch's losses."""
    logs: Logs = {}
    for batch in itertools.islice(loader, limit):
        step = tally.steps
        callbacks.call(f"on_{mode}_batch_begin", step, logs)
        logs = tally.add(run_batch(batch), rows_of(batch, loader))
        callbacks.call(f"on_{mode}_batch_end", step, logs)
        yield
    if not tally.steps:
        raise ValueError(
            f"The {mode} data gave no batch. It is empty, or drop_last left out all of its samples."
        )
