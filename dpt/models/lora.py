"""LoRA: a frozen linear layer learns a change of low rank to its weight."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import dpt
from dpt import Tensor, nn

L = TypeVar("L", bound=nn.Layer)


class Adapter(nn.Layer):
    """Adds `x @ down @ up * alpha / rank` to the result of the linear layer that holds it."""

    def __init__(self, layer: nn.Linear, rank: int, alpha: float, dropout: float) -> None:
        super().__init__(dtype=layer.weight.dtype)
        inputs, outputs = layer.weight.shape
        self.rank, self.alpha, self.dropout = rank, alpha, nn.Dropout(dropout)
        bound = 1 / math.sqrt(inputs)
        self.down = self.create_parameter([inputs, rank], nn.initializer.Uniform(-bound, bound))
        self.up = self.create_parameter([rank, outputs], nn.initializer.Constant(0.0))
        # A hook leaves the layer in its place, with its class, its keys and any other owners.
        self.hook = layer.register_forward_post_hook(_add_change)

    def forward(self, x: Any) -> Tensor:
        return (self.dropout(x) @ self.down * (self.alpha / self.rank)) @ self.up

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"


def _add_change(layer: Any, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    if not inputs:
        raise TypeError("A linear layer that has a LoRA adapter needs its input by position.")
    return output + layer.lora(inputs[0])


def add_lora(
    model: L,
    rank: int = 8,
    alpha: float = 8,
    dropout: float = 0.0,
    targets: Iterable[str] | None = None,
) -> L:
    """Freeze `model`, give its linear layers trainable adapters, and return it.

    Its result is unchanged until the adapters are trained. A pretrained model's head stays
    trainable if it classifies or answers questions. Make the optimizer afterwards.

    Args:
        model: Any layer.
        rank: The inner size of each adapter's two matrices.
        alpha: An adapter's change is scaled by `alpha / rank`.
        dropout: The chance that an element of an adapter's input is dropped.
        targets: The ends of the paths of the layers to adapt, such as ["q_proj", "v_proj"]. A
            pretrained model's layers also go by their paths in its checkpoint. By default, all
            linear layers outside its head.

    Example:
        >>> model = dpt.models.add_lora(nn.Sequential(nn.Linear(64, 64)), rank=2)
        >>> [p.shape for p in model.parameters() if p.trainable]
        [[64, 2], [2, 64]]
    """
    if operator.index(rank) < 1 or not 0 < alpha < math.inf or not 0 <= dropout < 1:
        raise ValueError(
            "LoRA needs a positive rank and alpha, and 0 <= dropout < 1; not "
            f"{rank}, {alpha} and {dropout}."
        )
    layers = _targeted(model, targets)
    head = [x for _, layer in trained_head(model) for x in layer.parameters()]
    attach(model, [(layer, rank, alpha) for layer in layers], dropout, head)
    return model


def merge_lora(model: L) -> L:
    """Add each adapter's change to its layer's weight, remove the adapters, and return `model`.

    The weights stay frozen. An optimizer or checkpointer that was made before no longer fits.
    """
    if not (layers := [layer for _, layer in adapted(model)]):
        raise ValueError("This model has no adapters to merge. add_lora and load_lora add them.")
    everyone = model.sublayers(include_self=True)
    owners = Counter(id(x) for layer in everyone for x in layer.parameters(include_sublayers=False))
    if tied := [path for path, layer in adapted(model) if owners[id(layer.weight)] > 1]:
        raise ValueError(
            f"{tied[0]!r} shares its weight with another layer, which merging would change too. "
            "Keep the adapters, or give it a weight of its own."
        )
    with dpt.no_grad():
        for layer in layers:
            layer.weight.set_value(merged_weight(layer, layer.weight))
            layer.lora.hook.remove()
            del layer.lora
    return model


def attach(
    model: nn.Layer,
    chosen: list[tuple[nn.Linear, int, float]],
    dropout: float,
    trainable: Iterable[Tensor],
) -> None:
    """Give each layer an adapter of that rank and alpha, and freeze all but `trainable`."""
    if any(adapted(model)):
        raise ValueError("This model has adapters already. Call merge_lora before adding others.")
    kept = set(trainable)
    for parameter in model.parameters():
        parameter.stop_gradient = parameter.stop_gradient or parameter not in kept
    for layer, rank, alpha in chosen:
        adapter = Adapter(layer, rank, alpha, dropout)
        layer.add_sublayer("lora", adapter if layer.training else adapter.eval())


def merged_weight(layer: nn.Layer, weight: Tensor) -> Tensor:
    """One of the layer's parameters, as it will be once the layer's adapter is merged."""
    adapter = getattr(layer, "lora", None)
    if not isinstance(adapter, Adapter) or weight is not getattr(layer, "weight", None):
        return weight
    return weight + adapter.down @ adapter.up * (adapter.alpha / adapter.rank)


def adapted(model: nn.Layer) -> Iterator[tuple[str, Any]]:
    for path, layer in model.named_sublayers(include_self=True):
        if isinstance(getattr(layer, "lora", None), Adapter):
            yield path, layer


def names_of(model: Any, path: str) -> list[str]:
    """What `peft` calls the layer at `path`, the current name first."""
    return model._names_of(path) if hasattr(model, "_names_of") else [path]


def trained_head(model: Any) -> list[tuple[str, nn.Layer]]:
    return model._labelling_head() if hasattr(model, "_labelling_head") else []


def _targeted(model: nn.Layer, targets: Iterable[str] | None) -> list[nn.Linear]:
    linear = {
        path: layer
        for path, layer in model.named_sublayers(include_self=True)
        if isinstance(layer, nn.Linear)
    }
    if targets is None:
        stem = "base." if hasattr(model, "_names_of") else ""
        if not (layers := [layer for path, layer in linear.items() if path.startswith(stem)]):
            raise ValueError("This model has no nn.Linear layers for LoRA to adapt.")
        return layers
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = {
            path
            for path in linear
            if any(f".{name}".endswith(f".{target}") for name in (path, *names_of(model, path)))
        }
        if not found:
            ends = sorted({names_of(model, path)[0].rpartition(".")[2] for path in linear})
            raise ValueError(f"No linear layer's path ends in {target!r}. They end in {ends}.")
        chosen |= found
    if not chosen:
        raise ValueError("targets is empty. Leave it out to adapt every linear layer.")
    return [layer for path, layer in linear.items() if path in chosen]
