"""Gives a composed function a gradient rule of its own, with no new op in the program."""

from dpt.ir.op import Op
from dpt.tensor.dispatch import _parent, link
from dpt.tensor.mode import current_device, mode
from dpt.tensor.tensor import Node, Tensor


def with_gradients(rules: Op, result: Tensor, *inputs: Tensor) -> Tensor:
    """Link `result`, computed under `no_grad`, as if that op had made it of the inputs."""
    parents, recorder = tuple(map(_parent, inputs)), mode.recorder
    if mode.grad_enabled and any(parent is not None for parent in parents):
        saved = tuple(
            recorder.value_of(x) if recorder else x._operand(current_device())
            for x in (result, *inputs)
        )
        recorded = recorder.program.operations[-1] if recorder else None
        link([result], Node(rules, {}, saved, parents, recorded))
    return result
