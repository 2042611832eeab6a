"""The transforms as functions, with nothing random in them.

Each takes a Pillow image, an array `[H, W, C]` or a tensor `[C, H, W]`, and gives the same kind.
"""

from dpt.vision.transforms.colour import (
    adjust_brightness,
    adjust_contrast,
    adjust_hue,
    adjust_saturation,
    to_grayscale,
)
from dpt.vision.transforms.conversion import normalize, to_tensor
from dpt.vision.transforms.crops import center_crop, crop, erase, hflip, pad, vflip
from dpt.vision.transforms.warps import affine, resize, rotate

__all__ = [
    "adjust_brightness",
    "adjust_contrast",
    "adjust_hue",
    "adjust_saturation",
    "affine",
    "center_crop",
    "crop",
    "erase",
    "hflip",
    "normalize",
    "pad",
    "resize",
    "rotate",
    "to_grayscale",
    "to_tensor",
    "vflip",
]
