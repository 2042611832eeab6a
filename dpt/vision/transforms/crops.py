"""Transforms that cut, pad, flip or erase, and so blend no pixels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.io import get_rng
from dpt.tensor.tensor import Tensor
from dpt.vision.pillow import is_pillow_image, pillow
from dpt.vision.transforms import arguments
from dpt.vision.transforms.arguments import PADDING_MODES, Size, one_of
from dpt.vision.transforms.base import BaseTransform, SparesMasks
from dpt.vision.transforms.images import Fill, Image, fills_for, like, pixels_of, size_of

Keys = Sequence[str] | None


def crop(img: Image, top: int, left: int, height: int, width: int) -> Image:
    """The part of an image with that corner and size. What lies outside the image is 0."""
    if is_pillow_image(img):
        return img.crop((left, top, left + width, top + height))
    rows, columns = size_of(img)
    if (beyond := max(-top, -left, top + height - rows, left + width - columns)) > 0:
        return crop(pad(img, beyond), top + beyond, left + beyond, height, width)
    return like(img, pixels_of(img)[top : top + height, left : left + width])


def center_crop(img: Image, output_size: Size) -> Image:
    """The middle of an image. `output_size` is a side, or a height and a width."""
    (rows, columns), (height, width) = size_of(img), arguments.height_and_width(output_size)
    return crop(img, round((rows - height) / 2), round((columns - width) / 2), height, width)


def hflip(img: Image) -> Image:
    """An image with left and right swapped."""
    if is_pillow_image(img):
        return img.transpose(pillow().Transpose.FLIP_LEFT_RIGHT)
    return like(img, pixels_of(img)[:, ::-1])


def vflip(img: Image) -> Image:
    """An image with top and bottom swapped."""
    if is_pillow_image(img):
        return img.transpose(pillow().Transpose.FLIP_TOP_BOTTOM)
    return like(img, pixels_of(img)[::-1])


def pad(img: Image, padding: Size, fill: Fill = 0, padding_mode: str = "constant") -> Image:
    """An image with a border. `Pad` describes the arguments."""
    left, top, right, bottom = arguments.margins(padding)
    pixels = pixels_of(img)
    rows, columns, *channels = pixels.shape
    if one_of("padding_mode", padding_mode, PADDING_MODES) != "constant":
        widths = [(top, bottom), (left, right), (0, 0)][: pixels.ndim]
        return like(img, np.pad(pixels, widths, padding_mode))  # type: ignore[call-overload]
    padded = np.empty((top + rows + bottom, left + columns + right, *channels), pixels.dtype)
    padded[:] = fills_for(fill, math.prod(channels))
    padded[top : top + rows, left : left + columns] = pixels
    return like(img, padded)


def erase(img: Image, i: int, j: int, h: int, w: int, v: Any) -> Image:
    """A copy of an image in which `h` rows from row `i` and `w` columns from column `j` are `v`.

    `v` is a number, or an array that broadcasts to the box in the image's own layout.
    """
    pixels = pixels_of(img).copy()
    box = pixels[i : i + h, j : j + w]
    is_channels_first = isinstance(img, Tensor) and box.ndim == 3
    (box.transpose(2, 0, 1) if is_channels_first else box)[...] = np.asarray(v)
    return like(img, pixels)


class CenterCrop(BaseTransform):
    """Cuts out the middle of an image, and pads a smaller one with 0.

    Args:
        size: A side, or a height and a width.
        keys: See `BaseTransform`.
    """

    def __init__(self, size: Size, keys: Keys = None) -> None:
        super().__init__(keys)
        self.size = arguments.height_and_width(size)

    def _apply_image(self, img: Image) -> Image:
        return center_crop(img, self.size)

    _apply_mask = _apply_image


class Pad(BaseTransform):
    """Adds a border to an image.

    Args:
        padding: One width for all sides; or left and right, then top and bottom; or left, top,
            right and bottom.
        fill: The constant: a number, or one for each channel. A mask's is 0.
        padding_mode: `"constant"`, `"edge"`, `"reflect"` or `"symmetric"`, as in `np.pad`.
        keys: See `BaseTransform`.
    """

    def __init__(
        self, padding: Size, fill: Fill = 0, padding_mode: str = "constant", keys: Keys = None
    ) -> None:
        super().__init__(keys)
        self.padding, self.fill = arguments.margins(padding), fill
        self.padding_mode = one_of("padding_mode", padding_mode, PADDING_MODES)

    def _apply_image(self, img: Image) -> Image:
        return pad(img, self.padding, self.fill, self.padding_mode)

    def _apply_mask(self, mask: Image) -> Image:
        return pad(mask, self.padding, 0, self.padding_mode)


class RandomCrop(BaseTransform):
    """Cuts out a part of an image, from a random place.

    Args:
        size: A side, or a height and a width.
        padding: A border to add first, as for `Pad`.
        pad_if_needed: Whether to pad an image that is too small, which is otherwise an error.
        fill: As for `Pad`.
        padding_mode: As for `Pad`.
        keys: See `BaseTransform`.
    """

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
        keys: Keys = None,
    ) -> None:
        super().__init__(keys)
        self.size = arguments.height_and_width(size)
        self.padding = arguments.margins(0 if padding is None else padding)
        self.pad_if_needed, self.fill = pad_if_needed, fill
        self.padding_mode = one_of("padding_mode", padding_mode, PADDING_MODES)

    def _get_params(self, inputs: tuple[Any, ...]) -> tuple[list[int], int, int]:
        left, top, right, bottom = self.padding
        rows, columns = self._shared_size(inputs)
        spare = top + rows + bottom - self.size[0], left + columns + right - self.size[1]
        if min(spare) < 0 and not self.pad_if_needed:
            raise ValueError(
                f"RandomCrop cannot cut {self.size[0]} x {self.size[1]} pixels from an image of "
                f"{rows} x {columns}. Resize it first, or pass pad_if_needed=True."
            )
        down, across = (max(-room, 0) for room in spare)
        border = [left + across, top + down, right + across, bottom + down]
        rng = get_rng()
        return border, int(rng.integers(abs(spare[0]) + 1)), int(rng.integers(abs(spare[1]) + 1))

    def _apply_image(self, img: Image) -> Image:
        return self._cut(img, self.fill)

    def _apply_mask(self, mask: Image) -> Image:
        return self._cut(mask, 0)

    def _cut(self, img: Image, fill: Fill) -> Image:
        border, top, left = self.params
        padded = pad(img, border, fill, self.padding_mode) if any(border) else img
        return crop(padded, top, left, *self.size)


class _RandomFlip(BaseTransform):
    def __init__(self, prob: float = 0.5, keys: Keys = None) -> None:
        super().__init__(keys)
        self.prob = arguments.probability(prob)

    def _get_params(self, inputs: tuple[Any, ...]) -> bool:
        return get_rng().random() < self.prob

    def _apply_mask(self, mask: Image) -> Image:
        return self._apply_image(mask)


class RandomHorizontalFlip(_RandomFlip):
    """Swaps an image's left and right, at random.

    Args:
        prob: The probability that it does.
        keys: See `BaseTransform`.
    """

    def _apply_image(self, img: Image) -> Image:
        return hflip(img) if self.params else img


class RandomVerticalFlip(_RandomFlip):
    """Swaps an image's top and bottom, at random.

    Args:
        prob: The probability that it does.
        keys: See `BaseTransform`.
    """

    def _apply_image(self, img: Image) -> Image:
        return vflip(img) if self.params else img


class RandomErasing(SparesMasks):
    """Overwrites a random box of an image.

    Args:
        prob: The probability that it does.
        scale: The least and the most of the image's area that the box takes.
        ratio: The least and the most of its height over its width.
        value: A number, one for each channel, or `"random"` for noise: standard normal in an image
            of floats, and uniform from 0 to 255 in any other.
        keys: See `BaseTransform`.
    """

    def __init__(
        self,
        prob: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Fill | str = 0,
        *,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys)
        self.prob = arguments.probability(prob)
        self.scale = arguments.interval("scale", scale, 0, 1)
        self.ratio = arguments.interval("ratio", ratio, math.ulp(0))
        self.value = one_of("value", value, ["random"]) if isinstance(value, str) else value

    def _get_params(self, inputs: tuple[Any, ...]) -> Sequence[int] | None:
        if get_rng().random() >= self.prob:
            return None
        rows, columns = self._shared_size(inputs)
        return random_box(rows, columns, self.scale, (1 / self.ratio[1], 1 / self.ratio[0]), 1)

    def _apply_image(self, img: Image) -> Image:
        if self.params is None:
            return img
        top, left, height, width = self.params
        pixels = pixels_of(img).copy()
        box = pixels[top : top + height, left : left + width]
        if not isinstance(self.value, str):
            box[:] = fills_for(self.value, math.prod(box.shape[2:]))
        elif pixels.dtype.kind in "biu":
            box[:] = get_rng().integers(256, size=box.shape)
        else:
            box[:] = get_rng().standard_normal(box.shape)
        return like(img, pixels)


def random_box(
    rows: int, columns: int, scale: Sequence[float], ratio: Sequence[float], spare: int = 0
) -> tuple[int, int, int, int] | None:
    """The top, left, height and width of a box that leaves `spare` rows and columns over.

    `ratio` bounds its width over its height. The result is None if ten tries found none that fits.
    """
    rng = get_rng()
    for _ in range(10):
        area = rows * columns * rng.uniform(scale[0], scale[1])
        stretch = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        height, width = round(math.sqrt(area / stretch)), round(math.sqrt(area * stretch))
        if 0 < height <= rows - spare and 0 < width <= columns - spare:
            top, left = rng.integers(rows - height + 1), rng.integers(columns - width + 1)
            return int(top), int(left), height, width
    return None
