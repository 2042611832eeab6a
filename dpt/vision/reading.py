"""Reads an image file as a viewer shows it."""

import contextlib
import os
import struct

import numpy as np

from dpt.vision.pillow import PillowImage, pillow

# Pillow's decoders raise all of these for damaged data.
_DAMAGE = (OSError, SyntaxError, ValueError, TypeError, EOFError, IndexError, struct.error)


def image_load(path: str | os.PathLike[str]) -> PillowImage:
    """Read an image, and turn it upright if its EXIF data says so.

    It keeps the file's own mode, so it suits masks and 16-bit data.

    Args:
        path: The image's file.

    Returns:
        A Pillow image.

    Raises:
        OSError: The file is missing or broken. The message names it.
    """
    library = pillow()
    with open(path, "rb") as file:
        try:
            image = library.open(file)
            image.load()
        except (*_DAMAGE, library.DecompressionBombError) as error:
            is_unknown = isinstance(error, library.UnidentifiedImageError)
            cause = "it is empty, or in no format that Pillow knows" if is_unknown else error
            raise OSError(f"Cannot read the image {path}: {cause}") from error
        with contextlib.suppress(*_DAMAGE):  # cameras write bad tags beside good pixels
            pillow("ImageOps").exif_transpose(image, in_place=True)
    return image


def load_rgb(path: str | os.PathLike[str]) -> PillowImage:
    """Any image in 8-bit RGB, with white behind what is transparent."""
    image = image_load(path)
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image, path)
    if image.has_transparency_data:
        white = pillow().new("RGBA", image.size, "white")
        image = pillow().alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(image: PillowImage, path: str | os.PathLike[str]) -> PillowImage:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    pixels, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ValueError(
            f"The image {path} has values from {pixels.min()} to {pixels.max()}, outside 0 to "
            f"{white}, so its white is unknown. Pass loader=dpt.vision.image_load, and scale it."
        )
    return pillow().fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))
