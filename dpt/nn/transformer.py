"""A transformer's encoder. With a causal mask it is also the body of a GPT."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from dpt.nn import functional
from dpt.nn.attention import MultiHeadAttention
from dpt.nn.containers import LayerList
from dpt.nn.dense import Linear
from dpt.nn.dropout import Dropout
from dpt.nn.layer import Layer
from dpt.nn.layer_norms import LayerNorm
from dpt.nn.parameters import ParamAttrLike
from dpt.nn.shared_attrs import one_each, renamed
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import TensorLike

Cache = MultiHeadAttention.Cache


class TransformerEncoderLayer(Layer):
    """Self-attention and then two linear layers, each with a residual and a layer norm.

    Args:
        d_model: The number of features of the input and the output.
        nhead: The number of heads, which divides `d_model`.
        dim_feedforward: The width between the two linear layers.
        dropout: The share that is dropped before each residual is added.
        activation: The name of a function of `nn.functional`.
        attn_dropout: For the attention weights; by default `dropout`.
        act_dropout: For the activation's output; by default `dropout`.
        normalize_before: Whether each norm comes before its block, and not after the residual.
        weight_attr: One for all, or a pair: for the attention, and for the linear layers.
        bias_attr: Likewise. False leaves those biases out.
        layer_norm_eps: The norms' epsilon.

    Example:
        >>> nn.TransformerEncoderLayer(8, 2, 16)(dpt.randn([4, 5, 8])).shape
        [4, 5, 8]
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout: float = 0.1,
        activation: str = "relu",
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        normalize_before: bool = False,
        weight_attr: ParamAttrLike | Sequence[ParamAttrLike] = None,
        bias_attr: ParamAttrLike | Sequence[ParamAttrLike] = None,
        layer_norm_eps: float = 1e-5,
    ) -> None:
        config = config_of(locals())
        self.activation = activation_named(activation)
        super().__init__()
        self._config, self.normalize_before = config, normalize_before
        weights, biases = one_each(weight_attr, 2), one_each(bias_attr, 2)
        inner, outer = zip(one_each(weights[1], 2), one_each(biases[1], 2), strict=True)
        self.self_attn = MultiHeadAttention(
            d_model,
            nhead,
            dropout if attn_dropout is None else attn_dropout,
            weight_attr=weights[0],
            bias_attr=biases[0],
        )
        self.linear1 = Linear(d_model, dim_feedforward, *inner)
        self.dropout = Dropout(dropout if act_dropout is None else act_dropout)
        self.linear2 = Linear(dim_feedforward, d_model, *outer)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)

    def forward(
        self, src: TensorLike, src_mask: TensorLike | None = None, cache: Cache | None = None
    ) -> Any:
        """The result, and with a `cache` also the extended one."""
        x, before = as_tensor(src), self.normalize_before
        attended = self.self_attn(self.norm1(x) if before else x, attn_mask=src_mask, cache=cache)
        if cache is not None:
            attended, cache = attended
        x = x + self.dropout1(attended)
        x = x if before else self.norm1(x)
        hidden = self.activation(self.linear1(self.norm2(x) if before else x))
        x = x + self.dropout2(self.linear2(self.dropout(hidden)))
        x = x if before else self.norm2(x)
        return x if cache is None else (x, cache)

    def gen_cache(self, src: TensorLike) -> Any:
        """An empty cache for a batch of the size of `src`."""
        return self.self_attn.gen_cache(src)


class TransformerEncoder(Layer):
    """A stack of encoder layers.

    Args:
        encoder_layer: The first layer. The others are built like it, with weights of their own.
        num_layers: How many there are in all.
        norm: A layer to apply to the last one's output.

    Example:
        >>> encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2)
        >>> encoder(dpt.randn([4, 5, 8]), dpt.tril(dpt.ones([5, 5], "bool"))).shape
        [4, 5, 8]
    """

    def __init__(
        self, encoder_layer: TransformerEncoderLayer, num_layers: int, norm: Layer | None = None
    ) -> None:
        super().__init__()
        self.layers = stacked(encoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: TensorLike,
        src_mask: TensorLike | None = None,
        cache: Sequence[Cache] | None = None,
    ) -> Any:
        """The result, and with a `cache` for each layer also the extended ones."""
        x, caches = src, []
        for number, layer in enumerate(self.layers):
            if cache is None:
                x = layer(x, src_mask=src_mask)
            else:
                x, extended = layer(x, src_mask=src_mask, cache=cache[number])
                caches.append(extended)
        x = x if self.norm is None else self.norm(x)
        return x if cache is None else (x, caches)

    def gen_cache(self, src: TensorLike) -> list[Cache]:
        """An empty cache for each layer."""
        return [cast(TransformerEncoderLayer, layer).gen_cache(src) for layer in self.layers]


def config_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What builds a layer like this one. A subclass need not take `layer_norm_eps`."""
    config = {name: x for name, x in arguments.items() if name not in ("self", "__class__")}
    if config["layer_norm_eps"] == 1e-5:
        del config["layer_norm_eps"]
    return config


def activation_named(name: str) -> Callable[..., Any]:
    if name not in functional.__all__:
        raise ValueError(
            f"activation must name a function of nn.functional, such as 'relu' or 'gelu', "
            f"not {name!r}."
        )
    return getattr(functional, name)


def stacked(first: Any, count: int) -> LayerList:
    """`first`, and more layers built like it with weights of their own."""
    if count < 1:
        raise ValueError(f"num_layers must be at least 1, not {count}.")
    config, layers = first._config, [first]
    attrs = {name: config[name] for name in ("weight_attr", "bias_attr")}
    for number in range(1, count):
        own = {name: renamed(attr, f"layer{number}") for name, attr in attrs.items()}
        layers.append(type(first)(**config | own))
    return LayerList(layers)
