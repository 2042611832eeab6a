"""Replaces a layer's weight with one that is computed from other parameters as it is read."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from dpt import unique_name
from dpt.ir.op import DType, Type
from dpt.nn.dense import Linear
from dpt.nn.initializer import Initializer, Sizes
from dpt.nn.layer import Layer
from dpt.nn.normalization import normalize
from dpt.nn.parameters import ParamAttr
from dpt.nn.phases import while_training
from dpt.ops.arithmetic import maximum
from dpt.ops.axes import one_axis
from dpt.ops.casting import as_double, clone, convert, detach, widened
from dpt.ops.functions import sqrt
from dpt.ops.moments import root, sum_of_squares
from dpt.ops.random import randn
from dpt.ops.shapes import flatten, reshape_exactly, transpose, unsqueeze
from dpt.runtime.tracing.tracer import TraceError
from dpt.tensor.dispatch import new_state, overwrite
from dpt.tensor.mode import mode, no_grad
from dpt.tensor.provenance import user_line
from dpt.tensor.registry import registered
from dpt.tensor.scope import Scoped
from dpt.tensor.tensor import Parameter, Tensor

L = TypeVar("L", bound=Layer)

_WARM_UP = 15
"""Power iterations at the start, so that even an untrained layer is near its norm."""


def weight_norm(layer: L, name: str = "weight", dim: int | None = 0) -> L:
    """Train a weight's length apart from its direction: `weight = g * v / norm(v)`.

    The parameters `weight_g` and `weight_v` take its place, so call this before making the
    optimizer. `layer.weight` is then computed at each read, and writing to it changes nothing.

    Args:
        layer: It is changed and returned.
        name: The parameter's attribute.
        dim: The axis along which each slice has a length of its own. None or -1 gives the whole
            weight one length.

    Example:
        >>> list(nn.utils.weight_norm(nn.Linear(3, 2), dim=1).state_dict())
        ['bias', 'weight_v', 'weight_g']
    """
    weight = _parameter_of(layer, name)
    rule = _WeightNorm(name, None if dim is None or dim == -1 else one_axis(dim, weight.ndim))
    lengths = [] if rule.axis is None else [weight.shape[rule.axis]]
    v = _successor(layer, weight, weight.shape, lambda: clone(_at_start(weight)))
    g = _successor(layer, weight, lengths, lambda: sqrt(rule.squares(_at_start(weight)) + 1e-12))
    _derive(layer, name, rule)
    layer.add_parameter(f"{name}_v", v)
    layer.add_parameter(f"{name}_g", g)
    if _is_held_by_an_optimizer(weight):
        warnings.warn(
            f"An optimizer holds the {name!r} that weight_norm has replaced, and will not train "
            f"{name}_g and {name}_v. Make the optimizer afterwards.",
            stacklevel=2,
        )
    return layer


def remove_weight_norm(layer: L, name: str = "weight") -> L:
    """Undo `weight_norm`: the weight becomes a new parameter, with the value that it has now.

    Args:
        layer: It is changed and returned.
        name: As given to `weight_norm`.
    """
    derived = vars(layer).get("_derived_weights", {})
    if not isinstance(rule := derived.get(name), _WeightNorm):
        raise ValueError(f"This {type(layer).__name__}'s {name!r} has no weight_norm.")
    v = _parameter_of(layer, f"{name}_v")
    if isinstance(v._data, Scoped):
        raise TypeError("remove_weight_norm cannot change a static program's parameters.")
    weight = _successor(layer, v, v.shape, lambda: rule(layer))
    vars(layer)["_derived_weights"] = {key: x for key, x in derived.items() if key != name}
    delattr(layer, f"{name}_v")
    delattr(layer, f"{name}_g")
    layer.add_parameter(name, weight)
    return layer


def spectral_norm(
    layer: L,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> L:
    """Divide a weight by its largest singular value, as for a GAN's discriminator.

    The parameter becomes `weight_orig`, and `layer.weight` is computed from it at each read. The
    buffers `weight_u` and `weight_v` estimate its singular vectors, and each call of the layer
    in training refines them.

    Args:
        layer: It is changed and returned.
        name: The parameter's attribute.
        n_power_iterations: How many times a call refines the estimate.
        eps: The least that a vector's length counts as.
        dim: The axis of the outputs. By default 1 for `Linear` and transposed convolutions, else 0.

    Example:
        >>> layer = nn.utils.spectral_norm(nn.Linear(3, 1))
        >>> round(layer.weight.norm().item(), 5)
        1.0
    """
    weight = _parameter_of(layer, name)
    if n_power_iterations < 1:
        raise ValueError(f"n_power_iterations must be at least 1, not {n_power_iterations}.")
    if dim is None:
        is_transposed = any(cls.__name__.endswith("DTranspose") for cls in type(layer).__mro__)
        dim = int(is_transposed or isinstance(layer, Linear))
    rule = _SpectralNorm(name, one_axis(dim, weight.ndim), n_power_iterations, eps)
    rows = weight.shape[rule.axis]

    def vector(suffix: str, size: int, initial: Callable[[], Tensor]) -> Tensor:
        label = unique_name.generate(f"{layer.full_name()}.{name}_{suffix}")
        kind = Type((size,), weight.dtype)
        return new_state(Tensor, label, kind, lambda: convert(initial(), weight.dtype))

    u = vector("u", rows, lambda: rule.refined(_at_start(weight), randn([rows]), _WARM_UP)[0])
    v = vector(
        "v", weight.size // rows, lambda: rule.refined(_at_start(weight), _at_start(u), 1)[1]
    )
    _derive(layer, name, rule)
    layer.add_parameter(f"{name}_orig", weight)
    layer.register_buffer(f"{name}_u", u)
    layer.register_buffer(f"{name}_v", v)
    layer.register_forward_pre_hook(rule.refine)
    return layer


class _DerivedWeight(Tensor):
    """What a read gives. A write to it, as by an initializer, would be lost in silence."""

    @classmethod
    def of(cls, computed: Tensor) -> Tensor:
        computed.__class__ = cls
        return computed

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_was_overwritten":
            warnings.warn(
                f"{user_line()}: This weight is computed at each read, so writing to it does not "
                "change the layer. Write to the layer's parameters, or before it is normalized.",
                RuntimeWarning,
                stacklevel=2,
            )
        super().__setattr__(name, value)


@dataclass
class _WeightNorm:
    name: str
    axis: int | None

    def __call__(self, layer: Layer) -> Tensor:
        g, v = (getattr(layer, f"{self.name}_{suffix}") for suffix in "gv")
        lengths, wide = maximum(root(self.squares(v)), 1e-12), widened(v)
        factors = as_double(reshape_exactly(g, lengths.dims)) / lengths
        return _DerivedWeight.of(convert(wide * convert(factors, wide.dtype), v.dtype))

    def squares(self, v: Tensor) -> Tensor:
        others = [axis for axis in range(v.ndim) if axis != self.axis]
        return sum_of_squares(v, others) if others else as_double(v) ** 2


@dataclass
class _SpectralNorm:
    """Its products are written as sums, which `auto_cast` does not round to 16 bits."""

    name: str
    axis: int
    iterations: int
    eps: float

    def __call__(self, layer: Layer) -> Tensor:
        weight, u, v = self._state(layer)
        images = (self._matrix(weight) * widened(detach(v))).sum(1)
        largest = (images * widened(detach(u))).sum()
        return _DerivedWeight.of(convert(widened(weight) / largest, weight.dtype))

    @no_grad()
    def refine(self, layer: Layer, inputs: object) -> None:
        weight, u, v = self._state(layer)

        def train() -> Tensor:
            for state, vector in zip((u, v), self.refined(weight, u, self.iterations), strict=True):
                overwrite(state, convert(vector, state.dtype))
            return v

        if layer.training:
            while_training(train, lambda: v)

    def refined(self, weight: Tensor, u: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        matrix = self._matrix(weight)
        for _ in range(iterations):
            v = normalize((matrix * unsqueeze(widened(u), 1)).sum(0), 2, 0, self.eps)
            u = normalize((matrix * v).sum(1), 2, 0, self.eps)
        return u, v

    def _matrix(self, weight: Tensor) -> Tensor:
        order = [self.axis, *(axis for axis in range(weight.ndim) if axis != self.axis)]
        return flatten(unsqueeze(transpose(widened(weight), order), 1), 1)

    def _state(self, layer: Layer) -> list[Tensor]:
        return [getattr(layer, f"{self.name}_{suffix}") for suffix in ("orig", "u", "v")]


@dataclass
class _Computed(Initializer):
    compute: Callable[[], Tensor]

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return convert(reshape_exactly(self.compute(), shape), dtype)


def _at_start(state: Tensor) -> Tensor:
    """For another's first value. A static start-up program has its own tensor for each name."""
    return mode.recorder.state.get(state.name, state) if mode.recorder else state


def _successor(
    layer: Layer, old: Parameter, shape: list[int], compute: Callable[[], Tensor]
) -> Parameter:
    """A new parameter that is trained as the old one was."""
    rate, first = old.optimize_attr["learning_rate"], _Computed(compute)
    attr = ParamAttr(None, first, rate, old.regularizer, old.trainable, need_clip=old.need_clip)
    return layer.create_parameter(shape, attr, old.dtype)


def _parameter_of(layer: Layer, name: str) -> Parameter:
    if mode.recorder and mode.recorder.is_step:
        raise TraceError("A layer's parameters cannot be replaced in a step. Do it between steps.")
    if not isinstance(layer, Layer):
        raise TypeError(f"Expected a layer, not a {type(layer).__name__}.")
    if name in vars(layer).get("_derived_weights", ()):
        raise ValueError(f"This {type(layer).__name__}'s {name!r} is normalized already.")
    if not isinstance(parameter := vars(layer).get(name), Parameter):
        own = [key for key, _ in layer.named_parameters(include_sublayers=False)]
        raise ValueError(f"This {type(layer).__name__} has no parameter {name!r}, only {own}.")
    return parameter


def _derive(layer: Layer, name: str, rule: Callable[[Layer], Tensor]) -> None:
    delattr(layer, name)
    vars(layer)["_derived_weights"] = {**vars(layer).get("_derived_weights", {}), name: rule}


def _is_held_by_an_optimizer(parameter: Parameter) -> bool:
    """Optimizers are built on this package, so they are known only by their groups."""
    owners: list[Any] = [x for x in registered(object) if not isinstance(x, Layer | Tensor)]
    groups = (group for x in owners for group in getattr(x, "_groups", ()))
    return any(x is parameter for group in groups for x in group["params"])
