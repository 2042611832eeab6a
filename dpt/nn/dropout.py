"""Dropout. The mask belongs to the whole batch, and each worker draws its own rows of it."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from dpt.ir.dims import may_equal, product
from dpt.ir.op import DType
from dpt.nn.images import Layout
from dpt.nn.layer import Layer
from dpt.nn.phases import while_training
from dpt.ops.axes import refuse_flag, some_axes
from dpt.ops.casting import as_float, convert, detach, widened
from dpt.ops.checks import forbid
from dpt.ops.creation import ones_like, to_tensor
from dpt.ops.dropping import drop
from dpt.ops.padding import former_places
from dpt.ops.random import next_keys, rand, rand_rows
from dpt.ops.shapes import reshape_exactly
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike

_MODES = ("upscale_in_train", "downscale_in_infer")
_LEAST_SELU = -1.7580993408473766
_BAD_P = "dropout: p must be between 0 and 1, but is {}."


def dropout(
    x: TensorLike,
    p: float | Tensor = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    mode: str = "upscale_in_train",
) -> Tensor:
    """`x` with each element zeroed at random. The mask is the same at any worker count.

    Args:
        x: Of any shape.
        p: The chance that an element is zeroed: a number or a tensor.
        axis: The axes along which the mask varies. By default, all.
        training: If False, nothing is zeroed.
        mode: "upscale_in_train" divides what is kept by 1 - p. "downscale_in_infer" multiplies by 1
            - p when not `training`.

    Example:
        >>> sorted(set(F.dropout(dpt.ones([100]), 0.5).tolist()))
        [0.0, 2.0]
    """
    p = as_tensor(p) if isinstance(p, np.ndarray) else p
    _check(p, mode)
    values, upscales = as_float(x), mode == "upscale_in_train"
    if isinstance(p, Tensor) or p:
        refuse_flag(axis, "training")
    axes = some_axes(axis, values.ndim)
    if isinstance(p, Tensor):
        p = detach(as_float(p))
        if p.dims != (1,) or not values.ndim:  # otherwise the program shows the user's variable
            p = reshape_exactly(p, ())

    def check_p() -> None:
        """Where p is used, so that a model that only infers needs it only if it scales by it."""
        if isinstance(p, Tensor):
            forbid(~((p >= 0) & (p <= 1)), p, _BAD_P, values.dtype)

    def scaled(factor: float | Tensor) -> Tensor:
        is_firm = isinstance(factor, Tensor) and factor._strength
        return values * (convert(factor, values.dtype) if is_firm else factor)  # type: ignore[arg-type]

    def infer() -> Tensor:
        if not (upscales and training):
            check_p()
        return values if upscales else scaled(1 - p)

    def train() -> Tensor:
        if not isinstance(p, Tensor) and p == 0:
            rand([])  # a traced p of 0 draws, and later masks must not depend on tracing
            return values
        check_p()
        shape = [dim if a in axes else 1 for a, dim in enumerate(values.dims)]
        if 0 in axes and (places := former_places(values)):
            noise = rand_rows(tuple(shape), places.indices)
        else:
            noise = rand(shape, dtypes.float32)
        return drop(scaled(_upscaling(p)) if upscales else values, noise, p)

    return while_training(train, infer) if training else infer()


def next_draw(p: float | Tensor, dtype: DType) -> list[Tensor]:
    """For an op that drops as `dropout` would: the key, limit and scale. Empty for p = 0."""
    p = as_tensor(p) if isinstance(p, np.ndarray) else p
    _check(p, _MODES[0])
    (key,) = next_keys()
    if isinstance(p, Tensor):
        p = reshape_exactly(detach(as_float(p)), ())
        forbid(~((p >= 0) & (p <= 1)), p, _BAD_P, dtype)
    elif p == 0:
        return []
    return [key, to_tensor(p, dtypes.float32), to_tensor(_upscaling(p), dtype)]


def _upscaling(p: float | Tensor) -> float | Tensor:
    """At p = 1 nothing is kept, and the factor only has to be finite."""
    return 1 / (1 - p + (p == 1))


def _check(p: float | Tensor, mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"dropout: mode must be one of {_MODES}, not {mode!r}.")
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise ValueError(_BAD_P.format(p))
    if isinstance(p, Tensor) and not may_equal(product(p.dims), 1):
        raise ValueError(f"dropout: p must be one number, but has shape {p.shape}.")


class Dropout(Layer):
    """Zeroes elements at random with the chance `p`, until `eval()` is called.

    Its arguments are those of `functional.dropout`.

    Example:
        >>> nn.Dropout(0.5).eval()(dpt.ones([3])).tolist()
        [1.0, 1.0, 1.0]
    """

    def __init__(
        self,
        p: float | Tensor = 0.5,
        axis: int | Sequence[int] | None = None,
        mode: str = "upscale_in_train",
    ) -> None:
        super().__init__()
        _check(p, mode)
        self.p, self.axis, self.mode = p, axis, mode

    def forward(self, input: TensorLike) -> Tensor:
        return dropout(input, self.p, self.axis, self.training, self.mode)

    def extra_repr(self) -> str:
        return f"p={self.p}, axis={self.axis}, mode={self.mode}"


def dropout2d(
    x: TensorLike, p: float | Tensor = 0.5, training: bool = True, data_format: str = "NCHW"
) -> Tensor:
    """Zeroes each channel of each image, [N, C, H, W], with probability `p`. See `dropout`."""
    return _drop_channels(Layout("dropout2d", 2, data_format), x, p, training)


def dropout3d(
    x: TensorLike, p: float | Tensor = 0.5, training: bool = True, data_format: str = "NCDHW"
) -> Tensor:
    """Zeroes each channel of each volume, [N, C, D, H, W], with probability `p`. See `dropout`."""
    return _drop_channels(Layout("dropout3d", 3, data_format), x, p, training)


def _drop_channels(layout: Layout, x: TensorLike, p: float | Tensor, training: bool) -> Tensor:
    layout.check(x := as_tensor(x))
    return dropout(x, p, [0, -1 if layout.is_channels_last else 1], training)


class _ChannelDropout(Layer):
    _axes: ClassVar[int]

    def __init__(self, p: float | Tensor = 0.5, data_format: str | None = None) -> None:
        super().__init__()
        _check(p, _MODES[0])
        self.p, self.data_format = p, data_format or ("NCHW" if self._axes == 2 else "NCDHW")

    def forward(self, input: TensorLike) -> Tensor:
        layout = Layout(type(self).__name__, self._axes, self.data_format)
        return _drop_channels(layout, input, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}, data_format={self.data_format}"


class Dropout2D(_ChannelDropout):
    """While training, zeroes each channel of each image, [N, C, H, W], with probability `p`.

    Example:
        >>> y = nn.Dropout2D(0.5)(dpt.ones([8, 16, 4, 4]))
        >>> sorted(set(y.mean([2, 3]).flatten().tolist()))
        [0.0, 2.0]
    """

    _axes = 2


class Dropout3D(_ChannelDropout):
    """While training, zeroes each channel of each volume, [N, C, D, H, W], with probability `p`.

    Example:
        >>> y = nn.Dropout3D(0.5)(dpt.ones([8, 16, 2, 4, 4]))
        >>> sorted(set(y.mean([2, 3, 4]).flatten().tolist()))
        [0.0, 2.0]
    """

    _axes = 3


def alpha_dropout(x: TensorLike, p: float | Tensor = 0.5, training: bool = True) -> Tensor:
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1.

    Each element takes SELU's least value with probability `p`, and all are then scaled and shifted.
    """
    values, p = as_float(x), as_tensor(p) if isinstance(p, np.ndarray) else p
    wide = widened(values)
    kept = dropout(ones_like(wide), p, training=training)  # 0, or 1 / (1 - p)

    def train() -> Tensor:
        rate = reshape_exactly(detach(convert(p, wide.dtype)), ()) if isinstance(p, Tensor) else p
        factor = ((1 - rate) / (1 + rate * _LEAST_SELU**2)) ** 0.5
        return convert(factor * (kept * wide + (1 - kept) * _LEAST_SELU), values.dtype)

    return while_training(train, lambda: values) if training else values


class AlphaDropout(Layer):
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1 while training.

    Example:
        >>> y = nn.AlphaDropout(0.2)(dpt.randn([100_000]))
        >>> round(abs(y.mean().item()), 1), round(y.std().item(), 1)
        (0.0, 1.0)
    """

    def __init__(self, p: float | Tensor = 0.5) -> None:
        super().__init__()
        _check(p, _MODES[0])
        self.p = p

    def forward(self, input: TensorLike) -> Tensor:
        return alpha_dropout(input, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"
