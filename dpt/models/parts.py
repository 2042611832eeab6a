"""The pieces that the families share. Their weights start blank, which takes no memory or time."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import dpt
from dpt import Tensor, nn
from dpt.models.config import one_of
from dpt.nn import functional as F

BLANK = nn.initializer.Constant(0.0)

_tanh_gelu = functools.partial(F.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[Any], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "tanh": F.tanh,
}
Activation = Annotated[str, one_of(*ACTIVATIONS)]


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    return nn.Linear(inputs, outputs, BLANK, BLANK if bias else False)


class Table(nn.Embedding):
    """An embedding whose padding row gets no gradient but, as in PyTorch, keeps its values."""

    def __init__(self, rows: int, width: int, padding_id: int | None = None) -> None:
        super().__init__(rows, width, weight_attr=BLANK)
        self.padding_id = padding_id

    def forward(self, x: Any) -> Tensor:
        vectors = super().forward(x)
        if self.padding_id is None:
            return vectors
        return dpt.where(dpt.unsqueeze(x, -1) == self.padding_id, vectors.detach(), vectors)


def token_ids(input_ids: Any, most: int | None = None) -> Tensor:
    ids = input_ids if dpt.is_tensor(input_ids) else dpt.to_tensor(input_ids)
    if ids.ndim != 2:
        raise ValueError(f"input_ids must be [batch, length], not of shape {ids.shape}.")
    if most is not None and _is_known(ids.shape[1]) and ids.shape[1] > most:
        raise ValueError(
            f"input_ids has {ids.shape[1]} tokens a row, but this model has {most} positions. "
            "Have the tokenizer truncate the texts."
        )
    return ids


def token_mask(attention_mask: Any, ids: Tensor) -> Tensor | None:
    """Booleans, [batch, length], from a tokenizer's ones and zeros."""
    if attention_mask is None:
        return None
    mask = dpt.not_equal(attention_mask, 0)
    sizes = zip(mask.shape, ids.shape, strict=False)
    if mask.ndim != 2 or any(a != b for a, b in sizes if _is_known(a) and _is_known(b)):
        raise ValueError(f"attention_mask has shape {mask.shape}, but input_ids has {ids.shape}.")
    return mask


def _is_known(size: Any) -> bool:
    """A size that an exported model or a static program leaves free is not."""
    return isinstance(size, int) and size >= 0


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [..., features] to [..., heads, width]."""
    return x.reshape([*[0] * (x.ndim - 1), heads, x.shape[-1] // heads])


class SelfAttention(nn.Layer):
    """The attention of an encoder, in which each position sees all others."""

    def __init__(self, width: int, heads: int, dropout: float, bias: bool = True) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query, self.key, self.value = (linear(width, width, bias) for _ in range(3))
        self.output = linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (split_heads(f(x), self.heads) for f in (self.query, self.key, self.value))
        heads = F.scaled_dot_product_attention(q, k, v, mask, self.dropout, training=self.training)
        return self.output(heads.flatten(-2))


class FeedForward(nn.Layer):
    """Two linear layers with an activation between them."""

    def __init__(self, width: int, inner: int, activation: str) -> None:
        super().__init__()
        self.up, self.down = linear(width, inner), linear(inner, width)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ACTIVATIONS[self.activation](self.up(x)))
