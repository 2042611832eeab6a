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
    """Calls layers in order. Each is given alone, or as a (name, layer) pair."""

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
    """A list whose layers count as sublayers, as those of a plain list do not."""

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
        return self.extend([sublayer])

    def extend(self, sublayers: Iterable[Layer]) -> Self:
        for position, sublayer in enumerate(list(sublayers), len(self)):
            self.add_sublayer(str(position), sublayer)
        return self

    def insert(self, index: int, sublayer: Layer) -> None:
        layers = list(self)
        layers.insert(index, sublayer)
        self._refill(layers)

    def _refill(self, layers: list[Layer]) -> None:
        for name, _ in list(self.named_children()):
            delattr(self, name)
        self.extend(layers)


class LayerDict(Layer):
    """A dict whose layers count as sublayers."""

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
        return [key for key, _ in self.named_children()]

    def values(self) -> list[Layer]:
        return list(self.children())

    def items(self) -> list[tuple[str, Layer]]:
        return list(self.named_children())

    def pop(self, key: str) -> Layer:
        sublayer = self[key]
        delattr(self, self._PREFIX + key)
        return sublayer

    def clear(self) -> None:
        for key in self.keys():
            self.pop(key)

    def update(self, sublayers: Mapping[str, Layer] | Iterable[tuple[str, Layer]]) -> None:
        for key, sublayer in dict(sublayers).items():
            self[key] = sublayer


class ParameterList(Layer):
    """A list whose parameters count as the layer's own."""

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
        self.add_parameter(str(len(self)), parameter)
        return self
