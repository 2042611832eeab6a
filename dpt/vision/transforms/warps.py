"""Transforms that resample an image: resizing, rotation and affine maps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.io import get_rng
from dpt.vision.pillow import PillowImage, pillow
from dpt.vision.transforms import arguments
from dpt.vision.transforms.arguments import FILTERS, WARP_FILTERS, Range, Size, one_of
from dpt.vision.transforms.base import BaseTransform
from dpt.vision.transforms.crops import Keys, crop, random_box
from dpt.vision.transforms.images import Fill, Image, resampled, size_of


def resize(img: Image, size: Size, interpolation: str = "bilinear") -> Image:
    """An image at another size. `Resize` describes the arguments."""
    height, width = arguments.height_and_width(size)
    if np.ndim(size) == 0:
        rows, columns = size_of(img)
        shorter = min(rows, columns)
        height, width = height * rows // shorter, width * columns // shorter
    resample = _filter(interpolation, FILTERS)
    return resampled(img, lambda image, _: image.resize((width, height), resample))


def rotate(
    img: Image,
    angle: float,
    interpolation: str = "nearest",
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Fill = 0,
) -> Image:
    """An image turned `angle` degrees anticlockwise. `RandomRotation` describes the others."""
    options = angle, _filter(interpolation, WARP_FILTERS), expand, center
    return resampled(img, lambda image, colour: image.rotate(*options, fillcolor=colour), fill)


def affine(
    img: Image,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: Range,
    interpolation: str = "nearest",
    fill: Fill = 0,
    center: Sequence[float] | None = None,
) -> Image:
    """An image sheared, scaled and turned about its centre, and then moved.

    Args:
        img: The image.
        angle: In degrees, clockwise.
        translate: In pixels, rightwards and downwards.
        scale: A factor above 0.
        shear: In degrees, along x, or along x and y.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        fill: For what is left uncovered: a number, or one for each channel.
        center: The x and y that stay in place; by default, the middle.
    """
    slants = np.radians([shear, 0] if np.ndim(shear) == 0 else shear)
    if not scale > 0 or len(translate) != 2 or len(slants) != 2:
        raise ValueError(
            "affine takes two numbers to translate, a scale above 0 and one or two shears, not "
            f"{translate}, {scale} and {shear}."
        )
    rows, columns = size_of(img)
    pivot = np.array((columns / 2, rows / 2) if center is None else center)
    cos, sin, (along_x, along_y) = *_cos_sin(angle), np.tan(slants)
    # Pillow asks where each new pixel came from, so each map is undone, the last one first.
    unturn = np.array([[cos, sin], [-sin, cos]])
    back = np.array([[1, along_x], [0, 1]]) @ [[1, 0], [along_y, 1]] @ unturn / scale
    matrix = np.column_stack([back, pivot - back @ (pivot + translate)]).ravel().tolist()
    resample = _filter(interpolation, WARP_FILTERS)

    def warp(image: PillowImage, colour: Any) -> PillowImage:
        kind = pillow().Transform.AFFINE
        return image.transform(image.size, kind, matrix, resample, fillcolor=colour)

    return resampled(img, warp, fill)


def _cos_sin(degrees: float) -> tuple[float, float]:
    return math.cos(math.radians(degrees)), math.sin(math.radians(degrees))


def _filter(interpolation: str, choices: Sequence[str]) -> Any:
    return pillow().Resampling[one_of("interpolation", interpolation, choices).upper()]


class _Warp(BaseTransform):
    def __init__(self, interpolation: str, choices: Sequence[str], fill: Fill, keys: Keys) -> None:
        super().__init__(keys)
        self.interpolation, self.fill = one_of("interpolation", interpolation, choices), fill

    def _apply_image(self, img: Image) -> Image:
        return self._warp(img, self.interpolation, self.fill)

    def _apply_mask(self, mask: Image) -> Image:
        return self._warp(mask, "nearest", 0)

    def _warp(self, img: Image, interpolation: str, fill: Fill) -> Image:
        raise NotImplementedError


class Resize(_Warp):
    """Gives an image another size, and smooths it where it shrinks.

    Args:
        size: The shorter side, with the other in proportion; or a height and a width.
        interpolation: `"nearest"`, `"bilinear"`, `"bicubic"`, `"box"`, `"lanczos"` or `"hamming"`.
        keys: See `BaseTransform`.

    Example:
        >>> dpt.vision.transforms.Resize(8)(np.zeros((16, 24, 3), "uint8")).shape
        (8, 12, 3)
    """

    def __init__(self, size: Size, interpolation: str = "bilinear", keys: Keys = None) -> None:
        super().__init__(interpolation, FILTERS, 0, keys)
        arguments.height_and_width(size)
        self.size = size

    def _warp(self, img: Image, interpolation: str, fill: Fill) -> Image:
        return resize(img, self.size, interpolation)


class RandomResizedCrop(_Warp):
    """Cuts a box of random size, shape and place from an image, and resizes it.

    Args:
        size: The result's side, or its height and width.
        scale: The least and the most of the image's area that the box takes.
        ratio: The least and the most of its width over its height.
        interpolation: As for `Resize`.
        keys: See `BaseTransform`.
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        keys: Keys = None,
    ) -> None:
        super().__init__(interpolation, FILTERS, 0, keys)
        self.size = arguments.height_and_width(size)
        self.scale = arguments.interval("scale", scale, 0)
        self.ratio = arguments.interval("ratio", ratio, math.ulp(0))

    def _get_params(self, inputs: tuple[Any, ...]) -> tuple[int, int, int, int]:
        rows, columns = self._shared_size(inputs)
        if box := random_box(rows, columns, self.scale, self.ratio):
            return box
        height = min(rows, max(round(columns / self.ratio[0]), 1))
        width = min(columns, max(round(rows * self.ratio[1]), 1))
        return (rows - height) // 2, (columns - width) // 2, height, width

    def _warp(self, img: Image, interpolation: str, fill: Fill) -> Image:
        return resize(crop(img, *self.params), self.size, interpolation)


class RandomRotation(_Warp):
    """Turns an image by a random angle.

    Args:
        degrees: The most to either side; or the least and the most, anticlockwise.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        expand: Whether the result grows to hold the whole image.
        center: The x and y that stay in place; by default, the middle.
        fill: For what is left uncovered: a number, or one for each channel. A mask's is 0.
        keys: See `BaseTransform`.
    """

    def __init__(
        self,
        degrees: Range,
        interpolation: str = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(interpolation, WARP_FILTERS, fill, keys)
        self.degrees = arguments.around("degrees", degrees)
        self.expand, self.center = expand, center

    def _get_params(self, inputs: tuple[Any, ...]) -> float:
        return get_rng().uniform(*self.degrees)

    def _warp(self, img: Image, interpolation: str, fill: Fill) -> Image:
        return rotate(img, self.params, interpolation, self.expand, self.center, fill)


class RandomAffine(_Warp):
    """Turns, moves, scales and shears an image at random.

    Args:
        degrees: The most to either side; or the least and the most, clockwise.
        translate: The most to move across and down, as shares of the width and the height.
        scale: The least and the most factor.
        shear: In degrees along x, as for `degrees`; or the least and the most along x and then y.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        fill: For what is left uncovered: a number, or one for each channel. A mask's is 0.
        center: The x and y that stay in place; by default, the middle.
        keys: See `BaseTransform`.
    """

    def __init__(
        self,
        degrees: Range,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Range | None = None,
        interpolation: str = "nearest",
        fill: Fill = 0,
        center: Sequence[float] | None = None,
        keys: Keys = None,
    ) -> None:
        super().__init__(interpolation, WARP_FILTERS, fill, keys)
        self.degrees = arguments.around("degrees", degrees)
        self.translate = (0, 0) if translate is None else tuple(translate)
        if len(self.translate) != 2 or not all(0 <= share <= 1 for share in self.translate):
            raise ValueError(f"translate must be two shares from 0 to 1, not {translate!r}.")
        self.scale = arguments.interval("scale", (1, 1) if scale is None else scale, math.ulp(0))
        slants: Any = 0 if shear is None else shear
        along_x, along_y = (slants[:2], slants[2:]) if np.size(slants) == 4 else (slants, 0)
        self.shear = (*arguments.around("shear", along_x), *arguments.around("shear", along_y))
        self.center = center

    def _get_params(self, inputs: tuple[Any, ...]) -> tuple[float, list[int], float, list[float]]:
        rng, (rows, columns) = get_rng(), self._shared_size(inputs)
        reaches = self.translate[0] * columns, self.translate[1] * rows
        shift = [int(rng.uniform(-reach, reach)) for reach in reaches]
        shear = [rng.uniform(*self.shear[:2]), rng.uniform(*self.shear[2:])]
        return rng.uniform(*self.degrees), shift, rng.uniform(*self.scale), shear

    def _warp(self, img: Image, interpolation: str, fill: Fill) -> Image:
        angle, shift, scale, shear = self.params
        return affine(img, angle, shift, scale, shear, interpolation, fill, self.center)
