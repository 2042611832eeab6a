"""Appends gradient ops to a static program, and names their results `x@GRAD`."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

from dpt.autodiff.reverse import backpropagate, grad, is_trainable_leaf
from dpt.ops.embedding import RowGradient
from dpt.static.program import alias, static_recorder
from dpt.tensor.tensor import Node, Tensor, TensorLike


def append_backward(
    loss: Tensor,
    parameter_list: Sequence[Tensor | str] | None = None,
    no_grad_set: Collection[Tensor | str] | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """Add the ops that differentiate `loss` to the program.

    Returns the (parameter, gradient) pairs of all trainable parameters, or of those in
    `parameter_list`. No gradient passes through the variables in `no_grad_set`.
    """
    recorder = static_recorder("append_backward")
    recorder.value_of(loss)
    if loss.stop_gradient:
        raise ValueError(f"{loss.name!r} depends on nothing trainable, so it has no gradients.")
    barred = _names(no_grad_set or ())
    chosen = None if parameter_list is None else _names(parameter_list)
    written = [x for x in (*(parameter_list or ()), *(no_grad_set or ())) if isinstance(x, str)]
    if unknown := [name for name in written if name not in recorder.latest]:
        raise ValueError(f"The program has no variables named {unknown}. print(program) lists all.")

    def name_of(vertex: Node | Tensor) -> str:
        if isinstance(vertex, Tensor):
            return vertex.name
        # An op with several results is no variable; each of them has a vertex of its own.
        return "" if vertex.op.several or not vertex.saved else vertex.saved[0].name

    with recorder.training(), _setting_grads_aside(list(recorder.state.values())):
        found = backpropagate(
            [loss],
            [None],
            wanted=lambda vertex: (
                bool(name_of(vertex)) if isinstance(vertex, Node) else is_trainable_leaf(vertex)
            ),
            retain_graph=True,
            barred=lambda vertex: vertex in recorder.stopped or name_of(vertex) in barred,
        )
        # A PyLayer that recomputes its forward calls backward() itself, which fills `grad`.
        for x in recorder.state.values():
            if x._grad is not None and x.name not in barred:
                found[x] = found[x] + x._grad if x in found else x._grad
    named = {name_of(vertex): alias(g, f"{name_of(vertex)}@GRAD") for vertex, g in found.items()}
    return [
        (x, found[x] if isinstance(found[x], RowGradient) else named[x.name])
        for x in recorder.state.values()
        if x in found and (chosen is None or x.name in chosen)
    ]


def gradients(
    targets: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    target_gradients: TensorLike | None = None,
) -> list[Tensor | None]:
    """The gradient of the targets' sum for each input, or None where there is none."""
    static_recorder("static.gradients")
    listed = [inputs] if isinstance(inputs, Tensor) else inputs
    found = grad(targets, listed, target_gradients, create_graph=True, allow_unused=True)
    for x, gradient in zip(listed, found, strict=True):
        if gradient is not None:
            alias(gradient, f"{x.name}@GRAD")
    return found


@contextlib.contextmanager
def _setting_grads_aside(tensors: list[Tensor]) -> Iterator[None]:
    held = [(x._grad, x._had_grad) for x in tensors]
    for x in tensors:
        x._grad = None
    try:
        yield
    finally:
        for x, fields in zip(tensors, held, strict=True):
            x._grad, x._had_grad = fields


def _names(variables: Collection[Tensor | str]) -> set[str]:
    return {x if isinstance(x, str) else x.name for x in variables}
