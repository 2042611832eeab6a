"""The base class of layers."""

from __future__ import annotations

import re
import reprlib
import textwrap
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from numpy.typing import DTypeLike

from dpt import unique_name
from dpt.ir.program import Value
from dpt.nn.buffers import as_buffer
from dpt.nn.conversion import cast_state, require_device
from dpt.nn.hooks import Hook, HookRemoveHelper
from dpt.nn.initializer import Initializer
from dpt.nn.parameters import ParamAttr, ParamAttrLike, new_parameter
from dpt.places import Place
from dpt.tensor import dtypes
from dpt.tensor.mode import mode
from dpt.tensor.provenance import diagnostic
from dpt.tensor.registry import register
from dpt.tensor.state_dicts import set_tensors
from dpt.tensor.tensor import Parameter, Tensor, TensorLike

T = TypeVar("T")

_FREEZING = {"stop_gradient": True, "trainable": False, "requires_grad": False}


class Layer:
    """The base class of models and their parts.

    A subclass calls `super().__init__()`, assigns its parameters and sublayers to attributes, and
    defines `forward`.

    Args:
        name_scope: The stem of the layer's `full_name`. By default, its class's name.
        dtype: The type of the parameters that `create_parameter` makes.

    Attributes:
        training: Whether it is in training mode. See `train` and `eval`.

    Example:
        >>> class Residual(nn.Layer):
        ...     def __init__(self, width):
        ...         super().__init__()
        ...         self.linear = nn.Linear(width, width)
        ...
        ...     def forward(self, x):
        ...         return x + F.relu(self.linear(x))
        >>> Residual(4)(dpt.ones([8, 4])).shape
        [8, 4]
    """

    training = True
    _is_castable = True
    _pre_hooks: tuple[Hook, ...] = ()
    _post_hooks: tuple[Hook, ...] = ()

    def __init__(self, name_scope: str | None = None, dtype: DTypeLike | None = None) -> None:
        words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", type(self).__name__)
        self._full_name = unique_name.generate(name_scope or words.lower())
        self._dtype = dtype
        self._buffer_is_saved: dict[str, bool] = {}
        register(self)  # so that an optimizer finds its parameters' paths

    def __setstate__(self, state: Any) -> None:
        """As Python would, but a copy is registered too."""
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, member in slots.items():
            setattr(self, name, member)
        register(self)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """What the layer computes. Call the layer itself, so that its hooks run too."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward method.")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        for hook in self._pre_hooks:
            if (changed := hook(self, inputs)) is not None:
                inputs = changed if isinstance(changed, tuple) else (changed,)
        output = self.forward(*inputs, **options)
        for hook in self._post_hooks:
            if (changed := hook(self, inputs, output)) is not None:
                output = changed
        return output

    def register_forward_pre_hook(self, hook: Hook) -> HookRemoveHelper:
        """Call `hook(layer, inputs)` before `forward`. Unless None, its result replaces them."""
        return HookRemoveHelper(self, "_pre_hooks", hook)

    def register_forward_post_hook(self, hook: Hook) -> HookRemoveHelper:
        """Call `hook(layer, inputs, output)` after `forward`. Unless None, it gives the output."""
        return HookRemoveHelper(self, "_post_hooks", hook)

    if not TYPE_CHECKING:  # which would then let any misspelling pass

        def __getattr__(self, name: str) -> Any:
            """A weight that is derived from others, as by `weight_norm`, is made as it is read."""
            if derive := vars(self).get("_derived_weights", {}).get(name):
                return derive(self)
            return object.__getattribute__(self, name)  # raises again, as from inside a property

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_derived_weights", ()):
            raise TypeError(f"{name!r} is computed from other parameters; set those.")
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{name!r} is a parameter, and a {type(value).__name__} in its place would not be "
                f"trained. To change its elements, call {name}.set_value(...)."
            )
        is_recorded = isinstance(value, Tensor) and isinstance(value._data, Value)
        is_static = is_recorded and not (mode.recorder and mode.recorder.is_step)
        if is_static and name in vars(self).get("_buffer_is_saved", ()):
            raise TypeError(
                f"{name!r} is a buffer, and later runs of the program would not see a variable "
                f"put in its place. Call {name}.set_value(...)."
            )
        if name in _FREEZING and value is _FREEZING[name] and not hasattr(self, name):
            self._warn_if_unfrozen(f"{name} = {value}")
        super().__setattr__(name, value)

    def _warn_if_unfrozen(self, assignment: str) -> None:
        if not all(parameter._stop_gradient for _, parameter in self.named_parameters()):
            warnings.warn(
                f"`{assignment}` on a layer freezes nothing. Set it on each of its parameters().",
                stacklevel=3,
            )

    def full_name(self) -> str:
        """A name that no other layer has, such as "linear_0". Its parameters' names begin so."""
        return self._full_name

    def create_parameter(
        self,
        shape: Sequence[int],
        attr: ParamAttrLike = None,
        dtype: DTypeLike | None = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Parameter:
        """A new parameter. It belongs to the layer once it is assigned to an attribute.

        Its arguments are those of `dpt.create_parameter`, and `dtype` is the layer's by default.
        """
        stem = f"{self._full_name}.{'b' if is_bias else 'w'}"
        dtype = self._dtype if dtype is None else dtype
        return new_parameter(stem, shape, dtype, ParamAttr._of(attr), is_bias, default_initializer)

    def add_parameter(self, name: str, parameter: Parameter) -> Parameter:
        """Assign a parameter to the attribute `name`, and return the parameter."""
        return self._add(name, parameter, Parameter)

    def add_sublayer(self, name: str, sublayer: Layer) -> Layer:
        """Assign a layer to the attribute `name`, and return that layer."""
        return self._add(name, sublayer, Layer)

    def register_buffer(self, name: str, tensor: Tensor, persistable: bool = True) -> None:
        """Keep state that is not trained. If `persistable`, it is part of `state_dict`."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"The buffer {name!r} must be a Tensor; make one with dpt.to_tensor.")
        setattr(self, name, as_buffer(f"{self._full_name}.{name}", tensor))
        self._buffer_is_saved[name] = persistable

    def _add(self, name: str, member: T, kind: type) -> T:
        if not isinstance(member, kind):
            raise TypeError(f"{name!r} must be a {kind.__name__}, not {type(member).__name__}.")
        setattr(self, name, member)
        return member

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        """Iterate over the direct sublayers, as (name, layer) pairs."""
        return ((name, x) for name, x in vars(self).items() if isinstance(x, Layer))

    def children(self) -> Iterator[Layer]:
        """Iterate over the direct sublayers."""
        return (child for _, child in self.named_children())

    def named_sublayers(
        self, prefix: str = "", include_self: bool = False
    ) -> Iterator[tuple[str, Layer]]:
        """Iterate over the sublayers at any depth, as (path, layer) pairs, each once."""
        layers = _once_each(self._walk(prefix, ()))
        return (pair for pair in layers if include_self or pair[1] is not self)

    def sublayers(self, include_self: bool = False) -> list[Layer]:
        """A list of the sublayers at any depth, each once."""
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Iterate over (path, parameter) pairs. A shared one appears once, under its first path."""
        return _once_each(self._tensors(_is_parameter, prefix, include_sublayers))

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        """A list of the parameters, frozen ones included, each once."""
        found = [parameter for _, parameter in self.named_parameters("", include_sublayers)]
        if include_sublayers and (path := self._path_that_hides(set(found))):
            warnings.warn(
                f"{type(self).__name__}.{path} is a plain container, so the parameters in it are "
                "neither trained nor saved. Use nn.LayerList, nn.LayerDict or nn.ParameterList.",
                stacklevel=2,
            )
        return found

    @diagnostic
    def _path_that_hides(self, found: set[Parameter]) -> str | None:
        for path, layer in self._walk("", ()):
            for name, member in vars(layer).items():
                if not found.issuperset(_trainable_in(member)):
                    return _joined(path, name)
        return None

    def named_buffers(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Iterate over (path, buffer) pairs. See `register_buffer`."""
        return _once_each(self._tensors(_is_buffer, prefix, include_sublayers))

    def buffers(self, include_sublayers: bool = True) -> list[Tensor]:
        """A list of the buffers, each once."""
        return [buffer for _, buffer in self.named_buffers("", include_sublayers)]

    def _walk(self, path: str, ancestors: tuple[Layer, ...]) -> Iterator[tuple[str, Layer]]:
        yield path, self
        for name, child in self.named_children():
            if child is not self and child not in ancestors:
                yield from child._walk(_joined(path, name), (*ancestors, self))

    def _tensors(
        self, wanted: Callable[[Layer, str], bool], prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Any]]:
        for path, layer in self._walk(prefix, ()) if include_sublayers else [(prefix, self)]:
            for name, member in vars(layer).items():
                if isinstance(member, Tensor) and wanted(layer, name):
                    yield _joined(path, name), member

    def state_dict(self) -> OrderedDict[str, Tensor]:
        """The parameters and buffers themselves, by path. `copy.deepcopy` gives a snapshot."""
        return OrderedDict(self._tensors(_is_saved))

    def set_state_dict(self, state_dict: Mapping[str, TensorLike]) -> tuple[list[str], list[str]]:
        """Copy values into the parameters and buffers, by path.

        Returns the missing and the unexpected keys. If any shape is wrong, nothing is set.
        """
        return set_tensors(self.state_dict(), state_dict, "layer")

    def astype(self, dtype: DTypeLike) -> Self:
        """Cast the float parameters and buffers, with their gradients, in place.

        Optimizers and steps that hold them go on working. Integer and boolean buffers stay.

        Args:
            dtype: A float type, which parameters that are created later get too.

        Example:
            >>> nn.Linear(2, 3).astype("float64").weight.dtype
            dtype('float64')
        """
        for layer in self.sublayers(include_self=True):
            if not layer._is_castable:
                raise TypeError(f"A {type(layer).__name__} keeps the types that it was saved with.")
        cast_state((x for _, x in self._tensors(_is_state)), dtype)
        return self.apply(lambda layer: setattr(layer, "_dtype", dtypes.as_dtype(dtype)))

    def to(self, device: Place | str | None = None, dtype: DTypeLike | None = None) -> Self:
        """Cast the layer as `astype` does, and check that it can be used on a device.

        Args:
            device: The CPU, or the device that `dpt.set_device` or the launcher chose. Layers run
                on that one, and their weights go there when they are first needed.
            dtype: A float type, or None to keep the types.
        """
        require_device(device)
        return self if dtype is None else self.astype(dtype)

    def train(self) -> Self:
        """Put it and its sublayers in training mode, which is how they start. Returns it."""
        return self.apply(lambda layer: setattr(layer, "training", True))

    def eval(self) -> Self:
        """Put it and its sublayers in inference mode, for dropout and batch norm. Returns it."""
        return self.apply(lambda layer: setattr(layer, "training", False))

    def apply(self, fn: Callable[[Layer], object]) -> Self:
        """Call `fn` on each sublayer, children first, and then on this layer."""
        seen: set[int] = set()

        def visit(layer: Layer) -> None:
            if id(layer) not in seen:  # a layer may be shared, or refer to its parent
                seen.add(id(layer))
                for child in layer.children():
                    visit(child)
                fn(layer)

        visit(self)
        return self

    def clear_gradients(self) -> None:
        """Clear the gradient of each parameter."""
        for parameter in self.parameters():
            parameter.clear_grad()

    def extra_repr(self) -> str:
        """The text that `print` shows in brackets after the class's name. Subclasses give it."""
        return ""

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        children = "".join(f"\n({name}): {child!r}" for name, child in self.named_children())
        inside = textwrap.indent(children, "  ") + "\n" if children else ""
        return f"{type(self).__name__}({self.extra_repr()}{inside})"


def _trainable_in(container: object) -> Iterator[Parameter]:
    """Those in a plain list, tuple or dict. The search ends at data, such as a vocabulary's."""
    if not isinstance(container, list | tuple | dict):
        return
    for member in container.values() if isinstance(container, dict) else container:
        if isinstance(member, Layer):
            yield from (x for _, x in member.named_parameters() if not x._stop_gradient)
        elif not isinstance(member, Parameter):
            return
        elif not member._stop_gradient:
            yield member


def _is_parameter(layer: Layer, name: str) -> bool:
    return isinstance(vars(layer)[name], Parameter)


def _is_buffer(layer: Layer, name: str) -> bool:
    return name in layer._buffer_is_saved


def _is_state(layer: Layer, name: str) -> bool:
    return _is_parameter(layer, name) or _is_buffer(layer, name)


def _is_saved(layer: Layer, name: str) -> bool:
    return _is_parameter(layer, name) or layer._buffer_is_saved.get(name, False)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _once_each(named: Iterator[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    first: dict[int, tuple[str, T]] = {}
    for name, member in named:
        first.setdefault(id(member), (name, member))
    return iter(first.values())
