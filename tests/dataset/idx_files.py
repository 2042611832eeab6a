"""Writes small data sets in MNIST's format."""

import gzip
import struct

import numpy as np


def encode(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_folder(folder, count=6, side=28, suffix=""):
    """Returns the pixels and labels, which both splits have."""
    pixels = np.random.default_rng(0).integers(256, size=(count, side, side), dtype="uint8")
    labels = (np.arange(count) % 10).astype("uint8")
    pack = gzip.compress if suffix else bytes
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(encode(pixels)))
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(encode(labels)))
    return pixels, labels
