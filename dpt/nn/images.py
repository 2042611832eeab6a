"""Reads the arguments of convolution and pooling. The ops see a line as an image of height 1."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from dpt.ir.dims import Dim
from dpt.ops.axes import listed
from dpt.ops.shapes import reshape_exactly, transpose
from dpt.ops.windows import LONGEST, Pair, Windows, to_channels_first, to_channels_last
from dpt.tensor.tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]
PaddingLike: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]

_FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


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

    def check(self, x: Tensor) -> None:
        if x.ndim != self.axes + 2:
            raise ValueError(
                f"{self.name}: the format {self.data_format!r} has {self.axes + 2} axes, but the "
                f"input's shape is {x.shape}."
            )

    def to_images(self, x: Tensor) -> Tensor:
        """As [N, H, W, C]. Volumes become [N, D, H, W, C]."""
        is_last = self.is_channels_last
        self.check(x)
        if self.axes == 1:
            x = reshape_exactly(x, (*x.dims[: 2 - is_last], 1, *x.dims[2 - is_last :]))
        return x if is_last else transpose(x, to_channels_last(x.ndim))

    def from_images(self, x: Tensor) -> Tensor:
        is_last = self.is_channels_last
        x = x if is_last else transpose(x, to_channels_first(x.ndim))
        if self.axes == 1:
            x = reshape_exactly(x, (*x.dims[: 2 - is_last], *x.dims[3 - is_last :]))
        return x

    def to_filters(self, weight: Tensor) -> Tensor:
        """A weight has its channels second in every format."""
        return self._replace(data_format=_FORMATS[self.axes][0]).to_images(weight)

    def each(self, argument: str, sizes: Sizes, least: int = 1) -> list[int]:
        """A number for each axis, from one for all or one for each."""
        numbers = self._integers(argument, sizes, least)
        if len(numbers) not in (1, self.axes):
            raise ValueError(f"{self.name}: {argument} {sizes} does not fit {self.axes}D images.")
        return numbers * (self.axes // len(numbers))

    def pair(self, argument: str, sizes: Sizes) -> Pair:
        """For the height and the width."""
        height, width = [1, *self.each(argument, sizes)][-2:]
        return height, width

    def windows(
        self,
        images: Tensor,
        window: Sizes,
        stride: Sizes,
        padding: PaddingLike,
        dilation: Sizes = 1,
    ) -> Windows:
        """Down and across. In a volume they are those of one plane."""
        sides = self.padding(images, window, stride, padding, dilation)
        top, bottom, left, right = [0, 0, *sides][-4:]
        return Windows(
            self.pair("kernel_size", window),
            self.pair("stride", stride),
            (top, bottom, left, right),
            self.pair("dilation", dilation),
        )

    def depth_windows(
        self,
        volumes: Tensor,
        window: Sizes,
        stride: Sizes,
        padding: PaddingLike,
        dilation: Sizes = 1,
    ) -> Windows:
        """Through a volume that is seen as an image, with a row for each of its planes."""
        front, back, *_ = self.padding(volumes, window, stride, padding, dilation)
        return Windows(
            (self.each("kernel_size", window)[0], 1),
            (self.each("stride", stride)[0], 1),
            (front, back, 0, 0),
            (self.each("dilation", dilation)[0], 1),
        )

    def padding(
        self, images: Tensor, window: Sizes, stride: Sizes, padding: PaddingLike, dilation: Sizes
    ) -> list[int]:
        """Like `sides`, but it may also be given by name."""
        if not isinstance(padding, str):
            return self.sides(padding)
        if padding.upper() == "VALID":
            return self.sides(0)
        if padding.upper() != "SAME":
            raise ValueError(f"{self.name}: padding may be 'SAME' or 'VALID', not {padding!r}.")
        taps = zip(self.each("kernel_size", window), self.each("dilation", dilation), strict=True)
        spans = [(count - 1) * gap + 1 for count, gap in taps]
        sizes = images.dims[-1 - self.axes : -1]
        along = zip(sizes, spans, self.each("stride", stride), strict=True)
        return [side for axis in along for side in self._same(*axis)]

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
