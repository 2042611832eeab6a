"""Transforms for a data set's images.

Each takes a Pillow image, an array `[H, W, C]` or a tensor `[C, H, W]`. Their random draws are
those of `dpt.io.get_rng`, and so the same at any worker count.
"""

from dpt.vision.transforms import functional as functional
from dpt.vision.transforms.base import BaseTransform, Compose
from dpt.vision.transforms.colour import (
    BrightnessTransform,
    ColorJitter,
    ContrastTransform,
    Grayscale,
    HueTransform,
    SaturationTransform,
    adjust_brightness,
    adjust_contrast,
    adjust_hue,
    adjust_saturation,
    to_grayscale,
)
from dpt.vision.transforms.conversion import Normalize, ToTensor, Transpose, normalize, to_tensor
from dpt.vision.transforms.crops import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomErasing,
    RandomHorizontalFlip,
    RandomVerticalFlip,
    center_crop,
    crop,
    erase,
    hflip,
    pad,
    vflip,
)
from dpt.vision.transforms.warps import (
    RandomAffine,
    RandomResizedCrop,
    RandomRotation,
    Resize,
    affine,
    resize,
    rotate,
)

__all__ = [
    "BaseTransform",
    "BrightnessTransform",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ContrastTransform",
    "Grayscale",
    "HueTransform",
    "Normalize",
    "Pad",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomVerticalFlip",
    "Resize",
    "SaturationTransform",
    "ToTensor",
    "Transpose",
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
