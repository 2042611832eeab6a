"""The three kinds of image: Pillow's, arrays with channels last, and tensors with them first."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dpt.tensor.tensor import Tensor
from dpt.vision.pillow import PillowImage, is_pillow_image, pillow

Image: TypeAlias = Any
Fill: TypeAlias = float | Sequence[float]


def pixels_of(img: Image) -> np.ndarray:
    """`[height, width]` or `[height, width, channels]`. It may be the image's own memory."""
    if is_pillow_image(img):
        return np.asarray(img)
    pixels = elements_of(img)
    if pixels.ndim not in (2, 3):
        raise ValueError(f"An image has 2 or 3 axes, but this has shape {list(pixels.shape)}.")
    if isinstance(img, Tensor):
        return pixels if pixels.ndim == 2 else pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] > 4:
        raise ValueError(
            f"An array must have its channels last, but shape {list(pixels.shape)} seems to have "
            "them first. Transpose it, or make it a tensor."
        )
    return pixels


def elements_of(img: Image) -> np.ndarray:
    if not isinstance(img, Tensor | np.ndarray) and not is_pillow_image(img):
        raise TypeError(
            f"An image is a Pillow image, an array or a tensor, not {type(img).__name__}."
        )
    if isinstance(img, Tensor) and not img.stop_gradient:
        raise ValueError("Transforms pass no gradient. Detach the image, or use dpt's ops on it.")
    return np.asarray(img)


def like(img: Image, pixels: np.ndarray) -> Image:
    """`pixels` as a new image of the kind of `img`."""
    if isinstance(img, Tensor):
        return host_tensor(pixels if pixels.ndim == 2 else pixels.transpose(2, 0, 1))
    if isinstance(img, np.ndarray):
        return np.array(pixels, order="C")
    if img.mode == "1":
        return pillow().fromarray(pixels)
    twin = pillow().frombytes(img.mode, pixels.shape[1::-1], pixels.tobytes())
    if img.palette:
        twin.putpalette(img.getpalette())
    return twin


def host_tensor(elements: np.ndarray) -> Tensor:
    """`to_tensor` would send each sample to the GPU, or add it to a static program."""
    return Tensor(np.array(elements, order="C"))


def size_of(img: Image) -> tuple[int, int]:
    """The height and the width."""
    return (img.height, img.width) if is_pillow_image(img) else pixels_of(img).shape[:2]


def fills_for(fill: Fill, channels: int) -> list[float]:
    fills = np.ravel(fill).tolist()
    if len(fills) not in (1, channels) or isinstance(fills[0], str):
        raise ValueError(
            f"fill must be a number, or one for each of {channels} channels: {fill!r}."
        )
    return fills * (channels // len(fills))


def resampled(img: Image, work: Callable[[PillowImage, Any], PillowImage], fill: Fill = 0) -> Image:
    """What `work(image, fill)` makes of it. An array goes through Pillow a channel at a time."""
    if is_pillow_image(img) and not img.mode.startswith("I;16"):  # Pillow garbles those
        fills = [x if img.mode == "F" else round(x) for x in fills_for(fill, len(img.getbands()))]
        return work(img, tuple(fills) if len(fills) > 1 else fills[0])
    pixels = pixels_of(img)
    is_float = pixels.dtype.kind not in "biu"
    carrier = np.float32 if is_float else np.uint8 if pixels.dtype == np.uint8 else np.int32
    planes = np.moveaxis(np.atleast_3d(pixels), 2, 0).astype(carrier, order="C")
    results = [
        np.asarray(work(pillow().fromarray(plane), value if is_float else round(value)))
        for plane, value in zip(planes, fills_for(fill, len(planes)), strict=True)
    ]
    result = np.stack(results, axis=2) if pixels.ndim == 3 else results[0]
    if pixels.dtype.kind in "iu" and pixels.dtype.itemsize < 4:  # a filter may overshoot
        result = result.clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return like(img, result.astype(pixels.dtype))
