"""Turns images into a network's inputs."""

from collections.abc import Sequence

import numpy as np

from dpt.tensor.tensor import Tensor
from dpt.vision.transforms.arguments import LAYOUTS, Range, one_of
from dpt.vision.transforms.base import SparesMasks
from dpt.vision.transforms.crops import Keys
from dpt.vision.transforms.images import Image, elements_of, host_tensor, pixels_of


def to_tensor(pic: Image, data_format: str = "CHW") -> Tensor:
    """An image as a tensor. `ToTensor` describes it."""
    pixels = np.atleast_3d(pixels_of(pic))
    if pixels.dtype == np.uint8:
        pixels = pixels / np.float32(255)
    elif pixels.dtype == bool:
        pixels = pixels.astype(np.float32)
    elif pixels.dtype.kind == "u":
        pixels = pixels.astype(np.int32 if pixels.dtype.itemsize == 2 else np.int64)
    is_last = one_of("data_format", data_format, LAYOUTS) == "HWC"
    return host_tensor(pixels if is_last else pixels.transpose(2, 0, 1))


def normalize(
    img: Image, mean: Range, std: Range, data_format: str = "CHW", to_rgb: bool = False
) -> Tensor | np.ndarray:
    """`(img - mean) / std`, channel by channel. `Normalize` describes the arguments."""
    axis = -3 if one_of("data_format", data_format, LAYOUTS) == "CHW" else -1
    pixels = elements_of(img)
    pixels = np.expand_dims(pixels, axis) if pixels.ndim == 2 else pixels
    dtype = pixels.dtype if pixels.dtype.kind == "f" else np.float32
    shift, scale = (np.array(x, dtype).reshape(-1, *[1] * (-1 - axis)) for x in (mean, std))
    if pixels.ndim < 3 or not {len(shift), len(scale)} <= {1, pixels.shape[axis]}:
        raise ValueError(
            f"Normalize has {len(shift)} means and {len(scale)} deviations, which do not fit shape "
            f"{list(pixels.shape)} as {data_format}. Put ToTensor first, or set data_format."
        )
    if not scale.all():
        raise ValueError(f"Normalize cannot divide by std={std}.")
    result = ((np.flip(pixels, axis) if to_rgb else pixels).astype(dtype) - shift) / scale
    return host_tensor(result) if isinstance(img, Tensor) else result


class ToTensor(SparesMasks):
    """Makes a tensor of an image. 8-bit values become float32 from 0 to 1; others are not scaled.

    A mask becomes int64 class numbers, of shape `[H, W]`.

    Args:
        data_format: The result's layout: `"CHW"` or `"HWC"`.
        keys: See `BaseTransform`.

    Example:
        >>> dpt.vision.transforms.ToTensor()(np.array([[0, 255]], "uint8")).tolist()
        [[[0.0, 1.0]]]
    """

    def __init__(self, data_format: str = "CHW", keys: Keys = None) -> None:
        super().__init__(keys)
        self.data_format = one_of("data_format", data_format, LAYOUTS)

    def _apply_image(self, img: Image) -> Tensor:
        return to_tensor(img, self.data_format)

    def _apply_mask(self, mask: Image) -> Tensor:
        classes = np.atleast_3d(pixels_of(mask))
        if classes.shape[2] != 1 or classes.dtype.kind not in "biu":
            raise ValueError(
                f"A mask has one channel of integers, not {classes.shape[2]} of {classes.dtype}. "
                "dpt.vision.image_load reads a file without making it RGB."
            )
        return host_tensor(classes[..., 0].astype(np.int64))


class Normalize(SparesMasks):
    """Subtracts a mean from each channel, and divides by a standard deviation.

    A tensor gives a tensor, and any other image an array.

    Args:
        mean: A number, or one for each channel.
        std: Likewise.
        data_format: The image's layout: `"CHW"`, as after `ToTensor`, or `"HWC"`.
        to_rgb: Whether to reverse the channels first, for an image that is BGR.
        keys: See `BaseTransform`.
    """

    def __init__(
        self,
        mean: Range = 0.0,
        std: Range = 1.0,
        data_format: str = "CHW",
        to_rgb: bool = False,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys)
        self.mean, self.std, self.to_rgb = mean, std, to_rgb
        self.data_format = one_of("data_format", data_format, LAYOUTS)

    def _apply_image(self, img: Image) -> Image:
        return normalize(img, self.mean, self.std, self.data_format, self.to_rgb)


class Transpose(SparesMasks):
    """Reorders an image's axes, by default from `[H, W, C]` to `[C, H, W]`, without scaling it.

    A tensor gives a tensor, and any other image an array.

    Args:
        order: The axes, in their new order.
        keys: See `BaseTransform`.
    """

    def __init__(self, order: Sequence[int] = (2, 0, 1), keys: Keys = None) -> None:
        super().__init__(keys)
        self.order = order

    def _apply_image(self, img: Image) -> Image:
        result = np.atleast_3d(elements_of(img)).transpose(self.order)
        return host_tensor(result) if isinstance(img, Tensor) else result.copy()
