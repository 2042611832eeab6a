"""Helpers that fill in most of a declaration for the common kinds of op."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dpt.ir.dims import broadcast_shapes
from dpt.ir.op import Cut, Draw, DType, GradientRule, Linear, Op, Sample, Type, Typed
from dpt.ir.placement import PARTIAL
from dpt.tensor.tensor import Tensor

_SAMPLE_SHAPES: dict[int, list[list[tuple[int, ...]]]] = {
    1: [[(5, 3)], [()]],
    2: [[(5, 3), (5, 3)], [(5, 3), (3,)], [(5, 1), (1, 3)], [(), (2, 5, 3)]],
    3: [[(5, 3), (5, 3), (5, 3)], [(5, 1), (3,), ()]],
}
ANY, POSITIVE, TRUTH = Draw(()), Draw((), 0.5, 2), Draw((), 0, 2, bool)


def elementwise(
    name: str,
    kernel: str | Callable[..., Any],
    expression: str | None,
    *gradients: GradientRule | None,
    domain: Sequence[Draw] = (),
    dtype: DType | Callable[..., DType] | None = None,
    linear: Linear | None = None,
    onnx: str | Callable[..., Any] | None = None,
    sample_attrs: dict[str, Any] | None = None,
) -> Op:
    """An op on broadcast inputs. `kernel` may be the name of a NumPy function.

    The result has the type of the last input unless `dtype` says otherwise. `domain` says where
    each input may lie, and is needed only if that is not everywhere or there are no gradients.
    """
    domain = domain or [ANY] * len(gradients)

    def infer(*inputs: Typed, **attrs: Any) -> Type:
        shape = broadcast_shapes(*[x.shape for x in inputs])
        if dtype is None:
            return Type(shape, inputs[-1].dtype)
        return Type(shape, dtype(**attrs) if callable(dtype) else dtype)

    def unbroadcast(position: int, rule: GradientRule) -> GradientRule:
        def gradient(g: Tensor, result: Tensor, *inputs: Tensor, **attrs: Any) -> Tensor:
            return rule(g, result, *inputs, **attrs)._sum_to(inputs[position].dims)

        return gradient

    return Op(
        name,
        infer,
        kernel if callable(kernel) else lambda xp, *arrays: getattr(xp, kernel)(*arrays),
        [rule and unbroadcast(position, rule) for position, rule in enumerate(gradients)],
        broadcast_cuts,
        linear,
        expression,
        elementwise=True,
        onnx=onnx,
        samples=[
            Sample(
                *(draw._replace(shape=shape) for draw, shape in zip(domain, shapes, strict=True)),
                **(sample_attrs or {}),
            )
            for shapes in _SAMPLE_SHAPES[len(domain)]
        ],
    )


def flat(g: Tensor, result: Tensor, x: Tensor) -> Tensor:
    """The gradient of a step function: zeros, so that its input still counts as used."""
    return g._zeros_like()


def reduction(
    name: str,
    folds: Op,
    identity: Callable[[DType], Any],
    gradient: GradientRule,
    additive: bool = False,
    onnx: Callable[..., Any] | None = None,
    kernel: Callable[..., Any] | None = None,
) -> Op:
    """NumPy's function `name`, or else `kernel`, over `axes`, which are kept with size 1."""

    def infer(x: Typed, axes: tuple[int, ...]) -> Type:
        return Type(tuple(1 if a in axes else dim for a, dim in enumerate(x.shape)), x.dtype)

    def cuts(result: Typed, x: Typed, axes: tuple[int, ...]) -> Iterator[Cut]:
        for axis in range(len(x.shape)):
            if additive or axis not in axes:
                yield Cut((axis,), PARTIAL if axis in axes else axis)

    def reduce(xp: Any, x: Any, axes: tuple[int, ...]) -> Any:
        if x.size == 0:
            return xp.full(infer(x, axes).shape, identity(x.dtype), x.dtype)
        return kernel(xp, x, axes) if kernel else getattr(xp, name)(x, axes, keepdims=True)

    return Op(
        name,
        infer,
        reduce,
        [gradient],
        cuts,
        Linear.JOINTLY if additive else None,
        folds=folds,
        identity=identity,
        onnx=onnx,
        samples=[Sample(Draw((5, 2, 3)), axes=axes) for axes in [(0,), (2,), (0, 2), (0, 1, 2)]],
    )


def broadcast_cuts(result: Typed, *inputs: Typed, **attrs: Any) -> Iterator[Cut]:
    """Along any axis of the result; an input that is stretched along it is needed whole."""
    rank = len(result.shape)
    for axis, dim in enumerate(result.shape):
        own_axes = [axis - rank + len(x.shape) for x in inputs]
        yield Cut(
            tuple(
                None if own < 0 or x.shape[own] == 1 != dim else own
                for own, x in zip(own_axes, inputs, strict=True)
            ),
            axis,
        )


def cuts_across(result: Typed, *inputs: Typed, axis: int, **attrs: Any) -> Iterator[Cut]:
    """For an op that works along `axis`: any other axis."""
    for other in range(len(result.shape)):
        if other != axis:
            yield Cut((other,) * len(inputs), other)
