"""Reads IDX files of bytes, the format of MNIST and its look-alikes."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

LARGEST_BYTES = 2**31
_GZIP_MAGIC = b"\x1f\x8b"


def read_idx(path: Path, axes: int) -> np.ndarray:
    """The content decides whether it is gzipped, since browsers unpack files and keep the name."""

    def damaged(problem: str) -> ValueError:
        return ValueError(f"{path} {problem}. Download or copy it again.")

    with path.open("rb") as raw:
        file = gzip.open(raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw  # noqa: SIM115
        try:
            header = file.read(4 + 4 * axes)
            if len(header) < 4 + 4 * axes:
                raise damaged("is truncated: it ends within its header")
            if header[:4] != bytes([0, 0, 8, axes]):
                raise damaged(f"is not an IDX file of bytes with {axes} dimensions")
            shape = struct.unpack(f">{axes}I", header[4:])
            if (count := math.prod(shape)) > LARGEST_BYTES:
                raise damaged(f"claims shape {list(shape)}, which is over the limit of 2 GiB")
            elements = file.read(count + 1)  # reading past the end makes gzip verify its checksum
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise damaged(f"is truncated or corrupt ({error})") from None
    if len(elements) < count:
        raise damaged(f"is truncated: it has {len(elements):,} of its {count:,} bytes of data")
    if len(elements) > count:
        raise damaged(f"has more data than its shape {list(shape)} holds")
    return np.frombuffer(elements, np.uint8).reshape(shape)
