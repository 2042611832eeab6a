"""Folders of images, and transforms for them. Install Pillow, or dpt's extra `vision`."""

from dpt.vision import datasets, transforms
from dpt.vision.reading import image_load

__all__ = ["datasets", "image_load", "transforms"]
