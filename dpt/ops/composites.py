"""Ops that are defined by other ops, and exist so that a backend can run them as one kernel.

The definition serves as the array kernel and the ONNX form. For a backend with no kernel of its
own, the compiler writes the definition out in the op's place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from dpt.ir.op import Op
from dpt.ir.program import Program, Value
from dpt.tensor.device import Array, device_of
from dpt.tensor.eager import array_kernels_only
from dpt.tensor.mode import mode
from dpt.tensor.recorder import Recorder
from dpt.tensor.tensor import Tensor

Definition = Callable[..., Sequence[Tensor]]
DEFINITIONS: dict[Op, Definition] = {}


def composite(name: str, infer: Callable[..., Any], definition: Definition, **rules: Any) -> Op:
    """An op with a list of results, which are those of `definition(*tensors, **attrs)`."""
    kernel, onnx = functools.partial(_evaluate, definition), functools.partial(_onnx, definition)
    op = Op(name, infer, kernel, several=True, onnx=onnx, **rules)
    DEFINITIONS[op] = definition
    return op


def written_out(
    definition: Definition, inputs: Sequence[Value], attrs: dict[str, Any], stem: str = ""
) -> tuple[Program, list[Value]]:
    """The operations that the definition makes of these values, and their results."""
    writer = _Writer(stem)
    writer.values.update(inputs)
    with mode.using(recorder=writer, grad_enabled=False, precision=None):
        return writer.program, list(map(writer.value_of, definition(*map(Tensor, inputs), **attrs)))


class _Writer(Recorder[Tensor]):
    def __init__(self, stem: str) -> None:
        super().__init__()
        self._stem = stem

    def fresh_name(self, stem: str) -> str:
        return f"{self._stem}.{super().fresh_name(stem)}"

    def elements_of(self, tensor: Tensor) -> NoReturn:
        raise AssertionError("a definition reads no elements")

    def new_state(self, name: str, kind: object, initial: object) -> NoReturn:
        raise AssertionError("a definition keeps no state")


def _evaluate(definition: Definition, xp: Any, *arrays: Array, **attrs: Any) -> list[Array]:
    device = device_of(arrays[0])
    plain = mode.using(recorder=None, grad_enabled=False, precision=None, tape=None, device=device)
    with plain, array_kernels_only():
        return [result._array(device) for result in definition(*map(Tensor, arrays), **attrs)]


def _onnx(definition: Definition, graph: Any, _: object, *inputs: Value, **attrs: Any) -> Any:
    program, results = written_out(definition, inputs, attrs)
    for operation in program:
        graph.add(operation)
    return results
