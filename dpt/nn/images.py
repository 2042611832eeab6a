"""Reads the arguments of convolution and pooling. The ops see a line as an image of height 1."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from dpt.ir.dims import Dim
from dpt.ops.axes import listed
from dpt.ops.shapes import reshape_exactly, transpose
from dpt.ops.windows import LONGEST, TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Pair, Windows
from dpt.tensor.tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]
PaddingLike: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]

_FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC")}


class Layout(NamedTuple):
    """How the function `name` is given its images."""

    name: str
    axes: int
    data_format: str

    @property
    def is_channels_last(self) -> bool:
        if self.data_format not in (formats := _FORMATS[self.axes]):
            raise ValueError(
                f"{self.name}: data_format must be one of {formats}, not {self.data_format!r}."
            )
        return self.data_format.endswith("C")

    def to_images(self, x: Tensor) -> Tensor:
        """As [N, H, W, C]."""
        is_last = self.is_channels_last
        if x.ndim != self.axes + 2:
            raise ValueError(
                f"{self.name}: the format {self.data_format!r} has {self.axes + 2} axes, but the "
                f"input's shape is {x.shape}."
            )
        if self.axes == 1:
            x = reshape_exactly(x, (*x.dims[: 2 - is_last], 1, *x.dims[2 - is_last :]))
        return x if is_last else transpose(x, TO_CHANNELS_LAST)

    def from_images(self, x: Tensor) -> Tensor:
        is_last = self.is_channels_last
        x = x if is_last else transpose(x, TO_CHANNELS_FIRST)
        if self.axes == 1:
            x = reshape_exactly(x, (*x.dims[: 2 - is_last], *x.dims[3 - is_last :]))
        return x

    def pair(self, argument: str, sizes: Sizes) -> Pair:
        """One positive number for all axes, or one for each."""
        numbers = self._integers(argument, sizes, least=1)
        if len(numbers) not in (1, self.axes):
            raise ValueError(f"{self.name}: {argument} {sizes} does not fit {self.axes}D images.")
        return numbers[0] if self.axes == 2 else 1, numbers[-1]

    def windows(
        self,
        images: Tensor,
        window: Sizes,
        stride: Sizes,
        padding: PaddingLike,
        dilation: Sizes = 1,
    ) -> Windows:
        windows = Windows(
            self.pair("kernel_size", window),
            self.pair("stride", stride),
            (0, 0, 0, 0),
            self.pair("dilation", dilation),
        )
        if not isinstance(padding, str):
            sides = self.sides(padding)
        elif padding.upper() == "SAME":
            along = zip(images.dims[1:3], windows.span, windows.stride, strict=True)
            sides = [side for axis in along for side in self._same(*axis)]
        elif padding.upper() == "VALID":
            sides = []
        else:
            raise ValueError(f"{self.name}: padding may be 'SAME' or 'VALID', not {padding!r}.")
        top, bottom, left, right = [0, 0, 0, 0, *sides][-4:]
        return windows._replace(padding=(top, bottom, left, right))

    def sides(self, padding: Any) -> list[int]:
        """The padding before and after each axis of an image."""
        items = listed(padding)
        if len(items) == self.axes + 2 and all(len(listed(item)) == 2 for item in items):
            batch, channels = items.pop(0), items.pop(-1 if self.is_channels_last else 0)
            if any(batch) or any(channels):
                raise ValueError(f"{self.name}: padding {padding} pads the batch or the channels.")
            items = [side for item in items for side in item]
        numbers = self._integers("padding", items, least=0)
        if len(numbers) not in (1, self.axes, 2 * self.axes):
            raise ValueError(f"{self.name}: padding {padding} does not fit {self.axes}D images.")
        return [n for n in numbers for _ in range(2 * self.axes // len(numbers))]

    def _same(self, size: Dim, span: int, stride: int) -> Pair:
        if not isinstance(size, int) and stride > 1:
            raise ValueError(
                f"{self.name}: 'SAME' with a stride needs the image's size before the program "
                "runs. Give the padding in numbers."
            )
        last_step = (size - 1) % stride + 1 if isinstance(size, int) else 1
        total = max(span - last_step, 0)
        return total // 2, total - total // 2

    def _integers(self, argument: str, given: Any, least: int) -> list[int]:
        try:
            numbers = [operator.index(n) for n in listed(given)]
        except TypeError:
            raise TypeError(f"{self.name}: {argument} must hold integers, not {given!r}.") from None
        if not all(least <= n <= LONGEST for n in numbers):
            raise ValueError(
                f"{self.name}: {argument} must be from {least} to {LONGEST}, but is {given}."
            )
        return numbers
