"""Views that rearrange a tensor without touching its elements."""

from collections.abc import Iterator, Sequence

from dpt.ir.dims import Dim, Shape, Symbol, is_bound, may_equal, product, with_dim
from dpt.ir.op import Cut, Draw, Linear, Op, Sample, Type, Typed
from dpt.ops.axes import Axes, ShapeLike, as_dims, as_shape, listed, one_axis, some_axes, takes_list
from dpt.ops.families import broadcast_cuts
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor, TensorLike, method
from dpt.tensor.views import view


def shape_of(input: TensorLike) -> list[Dim]:
    """The sizes of `input`, as a list that ops accept.

    Unlike in `input.shape`, a size that a feed decides is a stand-in for that size, and not -1.
    """
    x = as_tensor(input)
    return list(x.shape if mode.recorder and mode.recorder.is_step else x.dims)


def _reshaped(x: Typed, shape: Shape) -> Type:
    if not may_equal(product(x.shape), product(shape)):
        raise ValueError(f"shape {list(x.shape)} cannot become {list(shape)}")
    return Type(shape, x.dtype)


def _reshape_cuts(result: Typed, x: Typed, shape: Shape) -> Iterator[Cut]:
    """Two axes correspond if as many elements' worth of axes come before each."""
    for before in range(len(x.shape)):
        for after in range(len(shape)):
            if product(x.shape[:before]) == product(shape[:after]):
                yield Cut((before,), after)


def _stretched(x: Typed, shape: Shape) -> Type:
    aligned = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(x.shape) > len(shape) or not all(a == 1 or may_equal(a, b) for a, b in aligned):
        raise ValueError(f"shape {list(x.shape)} cannot be stretched to {list(shape)}")
    return Type(shape, x.dtype)


RESHAPE = Op(
    "reshape",
    _reshaped,
    lambda xp, x, shape: x.reshape(shape),
    [lambda g, y, x, shape: reshape_exactly(g, x.dims)],
    _reshape_cuts,
    Linear.JOINTLY,
    view=True,
    onnx=lambda graph, y, x, shape: graph.reshape(x, shape),
    samples=[Sample(Draw((5, 6)), shape=shape) for shape in [(30,), (5, 2, 3), (3, 10), (1, 30)]],
)
TRANSPOSE: Op = Op(
    "transpose",
    lambda x, perm: Type(tuple(x.shape[axis] for axis in perm), x.dtype),
    lambda xp, x, perm: x.transpose(perm),
    [lambda g, y, x, perm: g.transpose([perm.index(axis) for axis in range(x.ndim)])],
    lambda y, x, perm: [Cut((before,), after) for after, before in enumerate(perm)],
    Linear.JOINTLY,
    view=True,
    onnx=lambda graph, y, x, perm: graph("Transpose", x, perm=perm) if perm else x,
    samples=[Sample(Draw((5, 2, 3)), perm=(1, 2, 0))],
)
BROADCAST_TO = Op(
    "broadcast_to",
    _stretched,
    lambda xp, x, shape: xp.broadcast_to(x, shape),
    [lambda g, y, x, shape: g._sum_to(x.dims)],
    broadcast_cuts,
    view=True,
    onnx=lambda graph, y, x, shape: graph("Expand", x, graph.sizes(shape)),
    samples=[Sample(Draw((5, 1)), shape=(2, 5, 3))],
)


def reshape_exactly(x: Tensor, shape: Shape) -> Tensor:
    """With no special meaning for 0 and -1, and no op if nothing changes."""
    return x if x.dims == shape else apply(RESHAPE, x, shape=shape)


@method()
@view()
@takes_list("shape")
def reshape(x: TensorLike, shape: ShapeLike) -> Tensor:
    """The elements of `x`, in the same order, in another shape.

    One size may be -1, for whatever is left. A 0 copies the size that `x` has there.

    Example:
        >>> dpt.reshape(dpt.ones([8, 3, 4]), [0, -1]).shape
        [8, 12]
    """
    x, asked = as_tensor(x), as_dims(shape)
    if asked.count(-1) > 1:
        raise ValueError(f"reshape: {list(asked)} has more than one -1; write 0 to keep a size.")
    copies = x.size != 0
    dims = tuple(x.dims[i] if d == 0 and copies and i < x.ndim else d for i, d in enumerate(asked))
    if -1 in dims:
        rest = [dim for dim in dims if dim != -1]
        if product(rest) == 0 or not _divides(product(rest), product(x.dims)):
            raise ValueError(f"reshape: shape {x.shape} cannot become {list(asked)}")
        dims = with_dim(dims, dims.index(-1), _quotient(x.dims, rest))
    return apply(RESHAPE, x, shape=as_shape(dims))


def _divides(part: Dim, whole: Dim) -> bool:
    return isinstance(part, Symbol) or isinstance(whole, Symbol) or whole % part == 0


def _quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dim:
    """Cancels first, so that [N, 28, 28] over [784] is N itself and not an expression."""
    if is_bound((*whole, *part)):
        return product(whole) // product(part)
    above, below = list(whole), []
    for dim in part:
        above.remove(dim) if dim in above else below.append(dim)
    numbers, divisor = product(dim for dim in above if isinstance(dim, int)), product(below)
    if isinstance(numbers, int) and isinstance(divisor, int) and numbers % divisor == 0:
        return product(d for d in above if isinstance(d, Symbol)) * (numbers // divisor)
    return product(above) // divisor


@method()
@view()
def flatten(x: TensorLike, start_axis: int = 0, stop_axis: int = -1) -> Tensor:
    """`x` with the axes from `start_axis` to `stop_axis`, both included, merged into one.

    Example:
        >>> dpt.flatten(dpt.ones([8, 3, 4]), 1).shape
        [8, 12]
    """
    x = as_tensor(x)
    dims = x.dims or (1,)
    start, stop = one_axis(start_axis, len(dims)), one_axis(stop_axis, len(dims)) + 1
    if start >= stop:
        raise ValueError(f"flatten: start_axis {start_axis} comes after stop_axis {stop_axis}.")
    return apply(RESHAPE, x, shape=(*dims[:start], product(dims[start:stop]), *dims[stop:]))


@method()
@view()
def squeeze(x: TensorLike, axis: Axes = None) -> Tensor:
    """`x` without those of the given axes that have size 1; by default, without all such axes."""
    x = as_tensor(x)
    axes = some_axes(axis, x.ndim)
    kept = tuple(dim for a, dim in enumerate(x.dims) if dim != 1 or a not in axes)
    return apply(RESHAPE, x, shape=kept)


@method()
@view()
def unsqueeze(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """`x` with a new axis of size 1 at the position `axis`, or at each of a list in turn.

    Example:
        >>> dpt.unsqueeze(dpt.ones([8, 3]), 1).shape
        [8, 1, 3]
    """
    x = as_tensor(x)
    dims = list(x.dims)
    for position in listed(axis):
        dims.insert(one_axis(position, len(dims) + 1), 1)
    return apply(RESHAPE, x, shape=tuple(dims))


@method()
@view()
@takes_list("perm", "[0, 2, 1] to swap the last two of three axes")
def transpose(x: TensorLike, perm: Sequence[int]) -> Tensor:
    """`x` with its axes in another order: axis i of the result is axis `perm[i]` of `x`.

    Example:
        >>> dpt.transpose(dpt.ones([8, 3, 4]), [0, 2, 1]).shape
        [8, 4, 3]
    """
    x = as_tensor(x)
    order = tuple(one_axis(axis, x.ndim) for axis in perm)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"transpose: {list(perm)} must name each of the {x.ndim} axes once.")
    return apply(TRANSPOSE, x, perm=order)


@method()
@view()
def t(input: TensorLike) -> Tensor:
    """The transpose of a matrix. A vector or a number is unchanged."""
    x = as_tensor(input)
    if x.ndim > 2:
        raise ValueError(f"t takes at most 2 dimensions, not shape {x.shape}. Use transpose.")
    return _reversed_axes(x)


@view()
def _reversed_axes(x: Tensor) -> Tensor:
    return transpose(x, range(x.ndim)[::-1])


Tensor.T = property(_reversed_axes, doc="The tensor with its axes reversed.")  # type: ignore[attr-defined]


@method("expand")
@takes_list("shape")
def broadcast_to(x: TensorLike, shape: ShapeLike) -> Tensor:
    """`x` repeated along new leading axes and axes of size 1, until it has `shape`.

    A size of -1 keeps the one that `x` has.

    Example:
        >>> dpt.ones([3, 1]).expand([2, -1, 4]).shape
        [2, 3, 4]
    """
    x, dims = as_tensor(x), as_dims(shape)
    own = (-1,) * (len(dims) - x.ndim) + x.dims
    dims = tuple(own[axis] if dim == -1 else dim for axis, dim in enumerate(dims))
    return apply(BROADCAST_TO, x, shape=as_shape(dims))


@method()
def expand_as(x: TensorLike, y: TensorLike) -> Tensor:
    """`x` broadcast to the shape of `y`."""
    return broadcast_to(x, as_tensor(y).dims)
