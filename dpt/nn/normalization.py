"""Normalization over the batch, over groups of channels, and to unit length."""

from collections.abc import Callable
from typing import ClassVar

from dpt.ir.dims import product
from dpt.nn.affine import Affine, affine, check_vectors, narrowed
from dpt.nn.batch_moments import fixed_moments, group_moments, has_images, scale_and_shift
from dpt.nn.initializer import Constant
from dpt.nn.parameters import ParamAttr, ParamAttrLike
from dpt.nn.phases import while_training
from dpt.ops.arithmetic import maximum
from dpt.ops.casting import as_float, convert, detach, widened
from dpt.ops.creation import size_of
from dpt.ops.distances import wide_norm
from dpt.ops.functions import rsqrt
from dpt.ops.logic import where
from dpt.ops.moments import center, mean_square, wide_mean
from dpt.ops.shapes import broadcast_to, reshape_exactly
from dpt.tensor.dispatch import as_tensor, overwrite
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike

_CHANNELS_FIRST, _CHANNELS_LAST = ("NC", "NCL", "NCHW", "NCDHW"), ("NLC", "NHWC", "NDHWC")


def batch_norm(
    x: TensorLike,
    running_mean: Tensor,
    running_var: Tensor,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
) -> Tensor:
    """`x` with each channel standardized, then scaled and shifted.

    A batch with one value a channel has no statistics, and passes through unchanged.

    Args:
        x: [batch, channels, ...].
        running_mean: [channels]. Training moves it by 1 - `momentum` toward the batch's mean.
        running_var: The same for the biased variance.
        weight: [channels].
        bias: [channels].
        training: Whether to use the whole batch's statistics, and not the running ones.
        momentum: The share of the running statistics that stays: 1 minus PyTorch's.
        epsilon: Added to the variance.
        data_format: Where the channels are, as in "NCHW" or "NHWC".
        use_global_stats: True or False, to use the running statistics or not in any mode.

    Example:
        >>> mean, variance = dpt.zeros([1]), dpt.ones([1])
        >>> x = dpt.to_tensor([[8.0], [12.0]])
        >>> F.batch_norm(x, mean, variance, training=True).numpy().round(3)
        array([[-1.],
               [ 1.]], dtype=float32)
    """
    values = as_float(x)
    wide, channel = widened(values), channel_axis("batch_norm", values, data_format)
    if values.ndim < 2 or [values.shape[channel]] != list(running_mean.shape):
        raise ValueError(
            f"batch_norm: an input of shape {values.shape} and format {data_format!r} does not "
            f"have the {running_mean.size} channels of the running statistics."
        )
    vectors = {"running_var": running_var, "weight": weight, "bias": bias}
    check_vectors("batch_norm", values, running_mean.size, **vectors)
    axes = [a for a in range(values.ndim) if a != channel]
    shape = [values.shape[channel]] + [1] * (values.ndim - 1 - channel)

    def by_running_statistics() -> Tensor:
        mean, variance = (detach(s).reshape(shape) for s in (running_mean, running_var))
        return affine((wide - mean) * rsqrt(variance + epsilon), weight, bias, shape)

    def by_batch(tracked: bool = True) -> Tensor:
        is_enough = size_of(product(values.dims[a] for a in axes)) > 1
        if is_enough is False:
            return wide

        def unless_too_few(result: Tensor, otherwise: Tensor) -> Tensor:
            return result if is_enough is True else where(is_enough, result, otherwise)

        centered, mean, variance = fixed_moments(wide, axes)
        with no_grad():
            for running, now in [(running_mean, mean), (running_var, variance)] if tracked else ():
                moved = momentum * running + (1 - momentum) * now.flatten()
                moved = unless_too_few(moved, running)
                overwrite(running, convert(moved, running.dtype))
        scale, shift = scale_and_shift(centered, variance + epsilon, weight, bias, shape)
        return unless_too_few(centered * scale + shift, wide)

    if use_global_stats is None and training:
        result = while_training(by_batch, by_running_statistics)
    elif use_global_stats is None or use_global_stats:
        result = by_running_statistics()
    else:
        result = while_training(by_batch, lambda: by_batch(tracked=False))
    return narrowed(result, values)


def group_norm(
    x: TensorLike,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """`x` with each sample's groups of neighbouring channels standardized.

    Args:
        x: [batch, channels, ...].
        num_groups: How many groups there are. It must divide the channels.
        epsilon: Added to the variance.
        weight: A factor for each channel.
        bias: A term for each channel.
        data_format: Where the channels are, as in "NCHW" or "NHWC".
    """
    values = as_float(x)
    wide, channel = widened(values), channel_axis("group_norm", values, data_format)
    if values.ndim < 2 or num_groups < 1 or values.shape[channel] % num_groups:
        raise ValueError(
            f"group_norm: an input of shape {values.shape} and format {data_format!r} has no "
            f"channels that form {num_groups} equal groups."
        )
    channels = values.shape[channel]
    check_vectors("group_norm", values, channels, weight=weight, bias=bias)
    pixels = [a for a in range(1, values.ndim) if a != channel]
    shape = [channels] + [1] * (values.ndim - 1 - channel)
    if has_images(wide, pixels):
        centered, variance = group_moments(wide, channel, num_groups)
        scale, shift = scale_and_shift(centered, variance + epsilon, weight, bias, shape)
        return narrowed(centered * scale + shift, values)
    grouped = values.dims[0], num_groups, channels // num_groups

    def by_group(mean_of: Callable[[Tensor, list[int]], Tensor], x: Tensor) -> Tensor:
        """By way of each channel's mean, so that the images need not be rearranged."""
        means = mean_of(x, pixels) if pixels else mean_of(x.unsqueeze(2), [2]).squeeze(2)
        shared = reshape_exactly(means, grouped).mean(2, keepdim=True)
        return reshape_exactly(broadcast_to(shared, grouped), means.dims)

    centered, _ = center(wide, lambda x: by_group(wide_mean, x))
    standard = centered * convert(rsqrt(by_group(mean_square, centered) + epsilon), wide.dtype)
    return narrowed(affine(standard, weight, bias, shape), values)


def normalize(x: TensorLike, p: float = 2, axis: int = 1, epsilon: float = 1e-12) -> Tensor:
    """`x` divided by its `p`-norm along `axis`, or by `epsilon` if that is larger.

    Example:
        >>> F.normalize(dpt.to_tensor([[3.0, 4.0]])).numpy().round(3)
        array([[0.6, 0.8]], dtype=float32)
    """
    if not p > 0:
        raise ValueError(f"normalize: p must be positive, but is {p}.")
    values = as_float(x)
    wide = widened(values)
    factor = 1 / maximum(wide_norm(wide, p, axis), epsilon)
    return narrowed(wide * convert(factor, wide.dtype), values)


def channel_axis(name: str, x: Tensor, data_format: str) -> int:
    if data_format not in (formats := _CHANNELS_FIRST + _CHANNELS_LAST):
        raise ValueError(f"{name}: data_format must be one of {formats}, not {data_format!r}.")
    return 1 if data_format in _CHANNELS_FIRST else x.ndim - 1


class BatchNormBase(Affine):
    _formats: ClassVar[tuple[str, ...]]
    """The first is the default."""

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        data_format: str | None = None,
        use_global_stats: bool | None = None,
    ) -> None:
        if (data_format := data_format or self._formats[0]) not in self._formats:
            raise ValueError(f"data_format must be one of {self._formats}, not {data_format!r}.")
        super().__init__(num_features, weight_attr, bias_attr)
        self.momentum, self.epsilon = momentum, epsilon
        self.data_format, self.use_global_stats = data_format, use_global_stats
        self._mean, self._variance = (
            self.create_parameter([num_features], ParamAttr(None, Constant(x), trainable=False))
            for x in (0, 1)
        )

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        if x.ndim not in (ranks := sorted(set(map(len, self._formats)))):
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, ranks))} axes, but the "
                f"input's shape is {x.shape}."
            )
        return batch_norm(
            x,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            self.training,
            self.momentum,
            self.epsilon,
            self.data_format,
            self.use_global_stats,
        )

    def extra_repr(self) -> str:
        return f"num_features={self._mean.size}, momentum={self.momentum}, epsilon={self.epsilon}"


class BatchNorm1D(BatchNormBase):
    """Batch normalization of inputs of shape [batch, channels] or [batch, channels, length].

    It is otherwise like `BatchNorm2D`, with its `weight` and `bias`. `data_format` is "NCL", "NC"
    or "NLC".

    Example:
        >>> nn.BatchNorm1D(1)(dpt.to_tensor([[8.0], [12.0]])).numpy().round(3)
        array([[-1.],
               [ 1.]], dtype=float32)
    """

    _formats = ("NCL", "NC", "NLC")


class BatchNorm2D(BatchNormBase):
    """Batch normalization of images of shape [batch, channels, height, width].

    It trains with the statistics of the whole batch, on any number of workers. After `eval()` it
    uses their running averages, the untrained parameters `_mean` and `_variance`. The other
    arguments are those of `functional.batch_norm`.

    Args:
        num_features: The number of channels.
        weight_attr: A `ParamAttr` or an initializer for the weight, or False for none.
        bias_attr: The same for the bias.
        data_format: "NCHW", the default, or "NHWC".

    Attributes:
        weight: [num_features], starting at 1.
        bias: [num_features], starting at 0.

    Example:
        >>> nn.BatchNorm2D(3)(dpt.ones([8, 3, 4, 4])).shape
        [8, 3, 4, 4]
    """

    _formats = ("NCHW", "NHWC")


class BatchNorm3D(BatchNormBase):
    """Batch normalization of volumes of shape [batch, channels, depth, height, width].

    It is otherwise like `BatchNorm2D`, with its `weight` and `bias`. `data_format` is "NCDHW" or
    "NDHWC".

    Example:
        >>> nn.BatchNorm3D(3)(dpt.ones([8, 3, 2, 4, 4])).shape
        [8, 3, 2, 4, 4]
    """

    _formats = ("NCDHW", "NDHWC")


class GroupNorm(Affine):
    """Standardizes each sample's groups of channels, in inputs of [batch, num_channels, ...].

    `weight_attr` and `bias_attr` are as in `LayerNorm`, and the rest as in `functional.group_norm`.

    Attributes:
        weight: [num_channels], starting at 1.
        bias: [num_channels], starting at 0.

    Example:
        >>> nn.GroupNorm(2, 6)(dpt.ones([8, 6, 4, 4])).shape
        [8, 6, 4, 4]
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        epsilon: float = 1e-5,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        data_format: str = "NCHW",
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels cannot form {num_groups} groups.")
        super().__init__(num_channels, weight_attr, bias_attr)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.epsilon, self.data_format = epsilon, data_format

    def forward(self, input: TensorLike) -> Tensor:
        return group_norm(
            input, self.num_groups, self.epsilon, self.weight, self.bias, self.data_format
        )

    def extra_repr(self) -> str:
        sizes = f"num_groups={self.num_groups}, num_channels={self.num_channels}"
        return f"{sizes}, epsilon={self.epsilon}"
