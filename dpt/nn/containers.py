"""Layers that hold other layers, or parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from dpt.nn.layer import Layer
from dpt.tensor.tensor import Parameter


class _Container(Layer):
    def __iter__(self) -> Iterator[Layer]:
        return self.children()

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Sequential(_Container):
    """Layers that are called in order, each on the result of the one before.

    Each is given alone, or as a (name, layer) pair. They can be indexed, counted and iterated over.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> model(dpt.ones([5, 4])).shape
        [5, 2]
    """

    def __init__(self, *layers: Layer | tuple[str, Layer]) -> None:
        super().__init__()
        for position, entry in enumerate(layers):
            named = entry if isinstance(entry, tuple | list) else (str(position), entry)
            if len(named) != 2 or not isinstance(named[0], str):
                raise TypeError("Sequential takes layers one by one: write Sequential(*layers).")
            self.add_sublayer(*named)

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return Sequential(*list(self.named_children())[key])
        return dict(self.named_children())[key] if isinstance(key, str) else list(self)[key]

    def __setitem__(self, key: int | str, layer: Layer) -> None:
        names = [name for name, _ in self.named_children()]
        self.add_sublayer(key if isinstance(key, str) else names[key], layer)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class LayerList(_Container):
    """A list whose layers count as sublayers, as those of a plain list do not.

    Example:
        >>> blocks = nn.LayerList([nn.Linear(4, 4) for _ in range(3)])
        >>> len(blocks), len(blocks.parameters())
        (3, 6)
    """

    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__()
        self.extend(sublayers or ())

    def __getitem__(self, index: int | slice) -> Any:
        return LayerList(list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def __setitem__(self, index: int, sublayer: Layer) -> None:
        self.add_sublayer(str(range(len(self))[index]), sublayer)

    def __delitem__(self, index: int | slice) -> None:
        layers = list(self)
        del layers[index]
        self._refill(layers)

    def append(self, sublayer: Layer) -> Self:
        """Add a layer at the end, and return the list."""
        return self.extend([sublayer])

    def extend(self, sublayers: Iterable[Layer]) -> Self:
        """Add several layers at the end, and return the list."""
        for position, sublayer in enumerate(list(sublayers), len(self)):
            self.add_sublayer(str(position), sublayer)
        return self

    def insert(self, index: int, sublayer: Layer) -> None:
        """Put a layer before the one at `index`. Those after it get new numbers in `state_dict`."""
        layers = list(self)
        layers.insert(index, sublayer)
        self._refill(layers)

    def _refill(self, layers: list[Layer]) -> None:
        for name, _ in list(self.named_children()):
            delattr(self, name)
        self.extend(layers)


class LayerDict(Layer):
    """A dict whose layers count as sublayers, as those of a plain dict do not.

    Example:
        >>> heads = nn.LayerDict({"digit": nn.Linear(4, 10)})
        >>> list(heads.state_dict())
        ['digit.weight', 'digit.bias']
    """

    # Keys such as "train" or "items" must not hide methods, so each is stored under another name.
    _PREFIX = "layer "

    def __init__(
        self, sublayers: Mapping[str, Layer] | Iterable[tuple[str, Layer]] | None = None
    ) -> None:
        super().__init__()
        self.update(sublayers or ())

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        return ((name.removeprefix(self._PREFIX), x) for name, x in super().named_children())

    def __getitem__(self, key: str) -> Layer:
        return dict(self.named_children())[key]

    def __setitem__(self, key: str, sublayer: Layer) -> None:
        self.add_sublayer(self._PREFIX + key, sublayer)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self) -> list[str]:
        """The names, in the order in which they were added."""
        return [key for key, _ in self.named_children()]

    def values(self) -> list[Layer]:
        """The layers, in order."""
        return list(self.children())

    def items(self) -> list[tuple[str, Layer]]:
        """The (name, layer) pairs, in order."""
        return list(self.named_children())

    def pop(self, key: str) -> Layer:
        """Remove the layer of that name, and return it."""
        sublayer = self[key]
        delattr(self, self._PREFIX + key)
        return sublayer

    def clear(self) -> None:
        """Remove all layers."""
        for key in self.keys():
            self.pop(key)

    def update(self, sublayers: Mapping[str, Layer] | Iterable[tuple[str, Layer]]) -> None:
        """Add or replace layers, from a mapping or from (name, layer) pairs."""
        for key, sublayer in dict(sublayers).items():
            self[key] = sublayer


class ParameterList(Layer):
    """A list whose parameters count as the layer's own, as those of a plain list do not.

    Example:
        >>> scales = nn.ParameterList([dpt.create_parameter([4], "float32")])
        >>> scales[0].shape
        [4]
    """

    def __init__(self, parameters: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        for parameter in parameters or ():
            self.append(parameter)

    def __iter__(self) -> Iterator[Parameter]:
        return (x for x in vars(self).values() if isinstance(x, Parameter))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int) -> Parameter:
        return list(self)[index]

    def __setitem__(self, index: int, parameter: Parameter) -> None:
        self.add_parameter(str(range(len(self))[index]), parameter)

    def append(self, parameter: Parameter) -> Self:
        """Add a parameter at the end, and return the list."""
        self.add_parameter(str(len(self)), parameter)
        return self
