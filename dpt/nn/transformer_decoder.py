"""A transformer's decoder, and the model that joins it to an encoder."""

import math
from collections.abc import Sequence
from typing import Any, cast

from dpt.nn.attention import MultiHeadAttention
from dpt.nn.dense import Linear
from dpt.nn.dropout import Dropout
from dpt.nn.layer import Layer
from dpt.nn.layer_norms import LayerNorm
from dpt.nn.parameters import ParamAttrLike
from dpt.nn.shared_attrs import one_each, renamed
from dpt.nn.transformer import (
    TransformerEncoder,
    TransformerEncoderLayer,
    activation_named,
    config_of,
    stacked,
)
from dpt.ops.creation import full
from dpt.ops.selection import triu
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike

Caches = tuple[MultiHeadAttention.Cache, MultiHeadAttention.StaticCache]
Attrs = ParamAttrLike | Sequence[ParamAttrLike]


class TransformerDecoderLayer(Layer):
    """Self-attention, attention to an encoder's output, and then two linear layers.

    Each of the three has a residual and a layer norm.

    Args:
        d_model: The number of features of the input, the memory and the output.
        nhead: The number of heads, which divides `d_model`.
        dim_feedforward: The width between the two linear layers.
        dropout: The share that is dropped before each residual is added.
        activation: The name of a function of `nn.functional`.
        attn_dropout: For the attention weights; by default `dropout`.
        act_dropout: For the activation's output; by default `dropout`.
        normalize_before: Whether each norm comes before its block, and not after the residual.
        weight_attr: One for all, or a list of three: for the self-attention, the attention to the
            memory, and the linear layers.
        bias_attr: Likewise. False leaves those biases out.
        layer_norm_eps: The norms' epsilon.

    Example:
        >>> layer = nn.TransformerDecoderLayer(8, 2, 16)
        >>> layer(dpt.randn([4, 3, 8]), memory=dpt.randn([4, 5, 8])).shape
        [4, 3, 8]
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
        weight_attr: Attrs = None,
        bias_attr: Attrs = None,
        layer_norm_eps: float = 1e-5,
    ) -> None:
        config = config_of(locals())
        self.activation = activation_named(activation)
        super().__init__()
        self._config, self.normalize_before = config, normalize_before
        weights, biases = one_each(weight_attr, 3), one_each(bias_attr, 3)
        inner, outer = zip(one_each(weights[2], 2), one_each(biases[2], 2), strict=True)
        p = dropout if attn_dropout is None else attn_dropout
        self.self_attn, self.cross_attn = (
            MultiHeadAttention(d_model, nhead, p, weight_attr=weights[i], bias_attr=biases[i])
            for i in range(2)
        )
        self.linear1 = Linear(d_model, dim_feedforward, *inner)
        self.dropout = Dropout(dropout if act_dropout is None else act_dropout)
        self.linear2 = Linear(dim_feedforward, d_model, *outer)
        self.norm1, self.norm2, self.norm3 = (LayerNorm(d_model, layer_norm_eps) for _ in range(3))
        self.dropout1, self.dropout2, self.dropout3 = (Dropout(dropout) for _ in range(3))

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: TensorLike | None = None,
        memory_mask: TensorLike | None = None,
        cache: Caches | None = None,
    ) -> Any:
        """Decode `tgt`.

        Args:
            tgt: `[batch, length, d_model]`. With a cache, only the positions that are new.
            memory: `[batch, source length, d_model]`.
            tgt_mask: For the self-attention, as `MultiHeadAttention` takes it.
            memory_mask: For the attention to the memory.
            cache: What `gen_cache` or the last call gave.

        Returns:
            A tensor like `tgt`, and with a `cache` also the extended one.
        """
        x, before = as_tensor(tgt), self.normalize_before
        own, static = cache or (None, None)
        attended = self.self_attn(self.norm1(x) if before else x, attn_mask=tgt_mask, cache=own)
        if own is not None:
            attended, own = attended
        x = x + self.dropout1(attended)
        x = x if before else self.norm1(x)
        query = self.norm2(x) if before else x
        attended = self.cross_attn(query, memory, memory, memory_mask, static)
        x = x + self.dropout2(attended if static is None else attended[0])
        x = x if before else self.norm2(x)
        hidden = self.activation(self.linear1(self.norm3(x) if before else x))
        x = x + self.dropout3(self.linear2(self.dropout(hidden)))
        x = x if before else self.norm3(x)
        return x if cache is None else (x, (own, static))

    def gen_cache(self, memory: TensorLike) -> Caches:
        """An empty cache for the self-attention, and the memory's keys and values."""
        static = self.cross_attn.gen_cache(memory, memory, MultiHeadAttention.StaticCache)
        return cast(Caches, (self.self_attn.gen_cache(memory), static))


class TransformerDecoder(Layer):
    """A stack of decoder layers.

    Args:
        decoder_layer: The first layer. The others are built like it, with weights of their own.
        num_layers: How many there are in all.
        norm: A layer to apply to the last one's output.

    Example:
        >>> decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 2)
        >>> memory = dpt.randn([4, 5, 8])
        >>> token, cache = decoder(dpt.randn([4, 1, 8]), memory, cache=decoder.gen_cache(memory))
        >>> token.shape
        [4, 1, 8]
    """

    def __init__(
        self, decoder_layer: TransformerDecoderLayer, num_layers: int, norm: Layer | None = None
    ) -> None:
        super().__init__()
        self.layers = stacked(decoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: TensorLike | None = None,
        memory_mask: TensorLike | None = None,
        cache: Sequence[Caches] | None = None,
    ) -> Any:
        """As `TransformerDecoderLayer.forward`, but `cache` has an entry for each layer."""
        x, caches = tgt, []
        for number, layer in enumerate(self.layers):
            if cache is None:
                x = layer(x, memory, tgt_mask=tgt_mask, memory_mask=memory_mask)
            else:
                x, extended = layer(
                    x, memory, tgt_mask=tgt_mask, memory_mask=memory_mask, cache=cache[number]
                )
                caches.append(extended)
        x = x if self.norm is None else self.norm(x)
        return x if cache is None else (x, caches)

    def gen_cache(self, memory: TensorLike, do_zip: bool = False) -> list[Any]:
        """Each layer's pair of caches; with `do_zip`, all first ones and then all second ones."""
        caches = [cast(TransformerDecoderLayer, layer).gen_cache(memory) for layer in self.layers]
        return list(zip(*caches, strict=True)) if do_zip else caches


class Transformer(Layer):
    """An encoder and a decoder, each ending in a layer norm. It has no embeddings.

    Args:
        d_model: The number of features of the inputs and the output.
        nhead: The number of heads, which divides `d_model`.
        num_encoder_layers: The depth of the encoder.
        num_decoder_layers: The depth of the decoder.
        dim_feedforward: As in `TransformerDecoderLayer`, like the next five.
        dropout: The share that is dropped before each residual is added.
        activation: The name of a function of `nn.functional`.
        attn_dropout: For the attention weights; by default `dropout`.
        act_dropout: For the activation's output; by default `dropout`.
        normalize_before: Whether each norm comes before its block.
        weight_attr: One for all; a list of two, for attention and for the linear layers; or of
            three, whose second is for the decoder's attention to the memory.
        bias_attr: Likewise. False leaves those biases out.
        custom_encoder: A layer to take the encoder's place.
        custom_decoder: A layer to take the decoder's place.
        layer_norm_eps: The norms' epsilon.

    Example:
        >>> model = nn.Transformer(8, 2, 1, 1, 16)
        >>> mask = model.generate_square_subsequent_mask(3)
        >>> model(dpt.randn([4, 5, 8]), dpt.randn([4, 3, 8]), tgt_mask=mask).shape
        [4, 3, 8]
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str = "relu",
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        normalize_before: bool = False,
        weight_attr: Attrs = None,
        bias_attr: Attrs = None,
        custom_encoder: Layer | None = None,
        custom_decoder: Layer | None = None,
        layer_norm_eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.d_model, self.nhead = d_model, nhead
        sizes = d_model, nhead, dim_feedforward
        options = (*sizes, dropout, activation, attn_dropout, act_dropout, normalize_before)
        (encoder_weights, decoder_weights) = _shared_out(weight_attr)
        (encoder_biases, decoder_biases) = _shared_out(bias_attr)
        if custom_encoder is None:
            encoding = TransformerEncoderLayer(
                *options, encoder_weights, encoder_biases, layer_norm_eps
            )
            norm = LayerNorm(d_model, layer_norm_eps)
            custom_encoder = TransformerEncoder(encoding, num_encoder_layers, norm)
        if custom_decoder is None:
            decoding = TransformerDecoderLayer(
                *options, decoder_weights, decoder_biases, layer_norm_eps
            )
            norm = LayerNorm(d_model, layer_norm_eps)
            custom_decoder = TransformerDecoder(decoding, num_decoder_layers, norm)
        self.encoder, self.decoder = custom_encoder, custom_decoder

    def forward(
        self,
        src: TensorLike,
        tgt: TensorLike,
        src_mask: TensorLike | None = None,
        tgt_mask: TensorLike | None = None,
        memory_mask: TensorLike | None = None,
    ) -> Tensor:
        """Encode `src`, and decode `tgt` with that as the memory.

        Args:
            src: `[batch, source length, d_model]`.
            tgt: `[batch, target length, d_model]`, which is also the result's shape.
            src_mask: For the encoder's attention, as `MultiHeadAttention` takes it.
            tgt_mask: For the decoder's self-attention.
            memory_mask: For the decoder's attention to the source.
        """
        memory = self.encoder(src, src_mask=src_mask)
        return self.decoder(tgt, memory, tgt_mask=tgt_mask, memory_mask=memory_mask)

    def generate_square_subsequent_mask(self, length: int) -> Tensor:
        """A `[length, length]` mask that hides later positions: -inf above the diagonal, else 0."""
        return triu(full([length, length], -math.inf), 1)


def _shared_out(attr: Attrs) -> tuple[list[ParamAttrLike], list[ParamAttrLike]]:
    """For the two parts of an encoder layer, and for the three of a decoder layer."""
    given = list(attr) if isinstance(attr, list | tuple) else [attr]
    if not 1 <= len(given) <= 3:
        raise ValueError(f"Give one attr, or a list of up to 3; this list has {len(given)}.")
    first, cross, last = given[0], given[1 if len(given) == 3 else 0], given[-1]
    return (
        [renamed(x, f"encoder{i}") for i, x in enumerate((first, last))],
        [renamed(x, f"decoder{i}") for i, x in enumerate((first, cross, last))],
    )
