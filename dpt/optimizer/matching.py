"""Finds which parameter each entry of an optimizer's saved state belongs to."""

import itertools
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from dpt.nn.layer import Layer
from dpt.tensor.registry import registered
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.tensor import Tensor

Entries = Sequence[Mapping[str, Any]]


def identities(
    parameters: Sequence[Tensor], checksum_of: Callable[[Tensor], int] | None = None
) -> list[dict[str, Any]]:
    """For each parameter, what tells it from the others in another process."""
    names = _names(parameters)
    kinds = Counter((x.dims, x.dtype) for x in parameters)
    return [
        {
            "shape": x.shape,
            "dtype": x.dtype.name,
            "name": names.get(x),
            "checksum": (checksum_of or checksum)(x) if kinds[x.dims, x.dtype] > 1 else None,
        }
        for x in parameters
    ]


def saved_positions(saved: Entries, own: Entries) -> list[int]:
    """For each of the `own` identities, the position of its entry among equally many `saved`.

    Weights that have been loaded already are the surest sign, as layers may have been renamed.
    """
    for fields in (("checksum", "name"), ("checksum",), ("name",)):
        there, here = ([_key(x, fields) for x in entries] for entries in (saved, own))
        if Counter(there) == Counter(here):
            positions = defaultdict[Hashable, list[int]](list)
            for position, key in enumerate(there):
                positions[key].append(position)
            return [positions[key].pop(0) for key in here]
    saved_names = [x.get("name") for x in saved]
    for position, name in enumerate(x["name"] for x in own):
        if name and name in saved_names and name != saved_names[position]:
            warnings.warn(
                f"The optimizer's state is matched by position, which gives {name!r} the state of "
                f"{saved_names[position]!r}, since the model's names have changed. Load the "
                "model's weights first, and the state will follow them.",
                RuntimeWarning,
                stacklevel=4,
            )
            break
    return list(range(len(own)))


def checksum(tensor: Tensor) -> int | None:
    """The CRC-32 of the elements, or None for a variable that has none yet."""
    if isinstance(tensor._data, Scoped) and global_scope().find_var(tensor._data.name) is None:
        return None
    total = 0
    for block in tensor._peek_blocks():
        total = zlib.crc32(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data, total)
    return total


def _paths(layer: Layer) -> dict[Tensor, str]:
    """Each tensor's path. A tied one gets its least, which the order of layers cannot change."""
    return {x: path for path, x in sorted(layer._tensors(lambda *_: True), reverse=True)}


def _key(entry: Mapping[str, Any], fields: Sequence[str]) -> Hashable:
    return entry["dtype"], tuple(entry["shape"]), *map(entry.get, fields)


def _names(parameters: Sequence[Tensor]) -> dict[Tensor, str]:
    """Paths in the oldest layer that holds the most of them. An optimizer is not told its model."""
    names = {x: x.name for x in parameters if isinstance(x._data, Scoped)}
    wanted = set(parameters)
    holdings = [
        {x: path for x, path in _paths(layer).items() if x in wanted} for layer in registered(Layer)
    ]
    for held in sorted(filter(None, holdings), key=len, reverse=True):
        # Without the start that all share, which a wrapper around the model would change.
        levels = zip(*(path.split(".")[:-1] for path in held.values()), strict=False)
        shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
        for parameter, path in held.items():
            names.setdefault(parameter, path.split(".", shared)[-1])
    return names
