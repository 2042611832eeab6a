"""Takes a nested object apart into JSON and named arrays, and puts it together again."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpt.tensor.tensor import Tensor

_DEEPEST = 100
_DTYPES = {
    *("bool", "float16", "bfloat16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}

Keys = tuple[object, ...]


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._stored: dict[int, tuple[object, str]] = {}  # holds each item, so its id stays its own

    def encode(self, item: Any, keys: Keys = ()) -> Any:
        if len(keys) > _DEEPEST:
            raise ValueError(
                f"Cannot save {_shown(keys[:3])}: it holds itself, or is over {_DEEPEST} deep."
            )
        if isinstance(item, Tensor) and item._lengths is not None:
            return {"ragged": [self._store(item, keys), self._store(item._lengths, keys)]}
        if isinstance(item, Tensor):
            return {"tensor": self._store(item, keys)}
        if isinstance(item, np.ndarray) and not hasattr(item, "mask"):
            return {"array": self._store(item, keys)}
        if isinstance(item, np.generic) and not isinstance(item, str | bytes):
            return {"scalar": self._store(item, keys)}
        if isinstance(item, float) and not math.isfinite(item):
            return {"float": repr(item)}
        if isinstance(item, bytes):
            return {"bytes": item.hex()}
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, Mapping):
            pairs = item.items()
            return {"dict": [[self.encode(x, (*keys, k)) for x in (k, v)] for k, v in pairs]}
        if isinstance(item, list | tuple):
            members = [self.encode(x, (*keys, position)) for position, x in enumerate(item)]
            return members if isinstance(item, list) else {"tuple": members}
        remedy = (
            "Save its state_dict()."
            if hasattr(item, "state_dict")
            else "Use tensors, arrays, numbers, strings and None, in dicts, lists and tuples."
        )
        raise TypeError(f"Cannot save {_shown(keys)}, of type {type(item).__name__}. {remedy}")

    def _store(self, item: Tensor | np.ndarray | np.generic, keys: Keys) -> str:
        """The array's name, which is its path, so that other tools can find it."""
        if id(item) not in self._stored:
            array = np.asarray(item._read() if isinstance(item, Tensor) else item)
            if array.dtype.name not in _DTYPES:
                raise TypeError(
                    f"Cannot save {_shown(keys)}: it holds {array.dtype} data, not real numbers. "
                    "Convert it, as with tolist()."
                )
            name = ".".join(map(str, keys)).encode(errors="replace").decode() or "value"
            while name in self.arrays or name == "__metadata__":
                name += "'"
            # safetensors writes an array's memory as it lies, whatever its strides.
            self.arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
            self._stored[id(item)] = item, name
        return self._stored[id(item)][1]


def decode(structure: Any, arrays: Mapping[str, np.ndarray], as_numpy: bool) -> Any:
    tensors = arrays if as_numpy else {name: Tensor(array) for name, array in arrays.items()}

    def build(node: Any) -> Any:
        match node:
            case list():
                return [build(x) for x in node]
            case {"tuple": members}:
                return tuple(map(build, members))
            case {"dict": pairs}:
                return {build(key): build(x) for key, x in pairs}
            case {"float": text}:
                return float(text)
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"tensor": name}:
                return tensors[name]
            case {"array": name}:
                return arrays[name]
            case {"scalar": name}:
                return arrays[name][()]
            case {"ragged": [name, lengths]} if as_numpy:
                return np.split(arrays[name], np.cumsum(arrays[lengths]))[:-1]
            case {"ragged": [name, lengths]}:
                tokens = Tensor(arrays[name])
                tokens._lengths = Tensor(arrays[lengths])
                return tokens
        return node

    return build(structure)


def _shown(keys: Keys) -> str:
    return "the object" + "".join(f"[{key!r}]" for key in keys)
