"""The geometry of a window that slides over images of shape [N, H, W, C]."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from dpt.ir.dims import Dim, Shape, Symbol, same_shape
from dpt.ir.kinds import is_float
from dpt.ir.op import Typed
from dpt.ir.program import describe
from dpt.ir.varying import is_int

Pair: TypeAlias = tuple[int, int]
Padding: TypeAlias = tuple[int, int, int, int]
"""Top, bottom, left and right."""
Region: TypeAlias = tuple[slice, slice, slice]

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
LONGEST = 2**20


class Tap(NamedTuple):
    """One place in the window: the results for which it is not padding, and what it sees there."""

    row: int
    column: int
    results: Region
    pixels: Region


class Windows(NamedTuple):
    window: Pair
    stride: Pair
    padding: Padding
    dilation: Pair = (1, 1)

    def counts(self, size: Shape) -> Shape:
        """How many fit down and across. Raises ValueError unless all the numbers make sense."""
        for name, numbers in self._asdict().items():
            length, least = (4, 0) if name == "padding" else (2, 1)
            fits = [is_int(n) and least <= n <= LONGEST for n in numbers]
            if fits != [True] * length:
                raise ValueError(
                    f"{name} must be {length} integers from {least} to {LONGEST}, not {numbers}"
                )
        if [type(n) is Symbol or (is_int(n) and n > 0) for n in size] != [True, True]:
            raise ValueError(f"an image cannot have the size {list(size)}")
        counts = tuple(self._count_along(axis, size[axis]) for axis in (0, 1))
        if any(isinstance(count, int) and count < 1 for count in counts):
            raise ValueError(
                f"a window of {list(self.span)} is larger than an image of {list(size)} with "
                f"padding {list(self.padding)}"
            )
        return counts

    def check_results(self, results: Typed, size: Shape) -> None:
        """Raise unless there is one for each window on images of that size."""
        if not same_shape(counts := self.counts(size), results.shape[1:3]):
            raise ValueError(
                f"images of {list(size)} have {list(counts)} windows, not {describe(results)}"
            )

    def least_size(self, counts: Shape) -> Shape:
        """That of the smallest image with so many windows."""
        return tuple(
            counts[axis] * stride + (span - stride - sum(self.padding[2 * axis : 2 * axis + 2]))
            for axis, (span, stride) in enumerate(zip(self.span, self.stride, strict=True))
        )

    @property
    def span(self) -> tuple[int, ...]:
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.window, self.dilation, strict=True))

    @property
    def most_overlaps(self) -> int:
        """How many windows can cover one pixel."""
        return math.prod(-(-n // step) for n, step in zip(self.span, self.stride, strict=True))

    def swapped(self, size: Shape) -> "Windows | None":
        """Those that have a window for each tap of these, and a tap for each window.

        None if the size varies, or if pixels that no window reaches would make room for more.
        """
        if any(type(n) is not int or n > LONGEST // 2 for n in (*size, *self.padding)):
            return None
        counts: Any = self.counts(size)
        unreached: Any = [n - used for n, used in zip(size, self.least_size(counts), strict=True)]
        top, bottom, left, right = self.padding
        padding = top, max(bottom - unreached[0], 0), left, max(right - unreached[1], 0)
        other = Windows(counts, self.dilation, padding, self.stride)
        return other if max(other.window) <= LONGEST and other.counts(size) == self.window else None

    def taps(self, size: Pair) -> Iterator[Tap]:
        """In reading order."""
        down, across = (list(self._taps_along(axis, size[axis])) for axis in (0, 1))
        for (i, rows, ys), (j, columns, xs) in itertools.product(down, across):
            yield Tap(i, j, (slice(None), rows, columns), (slice(None), ys, xs))

    def onnx_attributes(self) -> dict[str, Any]:
        pads = [*self.padding[0::2], *self.padding[1::2]]
        return {"kernel_shape": self.window, "strides": self.stride, "pads": pads}

    def _count_along(self, axis: int, size: Dim) -> Dim:
        padding, stride = sum(self.padding[2 * axis : 2 * axis + 2]), self.stride[axis]
        return (size + (padding - self.span[axis] + stride)) // stride

    def _taps_along(self, axis: int, size: int) -> Iterator[tuple[int, slice, slice]]:
        stride, count = self.stride[axis], self._count_along(axis, size)
        assert isinstance(count, int)
        for tap in range(self.window[axis]):
            origin = tap * self.dilation[axis] - self.padding[2 * axis]
            start, stop = max(-(origin // stride), 0), min(-((origin - size) // stride), count)
            if start < stop:
                first, last = origin + start * stride, origin + (stop - 1) * stride
                yield tap, slice(start, stop), slice(first, last + 1, stride)


def to_channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def to_channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def check_images(*images: Typed) -> None:
    if not all(
        len(x.shape) == 4 and is_float(x.dtype) and x.dtype == images[0].dtype for x in images
    ):
        raise ValueError(f"it takes floats of one type on 4 axes, not {[*map(describe, images)]}")


def onnx_channels_first(graph: Any, x: Any) -> Any:
    return graph("Transpose", x, perm=TO_CHANNELS_FIRST)


def onnx_channels_last(graph: Any, x: Any) -> Any:
    return graph("Transpose", x, perm=TO_CHANNELS_LAST)
