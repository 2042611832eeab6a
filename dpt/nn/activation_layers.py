"""The shrinking and gating activations as layers."""

from dpt.nn.layer import Layer
from dpt.nn.stateless import FunctionLayer
from dpt.ops import activations, gating, shrinking
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


class CELU(FunctionLayer, function=shrinking.celu):
    """A layer that gives `x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere.

    Example:
        >>> nn.CELU(2.0)([-99.0, 3.0]).tolist()
        [-2.0, 3.0]
    """


class Hardshrink(FunctionLayer, function=shrinking.hardshrink):
    """A layer that zeroes the elements whose size is at most `threshold`.

    Example:
        >>> nn.Hardshrink()([-1.0, 0.25]).tolist()
        [-1.0, 0.0]
    """


class Softshrink(FunctionLayer, function=shrinking.softshrink):
    """A layer that moves each element toward zero by `threshold`, but not past it.

    Example:
        >>> nn.Softshrink()([-2.0, 0.25]).tolist()
        [-1.5, 0.0]
    """


class Tanhshrink(FunctionLayer, function=shrinking.tanhshrink):
    """A layer that gives `x - tanh(x)`.

    Example:
        >>> nn.Tanhshrink()([0.0, 99.0]).tolist()
        [0.0, 98.0]
    """


class ThresholdedReLU(FunctionLayer, function=shrinking.thresholded_relu):
    """A layer that gives `x` where it is above `threshold`, and zero elsewhere.

    Example:
        >>> nn.ThresholdedReLU()([0.5, 2.0]).tolist()
        [0.0, 2.0]
    """


class GLU(FunctionLayer, function=gating.glu):
    """The gated linear unit: the first half along `axis`, times the sigmoid of the second.

    Example:
        >>> nn.GLU()([6.0, 0.0]).tolist()
        [3.0]
    """


class Maxout(Layer):
    """A layer that gives the largest of each run of neighbouring channels.

    Args:
        groups: The length of a run, by which the number of channels is divided.
        axis: That of the channels.

    Example:
        >>> nn.Maxout(2)([[1.0, 2.0, 4.0, 3.0]]).tolist()
        [[2.0, 4.0]]
    """

    def __init__(self, groups: int, axis: int = 1) -> None:
        super().__init__()
        self.groups, self.axis = groups, axis

    def forward(self, x: TensorLike) -> Tensor:
        return gating.maxout(x, self.groups, self.axis)

    def extra_repr(self) -> str:
        return f"groups={self.groups}, axis={self.axis}"


class Softmax2D(Layer):
    """The softmax over the channels of `[batch, channels, height, width]`, or of one image.

    Example:
        >>> nn.Softmax2D()(dpt.ones([2, 1, 1])).tolist()
        [[[0.5]], [[0.5]]]
    """

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: TensorLike) -> Tensor:
        if (images := as_tensor(x)).ndim not in (3, 4):
            raise ValueError(f"Softmax2D takes 3 or 4 axes, but the shape is {images.shape}.")
        return activations.softmax(images, -3)
