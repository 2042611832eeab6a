"""Takes a nested object apart into JSON and named arrays, and puts it together again."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dpt.checkpoint.writing import Elements
from dpt.ir.program import Value
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor

_DEEPEST = 100
_DTYPES = {
    *("bool", "float16", "bfloat16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}

Keys = tuple[object, ...]


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Elements] = {}
        """Not read yet."""
        self.items: dict[str, Tensor | np.ndarray | np.generic] = {}
        """What each array comes from. Held here, an item keeps its id."""
        self._stored: dict[int, str] = {}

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
            array = elements_of(item)
            if array.dtype.name not in _DTYPES:
                raise TypeError(
                    f"Cannot save {_shown(keys)}: it holds {array.dtype} data, not real numbers. "
                    "Convert it, as with tolist()."
                )
            name = ".".join(map(str, keys)).encode(errors="replace").decode() or "value"
            while name in self.arrays or name == "__metadata__":
                name += "'"
            self.arrays[name], self.items[name] = array, item
            self._stored[id(item)] = name
        return self._stored[id(item)]


def elements_of(item: Tensor | np.ndarray | np.generic) -> Elements:
    if not isinstance(item, Tensor):
        return Elements.of(np.asarray(item))
    if mode.recorder or isinstance(item._data, Value):
        return Elements.of(item._read())
    return Elements(tuple(item.shape), item.dtype, item._peek, item._peek_blocks)


def decode(
    structure: Any, array: Callable[[str], np.ndarray], tensor: Callable[[str], Tensor] | None
) -> Any:
    """Each name is asked for once. Without `tensor`, tensors come as arrays."""
    return _Decoder(functools.cache(array), tensor and functools.cache(tensor)).build(structure)


class _Decoder:
    def __init__(
        self, array: Callable[[str], np.ndarray], tensor: Callable[[str], Tensor] | None
    ) -> None:
        self._array, self._tensor = array, tensor
        self._scalar = functools.cache(lambda name: array(name)[()])

    def build(self, node: Any) -> Any:
        match node:
            case list():
                return [self.build(x) for x in node]
            case {"tuple": members}:
                return tuple(map(self.build, members))
            case {"dict": pairs}:
                return {self.build(key): self.build(x) for key, x in pairs}
            case {"float": text}:
                return float(text)
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"tensor": name}:
                return (self._tensor or self._array)(name)
            case {"array": name}:
                return self._array(name)
            case {"scalar": name}:
                return self._scalar(name)
            case {"ragged": [name, lengths]} if self._tensor:
                tokens = self._tensor(name)
                tokens._lengths = self._tensor(lengths)
                return tokens
            case {"ragged": [name, lengths]}:
                return np.split(self._array(name), np.cumsum(self._array(lengths)))[:-1]
        return node


def _shown(keys: Keys) -> str:
    return "the object" + "".join(f"[{key!r}]" for key in keys)
