"""Records a model once at loading, with symbols for its free sizes, to find weights that misfit.

Much that cannot be recorded so runs well once the sizes and elements are known. So a failure is
reported only if no input could avoid it. Any other ends the rehearsal, and is left to the call.
"""

import math
from collections.abc import Mapping
from typing import NoReturn

from dpt import Tensor
from dpt.ir.dims import is_bound
from dpt.onnx.importing.graph import Model, Node
from dpt.onnx.importing.interpreter import Interpreter
from dpt.onnx.importing.values import FreeSizeError, Value, are_known
from dpt.static.models.format import ModelError
from dpt.static.program import data
from dpt.static.recorder import StaticRecorder
from dpt.tensor.mode import mode

_BROADCASTING = ("Add", "Mul")
"""These take a free size to fit any other."""
_RECURRENT = ("RNN", "GRU", "LSTM")
_FEATURE_AXES = {
    **dict.fromkeys(["Linear", "MatMul", "Gemm", *_RECURRENT], -1),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], -1),
    **dict.fromkeys(["Conv", "ConvTranspose", "PRelu", "BatchNormalization"], 1),
    **dict.fromkeys(["InstanceNormalization", "GroupNormalization"], 1),
}
"""Other operators that take weights, each with the axis of its first input that those must fit."""
_UNROLLED = {"Loop", "SplitToSequence"}
"""The file's size does not bound the time that these take to record."""
_MOST_FOLDED_BYTES = 2**24
"""Constants are computed and not recorded, and large ones would slow the loading."""


def require_fitting_weights(model: Model, members: Mapping[str, Value]) -> None:
    shapes = [x.shape for x in model.inputs.values() if x.shape is not None]
    if len(shapes) < len(model.inputs) or mode.recorder is not None:
        return
    rehearsal, recorder = _Rehearsal(), StaticRecorder(startup=_end_rehearsal)
    with mode.using(recorder=recorder, grad_enabled=False, is_lazy=False, precision=None):
        try:
            feeds = [
                data(f"input_{i}", shape, x.dtype)
                for i, (shape, x) in enumerate(zip(shapes, model.inputs.values(), strict=True))
            ]
            rehearsal.run({**model.stored, **members}, model.graph, feeds)
        except Exception:  # recording has refusals of its own, which an eager call never meets
            if rehearsal.misfit:
                raise rehearsal.misfit from None


class _Rehearsal(Interpreter):
    def __init__(self) -> None:
        super().__init__(training=False, floats=None)
        self.misfit: ModelError | None = None

    def _results(self, node: Node, values: dict[str, Value]) -> list[Value]:
        if node.op in _UNROLLED:
            _end_rehearsal()
        inputs = [values[name] for name in node.inputs]
        is_folded = are_known(inputs)
        try:
            with mode.using(bytes_left=_MOST_FOLDED_BYTES if is_folded else math.inf):
                return super()._results(node, values)
        except ModelError as error:
            is_certain = not is_folded and not isinstance(error.__cause__, FreeSizeError)
            if is_certain and _has_fixed_features(node, inputs):
                self.misfit = error
            raise


def _has_fixed_features(node: Node, inputs: list[Value]) -> bool:
    if node.op in _BROADCASTING:
        return True
    if node.op not in _FEATURE_AXES or not isinstance(x := inputs[0], Tensor):
        return False
    weights = inputs[1:4] if node.op in _RECURRENT else inputs[1:]  # states have the batch's size
    features = x.dims[_FEATURE_AXES[node.op] :][:1]
    return is_bound(features) and all(is_bound(w.dims) for w in weights if isinstance(w, Tensor))


def _end_rehearsal() -> NoReturn:
    raise ModelError("This is left to the call.")
