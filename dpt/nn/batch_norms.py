"""Paddle's two batch norm layers for inputs of any rank."""

from typing import TypeVar

from numpy.typing import DTypeLike

from dpt.nn.initializer import Constant
from dpt.nn.layer import Layer
from dpt.nn.normalization import BatchNorm1D, BatchNorm2D, BatchNorm3D, BatchNormBase, batch_norm
from dpt.nn.parameters import ParamAttr, ParamAttrLike
from dpt.nn.transformer import activation_named
from dpt.tensor import dtypes
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Parameter, Tensor, TensorLike

L = TypeVar("L", bound=Layer)


class SyncBatchNorm(BatchNormBase):
    """Batch normalization over all workers' samples, for inputs of [N, C, ...] with up to 5 axes.

    Every batch norm in dpt sees the whole batch, so this is `BatchNorm2D` for any rank, with its
    `weight` and `bias`.

    Example:
        >>> model = nn.Sequential(nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8))
        >>> type(nn.SyncBatchNorm.convert_sync_batchnorm(model)[1]).__name__
        'SyncBatchNorm'
    """

    _formats = ("NCHW", "NHWC", "NC", "NCL", "NLC", "NCDHW", "NDHWC")

    @classmethod
    def convert_sync_batchnorm(cls, layer: L) -> L:
        """Makes each `BatchNorm1D`, `2D` and `3D` in `layer` one of these, and returns `layer`.

        They change in place, and keep their parameters, statistics, hooks and results.
        """
        for part in layer.sublayers(include_self=True):
            if type(part) in (BatchNorm1D, BatchNorm2D, BatchNorm3D):
                part.__class__ = cls
        return layer


class BatchNorm(Layer):
    """Batch normalization of inputs of [N, C, ...], with Paddle's older arguments.

    It has the parameters of `BatchNorm2D`, and like it trains with the whole batch's statistics.

    Args:
        num_channels: C.
        act: The name of a function of `nn.functional` to apply to the result, such as "relu".
        is_test: Whether a static program uses it as after `eval()`. As in Paddle, eager code and
            steps go by `train()` and `eval()` alone.
        momentum: The running statistics move toward the batch's by 1 - `momentum`.
        epsilon: Added to the variance.
        param_attr: A `ParamAttr` or an initializer for the weight, or False for none.
        bias_attr: The same for the bias.
        dtype: The type of its parameters. For a 16-bit type they are float32.
        data_layout: "NCHW" if the channels come second, and "NHWC" if they come last.
        moving_mean_name: The name of the parameter `_mean`.
        moving_variance_name: The name of the parameter `_variance`.
        use_global_stats: Whether to use the running statistics even in training.
        trainable_statistics: Whether to use the batch's even after `eval()`.

    Example:
        >>> nn.BatchNorm(1, act="relu")(dpt.to_tensor([[8.0], [12.0]])).numpy().round(3).tolist()
        [[0.0], [1.0]]
    """

    weight: Parameter | None
    bias: Parameter | None

    def __init__(
        self,
        num_channels: int,
        act: str | None = None,
        is_test: bool = False,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        dtype: DTypeLike = "float32",
        data_layout: str = "NCHW",
        *,
        moving_mean_name: str | None = None,
        moving_variance_name: str | None = None,
        use_global_stats: bool = False,
        trainable_statistics: bool = False,
    ) -> None:
        is_double = dtypes.as_dtype(dtype) == dtypes.float64
        super().__init__(dtype=dtypes.float64 if is_double else dtypes.float32)
        self.activation = None if act is None else activation_named(act)
        self.is_test, self.momentum, self.epsilon = is_test, momentum, epsilon
        self.data_layout, self.use_global_stats = data_layout, use_global_stats
        self.trainable_statistics = trainable_statistics
        self.weight = self.bias = None
        if param_attr is not False:
            self.weight = self.create_parameter(
                [num_channels], param_attr, None, False, Constant(1)
            )
        if bias_attr is not False:
            self.bias = self.create_parameter([num_channels], bias_attr, is_bias=True)
        self._mean, self._variance = (
            self.create_parameter([num_channels], ParamAttr(name, Constant(x), trainable=False))
            for x, name in enumerate([moving_mean_name, moving_variance_name])
        )

    def forward(self, input: TensorLike) -> Tensor:
        is_static = mode.recorder is not None and not mode.recorder.is_step
        by_running = self.use_global_stats or (False if self.trainable_statistics else None)
        y = batch_norm(
            input,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            self.training and not (self.is_test and is_static),
            self.momentum,
            self.epsilon,
            self.data_layout,
            by_running,
        )
        return self.activation(y) if self.activation else y

    def extra_repr(self) -> str:
        return f"num_channels={self._mean.size}, momentum={self.momentum}, epsilon={self.epsilon}"
