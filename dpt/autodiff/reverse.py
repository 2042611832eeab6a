"""Walks back through how tensors were computed, calling each op's gradient rule.

The rules are ordinary ops, so they run at once in eager code and are recorded everywhere else.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from dpt.autodiff.hooks import hooks_of, run_hooks
from dpt.autodiff.sums import GradientSum, is_patch
from dpt.ir.op import Type, Typed
from dpt.ir.program import Value
from dpt.ir.roles import Role
from dpt.ir.structural import ITEM, PATCHED
from dpt.ops.casting import detach
from dpt.ops.creation import ones_like, zeros_like
from dpt.ops.embedding import RowGradient
from dpt.ops.slicing import SLICE
from dpt.tensor.device import Array
from dpt.tensor.dispatch import link, mark
from dpt.tensor.mode import mode
from dpt.tensor.provenance import as_gradient_of
from dpt.tensor.replay import release, restored
from dpt.tensor.tensor import Node, Tensor, TensorLike, method

Vertex: TypeAlias = Node | Tensor
"""A computed tensor's Node, or a leaf tensor."""


def vertex_of(x: Tensor) -> Vertex:
    x._catch_up()
    return x if x._origin is None else x._origin


def backpropagate(
    outputs: Sequence[Tensor],
    seeds: Sequence[TensorLike | None],
    wanted: Callable[[Vertex], bool],
    retain_graph: bool,
    create_graph: bool = False,
    barred: Callable[[Vertex], bool] = lambda vertex: False,
) -> dict[Vertex, Tensor]:
    """The gradients of the `wanted` vertices that the outputs reach through no barred one."""
    order = _parents_first(map(vertex_of, outputs), barred)
    useful: set[Vertex | None] = set()
    for vertex in order:
        if wanted(vertex) or (isinstance(vertex, Node) and not useful.isdisjoint(vertex.parents)):
            useful.add(vertex)

    pending: dict[Vertex, defaultdict[int, GradientSum]] = {}
    """The gradient so far of each of a vertex's results. With none, its gradient is zeros."""
    found: dict[Vertex, Tensor] = {}

    def sums_of(vertex: Vertex) -> defaultdict[int, GradientSum]:
        return pending.setdefault(vertex, defaultdict(GradientSum))

    def pass_back(node: Node, gradients: dict[int, Tensor]) -> None:
        first = node.parents[0]
        if node.op is PATCHED or not gradients:
            for parent in node.parents:
                if parent is not None and parent in useful:
                    sums_of(parent)
            if gradients and first is not None and first in useful:
                sums_of(first)[0].add(gradients[0])
            return
        if node.op is ITEM:
            assert first is not None
            sums_of(first)[node.attrs["position"]].add(gradients[0])
            return
        with as_gradient_of(node.recorded):
            if node.op is SLICE and is_patch(node, whole := _type_of(_saved(node)[1])):
                assert first is not None
                sums_of(first)[0].add_slice(node, whole, gradients[0])
            else:
                for parent, gradient in _pulled_back(node, gradients, useful):
                    sums_of(parent)[0].add(gradient)
        _release_repeats(node)
        if not retain_graph:
            node.saved = None

    with mode.using(grad_enabled=create_graph, precision=None):
        for output, seed in zip(outputs, seeds, strict=True):
            start = ones_like(output) if seed is None else output._fitted(seed)
            sums_of(vertex_of(output))[0].add(start)
        for vertex in reversed(order):
            if vertex not in useful or vertex not in pending:
                continue
            gradients = {position: x.total() for position, x in pending.pop(vertex).items()}
            if hooks := hooks_of(vertex):
                gradients[0] = run_hooks(hooks, _gradient_of(vertex, gradients))
            if wanted(vertex):
                found[vertex] = _gradient_of(vertex, gradients)
            if isinstance(vertex, Node) and not useful.isdisjoint(vertex.parents):
                pass_back(vertex, gradients)
    return found


@method()
def backward(x: Tensor, grad_tensor: TensorLike | None = None, retain_graph: bool = False) -> None:
    """Add the gradient of `x`, or of its sum, to the `grad` of each leaf that it depends on.

    Args:
        grad_tensor: A weight for each element of `x`, in its shape. By default, ones.
        retain_graph: Whether to keep what another backward pass would need.

    Example:
        >>> w = dpt.to_tensor([1.0, 2.0], stop_gradient=False)
        >>> (w * w).sum().backward()
        >>> w.grad.tolist()
        [2.0, 4.0]
    """
    if x.stop_gradient:
        raise RuntimeError(
            "This tensor has no gradient: it depends on nothing trainable, was computed under "
            "no_grad, or came out of a data_parallel step. Call backward() inside the step."
        )
    gradients = backpropagate([x], [grad_tensor], is_trainable_leaf, retain_graph)
    with mode.using(grad_enabled=False):
        for leaf, gradient in gradients.items():
            assert isinstance(leaf, Tensor)
            so_far = leaf._get("_grad")
            total = gradient if so_far is None else so_far + gradient
            leaf._set("_grad", total if isinstance(total, RowGradient) else detach(total))
            leaf._set("_had_grad", True)


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: TensorLike | Sequence[TensorLike | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> list[Tensor | None]:
    """The gradient of the outputs' sum for each input, as a list. No tensor's `grad` changes.

    Args:
        outputs: A tensor or a list of them.
        inputs: A tensor or a list of them, on which the outputs depend.
        grad_outputs: Weights for each output's elements, in its shape. By default, ones.
        retain_graph: Whether to keep what another pass would need. By default, as `create_graph`.
        create_graph: Whether the gradients can be differentiated in their turn.
        allow_unused: Whether an input that no output depends on gives None, and not an error.

    Example:
        >>> x = dpt.to_tensor(3.0, stop_gradient=False)
        >>> dpt.grad(x * x, x)[0].item()
        6.0
    """
    outputs, inputs = _listed(outputs), _listed(inputs)
    seeds = [None] * len(outputs) if grad_outputs is None else _listed(grad_outputs)
    if not all(isinstance(x, Tensor) for x in (*outputs, *inputs)):
        raise TypeError("grad takes tensors. Make one with to_tensor(data, stop_gradient=False).")
    if len(seeds) != len(outputs):
        raise ValueError(f"grad got {len(seeds)} grad_outputs for {len(outputs)} outputs.")
    vertices = [vertex_of(x) for x in inputs]
    retain = create_graph if retain_graph is None else retain_graph
    found = backpropagate(outputs, seeds, set(vertices).__contains__, retain, create_graph)
    gradients = [found.get(vertex) for vertex in vertices]
    for position, gradient in enumerate(gradients):
        if gradient is None and not allow_unused:
            raise ValueError(
                f"The outputs do not depend on input {position}. Set its stop_gradient to False "
                "before using it, or pass allow_unused=True."
            )
    return [g if g is None or create_graph else detach(g) for g in gradients]


def is_trainable_leaf(vertex: Vertex) -> bool:
    return isinstance(vertex, Tensor) and not vertex.stop_gradient


def _listed(items: TensorLike) -> list[Tensor]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _parents_first(roots: Iterable[Vertex], barred: Callable[[Vertex], bool]) -> list[Vertex]:
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    stack = [(root, False) for root in roots]
    while stack:
        vertex, finished = stack.pop()
        if finished:
            order.append(vertex)
        elif vertex not in seen and not barred(vertex):
            seen.add(vertex)
            stack.append((vertex, True))
            if isinstance(vertex, Node):
                stack += [(parent, False) for parent in vertex.parents if parent is not None]
    return order


def _gradient_of(vertex: Vertex, gradients: dict[int, Tensor]) -> Tensor:
    if isinstance(vertex, Node):
        return gradients[0] if gradients else zeros_like(Tensor(restored(_saved(vertex)[0])))
    gradient = gradients[0] if gradients else zeros_like(vertex)
    is_marked = vertex.persistable and not isinstance(gradient, RowGradient)
    return mark(gradient, Role.GRADIENT) if is_marked else gradient


def _type_of(data: Typed) -> Type:
    return Type(data.shape, data.dtype)


def _pulled_back(
    node: Node, gradients: dict[int, Tensor], useful: set[Vertex | None]
) -> Iterator[tuple[Vertex, Tensor]]:
    op, (results, inputs) = node.op, _restore(node)
    wanted = [(i, x) for i, x in enumerate(node.parents) if x is not None and x in useful]
    if op.pullback:
        gs = [gradients.get(position) for position in range(len(results))]
        pulled = op.pullback(gs, results, *inputs, **node.attrs)
        yield from ((parent, pulled[i]) for i, parent in wanted if pulled[i] is not None)
        return
    for position, parent in wanted:
        rule = op.gradient(position)
        assert rule is not None
        yield parent, rule(gradients[0], *results, *inputs, **node.attrs)


def _saved(node: Node) -> tuple[Array | Value, ...]:
    if node.saved is None:
        raise RuntimeError(
            "A backward pass has freed this graph already. Give the first one retain_graph=True."
        )
    return node.saved


def _release_repeats(node: Node) -> None:
    """Of its results, and of the inputs that no other Node will release."""
    saved, count = _saved(node), len(node.parents)
    for data, parent in zip(saved, (None,) * (len(saved) - count) + node.parents, strict=True):
        if parent is None:
            release(data)


def _restore(node: Node) -> tuple[list[Tensor], list[Tensor]]:
    """Its results and inputs, linked to the graph so that gradients can be differentiated."""
    tensors = [Tensor(restored(data)) for data in _saved(node)]
    results, inputs = tensors[: -len(node.parents)], tensors[-len(node.parents) :]
    link(results, node)
    for tensor, origin in zip(inputs, node.parents, strict=True):
        tensor._origin, tensor._stop_gradient = origin, origin is None
    return results, inputs
