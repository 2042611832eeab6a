"""Shows how far a loop has got, its throughput and its loss."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, SupportsFloat, TypeVar

from dpt.distributed import get_rank
from dpt.runtime.nesting import leaves
from dpt.tensor.tensor import Tensor

T = TypeVar("T")

_BAR_SECONDS, _LINE_SECONDS = 0.1, 10.0


class Progress(Generic[T]):
    """Iterates over `batches`, and reports on rank 0's standard error.

    A terminal gets a bar. A file gets a plain line every ten seconds, and one at the end.
    """

    def __init__(self, batches: Iterable[T], title: str = "") -> None:
        self._batches, self._title = batches, title
        self._values: dict[str, SupportsFloat] = {}

    def note(self, **values: SupportsFloat) -> None:
        """Numbers to show, such as `loss=loss`. They are read only when a report is due."""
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
            parts = [f"{name} {float(value):.4g}" for name, value in self._values.items()]
            status = ", ".join([f"{rate:,.0f} samples/s", *parts])
            if is_terminal:
                bar.set_postfix_str(status, refresh=False)
                bar.update(batches - bar.n)
            else:
                count = f"batch {batches}" + (f" of {total}" if total else "")
                print(": ".join(filter(None, [self._title, count, status])), file=sys.stderr)

        options: dict[str, Any] = {"mininterval": 0, "miniters": 0, "unit": " batches"}
        with tqdm(desc=self._title, total=total, leave=False, disable=None, **options) as bar:
            for batch in self._batches:
                yield batch
                batches, samples = batches + 1, samples + _rows_of(batch)
                if time.monotonic() - shown >= interval:
                    show()
                    shown = time.monotonic()
            show()


def _length_of(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a loader over a stream
        return None


def _rows_of(batch: object) -> int:
    """Those of its first field. A list of arrays is one field, a ragged one."""
    first = next(iter(leaves(batch).values()), None)
    if isinstance(first, Tensor) and first._lengths is not None:
        return len(first._lengths)
    is_scalar = getattr(first, "ndim", None) == 0
    return len(first) if isinstance(first, Sized) and not is_scalar else 1
