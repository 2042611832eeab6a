"""Transforms of brightness, contrast and colour.

Pillow does the work for 8-bit images. Images of floats are taken to run from 0 to 1.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from dpt.io import get_rng
from dpt.vision.pillow import PillowImage, is_pillow_image, pillow
from dpt.vision.transforms import arguments
from dpt.vision.transforms.arguments import Range, one_of
from dpt.vision.transforms.base import SparesMasks
from dpt.vision.transforms.crops import Keys
from dpt.vision.transforms.images import Image, like, pixels_of

_LUMA = np.array([0.299, 0.587, 0.114])


def adjust_brightness(img: Image, brightness_factor: float) -> Image:
    """An image that is black at a factor of 0, unchanged at 1, and brighter above."""
    return _enhanced(img, "Brightness", brightness_factor, lambda _: 0)


def adjust_contrast(img: Image, contrast_factor: float) -> Image:
    """An image that is one grey at a factor of 0, unchanged at 1, and starker above."""
    return _enhanced(img, "Contrast", contrast_factor, lambda pixels: _grey(pixels).mean())


def adjust_saturation(img: Image, saturation_factor: float) -> Image:
    """An image that has no colour at a factor of 0, is unchanged at 1, and more vivid above."""
    return _enhanced(img, "Color", saturation_factor, _grey)


def adjust_hue(img: Image, hue_factor: float) -> Image:
    """An image whose hues have moved by that share of the colour wheel, from -0.5 to 0.5."""
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"hue_factor must be from -0.5 to 0.5, not {hue_factor}.")

    def of_bytes(image: PillowImage) -> PillowImage:
        if image.mode == "L":
            return image
        hue, *others = image.convert("HSV").split()
        hue = hue.point([(level + int(hue_factor * 255)) % 256 for level in range(256)])
        return pillow().merge("HSV", (hue, *others)).convert("RGB")

    def of_floats(pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[2] == 1:
            return pixels
        value, top = pixels.max(2, keepdims=True), pixels.argmax(2, keepdims=True)
        chroma = value - pixels.min(2, keepdims=True)
        ahead, behind = (np.take_along_axis(pixels, (top + k) % 3, 2) for k in (1, 2))
        sixths = 2 * top + (ahead - behind) / np.where(chroma, chroma, 1) + 6 * hue_factor
        place = (sixths + np.array([5, 3, 1])) % 6
        return value - chroma * np.minimum(place, 4 - place).clip(0, 1)

    return _recoloured(img, of_bytes, of_floats)


def to_grayscale(img: Image, num_output_channels: int = 1) -> Image:
    """An image without colour, in 1 channel or in 3 equal ones."""
    count = one_of("num_output_channels", num_output_channels, (1, 3))
    if is_pillow_image(img) and not img.mode.startswith(("I", "F")):
        img = img.convert("L")
    return _recoloured(
        img,
        lambda image: image.convert("L").convert("L" if count == 1 else "RGB"),
        lambda pixels: _grey(pixels).repeat(count, 2),
    )


def _grey(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.shape[2] == 1 else pixels @ _LUMA[:, None]


def _enhanced(img: Image, quality: str, factor: float, dull: Callable[[np.ndarray], Any]) -> Image:
    if not factor >= 0:
        raise ValueError(f"The factor must be at least 0, not {factor}.")
    return _recoloured(
        img,
        lambda image: getattr(pillow("ImageEnhance"), quality)(image).enhance(factor),
        lambda pixels: (factor * pixels + (1 - factor) * dull(pixels)).clip(0, 1),
    )


def _recoloured(
    img: Image,
    of_bytes: Callable[[PillowImage], PillowImage],
    of_floats: Callable[[np.ndarray], np.ndarray],
) -> Image:
    if is_pillow_image(img):
        if img.mode not in ("RGB", "L"):
            raise ValueError(
                f"Colours are changed in mode RGB or L; convert this {img.mode} image."
            )
        return of_bytes(img)
    original = pixels_of(img)
    pixels = np.atleast_3d(original)
    if pixels.shape[2] not in (1, 3):
        raise ValueError(f"Colours are changed in 1 or 3 channels, not {pixels.shape[2]}.")
    if pixels.dtype == np.uint8:
        image = pillow().fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        result = np.atleast_3d(np.asarray(of_bytes(image)))
    elif pixels.dtype.kind == "f" and -0.5 <= pixels.min() <= pixels.max() <= 1.5:  # filters ring
        result = of_floats(pixels).astype(pixels.dtype)
    else:
        raise ValueError(
            f"Colours are changed in uint8, or in floats from 0 to 1, but this is {pixels.dtype} "
            f"from {pixels.min():.3g} to {pixels.max():.3g}. Change them before Normalize."
        )
    return like(img, result[..., 0] if original.ndim == 2 and result.shape[2] == 1 else result)


class Grayscale(SparesMasks):
    """Takes the colour out of an image.

    Args:
        num_output_channels: 1, or 3 for equal channels.
        keys: See `BaseTransform`.
    """

    def __init__(self, num_output_channels: int = 1, keys: Keys = None) -> None:
        super().__init__(keys)
        self.num_output_channels = one_of("num_output_channels", num_output_channels, (1, 3))

    def _apply_image(self, img: Image) -> Image:
        return to_grayscale(img, self.num_output_channels)


class _RandomFactor(SparesMasks):
    _adjust: ClassVar[Callable[[Image, float], Image]]
    _neutral, _least, _most = 1.0, 0.0, np.inf

    def __init__(self, value: Range, keys: Keys = None) -> None:
        super().__init__(keys)
        name = f"{type(self).__name__}'s value"
        self.value = arguments.around(name, value, self._neutral, self._least, self._most)

    def _get_params(self, inputs: tuple[Any, ...]) -> float:
        return get_rng().uniform(*self.value)

    def _apply_image(self, img: Image) -> Image:
        return img if self.params == self._neutral else type(self)._adjust(img, self.params)


class BrightnessTransform(_RandomFactor):
    """Changes an image's brightness by a random factor.

    Args:
        value: How far the factor may be from 1; or the least and the most.
        keys: See `BaseTransform`.
    """

    _adjust = adjust_brightness


class ContrastTransform(_RandomFactor):
    """Changes an image's contrast by a random factor.

    Args:
        value: How far the factor may be from 1; or the least and the most.
        keys: See `BaseTransform`.
    """

    _adjust = adjust_contrast


class SaturationTransform(_RandomFactor):
    """Changes an image's saturation by a random factor.

    Args:
        value: How far the factor may be from 1; or the least and the most.
        keys: See `BaseTransform`.
    """

    _adjust = adjust_saturation


class HueTransform(_RandomFactor):
    """Moves an image's hues by a random share of the colour wheel.

    Args:
        value: The most to either side, up to 0.5; or the least and the most.
        keys: See `BaseTransform`.
    """

    _adjust = adjust_hue
    _neutral, _least, _most = 0.0, -0.5, 0.5


class ColorJitter(SparesMasks):
    """Changes an image's brightness, contrast, saturation and hue at random, in a random order.

    Args:
        brightness: As for `BrightnessTransform`.
        contrast: As for `ContrastTransform`.
        saturation: As for `SaturationTransform`.
        hue: As for `HueTransform`.
        keys: See `BaseTransform`.
    """

    def __init__(
        self,
        brightness: Range = 0,
        contrast: Range = 0,
        saturation: Range = 0,
        hue: Range = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys)
        self.brightness, self.contrast = brightness, contrast
        self.saturation, self.hue = saturation, hue
        self._changes()

    def _changes(self) -> list[_RandomFactor]:
        kinds = BrightnessTransform, ContrastTransform, SaturationTransform, HueTransform
        values = self.brightness, self.contrast, self.saturation, self.hue
        return [kind(x) for kind, x in zip(kinds, values, strict=True) if x is not None]

    def _get_params(self, inputs: tuple[Any, ...]) -> list[_RandomFactor]:
        changes = self._changes()
        for change in changes:
            change.params = change._get_params(inputs)
        return [changes[index] for index in get_rng().permutation(len(changes))]

    def _apply_image(self, img: Image) -> Image:
        for change in self.params:
            img = change._apply_image(img)
        return img
