"""Leaves out the padding whose results nothing reads."""

import functools
from typing import Any

import dpt
from dpt import Tensor, nn
from dpt.nn import functional as F

_BY_TOKEN = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.LayerList, nn.Identity)


class Tokens:
    """The positions of a batch that a model computes: those of `mask`, and those of `needed`.

    With no `needed` that is all of them. Both are booleans, [batch, length].
    """

    def __init__(self, mask: Tensor | None, needed: Tensor | None, dtype: Any) -> None:
        self._computed = None if mask is None or needed is None else mask | needed
        self._is_ragged = self._computed is not None and F.can_skip_padding(dtype)
        self.keys: Tensor | None = None
        """The mask for attention."""
        if mask is not None:
            self.keys = self.pack(mask) if self._is_ragged else mask.unsqueeze([1, 2])

    def pack(self, x: Any) -> Any:
        """An input that broadcasts to [batch, length], in the form that the blocks take."""
        if x is None or self._computed is None or not self._is_ragged:
            return x
        return F.sequence_unpad(dpt.expand_as(x, self._computed), self._computed)

    def unpack(self, x: Tensor) -> Tensor:
        """Hidden states as [batch, length, width], with zeros where they are not computed."""
        if self._computed is None:
            return x
        if self._is_ragged:
            return F.sequence_pad(x, 0, mask=self._computed)[0]
        return dpt.where(self._computed.unsqueeze(-1), x, 0)


def is_unaltered(base: nn.Layer) -> bool:
    """Whether nothing of the user's sees its activations, and expects them padded."""
    return all(
        _works_by_token(layer)
        and _has_own_forward(layer)
        and len(layer._pre_hooks + layer._post_hooks) == hasattr(layer, "lora")
        for layer in base.sublayers(include_self=True)
    )


def _works_by_token(layer: nn.Layer) -> bool:
    """Other layers of dpt's, such as a batch norm, may mix a row's positions."""
    if type(layer) is nn.Dropout:
        return layer.axis is None
    return type(layer) in _BY_TOKEN or type(layer).__module__.startswith("dpt.models.")


def _has_own_forward(layer: nn.Layer) -> bool:
    """That of its class, though perhaps under `recompute`."""
    forward = vars(layer).get("forward")
    return forward is None or (
        isinstance(forward, functools.partial)
        and (forward.func, *forward.args) == (dpt.recompute, type(layer).forward, layer)
    )
