"""Shows how far a loop has got, its throughput and its loss."""

import math
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, SupportsFloat, TypeVar

from dpt.distributed import get_rank
from dpt.runtime.nesting import leaves
from dpt.tensor.tensor import Tensor

T = TypeVar("T")

_BAR_SECONDS, _LINE_SECONDS = 0.1, 10.0
# Leaner than tqdm's own, which pushes the loss off the end of 80 columns.
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{remaining} left{postfix}]"
_COUNTER = "{desc}: batch {n_fmt} [{elapsed}{postfix}]"


class Progress(Generic[T]):
    """Iterates over `batches`, and reports how far it has come on rank 0's standard error.

    A terminal gets a bar. A file gets a plain line every ten seconds, and one at the end. Each
    begins with `title`.

    Example:
        >>> batches = dpt.Progress(range(3), "epoch 1")
        >>> for batch in batches:
        ...     batches.note(loss=0.5)
    """

    def __init__(self, batches: Iterable[T], title: str = "") -> None:
        self._batches, self._title = batches, title
        self._values: dict[str, SupportsFloat | str] = {}

    def note(self, **values: SupportsFloat | str) -> None:
        """Numbers or text to show, such as `loss=loss`. They are read only when a report is due."""
        for name, value in values.items():
            shape = getattr(value, "shape", ())
            if not (hasattr(value, "__float__") or isinstance(value, str)) or math.prod(shape) != 1:
                kind = f"shape {list(shape)}" if shape else type(value).__name__
                raise TypeError(f"{name} must be one number or text to be noted, not {kind}.")
        self._values |= values

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        if get_rank() != 0:
            yield from self._batches
            return
        from tqdm import tqdm  # slow to import, and only one worker needs it

        is_terminal = sys.stderr.isatty()
        interval = _BAR_SECONDS if is_terminal else _LINE_SECONDS
        total = _length_of(self._batches)
        start = shown = time.monotonic()
        batches = samples = 0

        def show() -> None:
            rate = samples / max(time.monotonic() - start, 1e-9)
            parts = [f"{name} {_text_of(value)}" for name, value in self._values.items()]
            status = ", ".join([f"{rate:,.0f} samples/s", *parts])
            if is_terminal:
                bar.set_postfix_str(status, refresh=False)
                bar.update(batches - bar.n)
            else:
                count = f"batch {batches}" + (f" of {total}" if total else "")
                print(": ".join(filter(None, [self._title, count, status])), file=sys.stderr)

        layout = _BAR if total else _COUNTER
        options: dict[str, Any] = {"mininterval": 0, "miniters": 0, "bar_format": layout}
        with tqdm(desc=self._title, total=total, leave=False, disable=None, **options) as bar:
            for batch in self._batches:
                yield batch
                batches, samples = batches + 1, samples + _rows_of(batch)
                if time.monotonic() - shown >= interval:
                    show()
                    shown = time.monotonic()
            show()


def _text_of(value: SupportsFloat | str) -> str:
    if isinstance(value, str):
        return value
    number = float(value.item() if hasattr(value, "item") else value)
    return f"{number:.0f}" if number.is_integer() and abs(number) < 1e15 else f"{number:.4g}"


def _length_of(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a loader over a stream
        return None


def _rows_of(batch: object) -> int:
    """Those of its first field that has rows. A list of arrays is one field, a ragged one."""
    for field in leaves(batch).values():
        if isinstance(field, Tensor) and field._lengths is not None:
            return len(field._lengths)
        is_scalar = isinstance(field, str) or getattr(field, "ndim", None) == 0
        if isinstance(field, Sized) and not is_scalar:
            return len(field)
    return 1
