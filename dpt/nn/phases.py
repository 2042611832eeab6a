"""Functions that differ between training and inference."""

from collections.abc import Callable

from dpt.ops.casting import clone
from dpt.static.recorder import StaticRecorder
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


def while_training(train: Callable[[], Tensor], infer: Callable[[], Tensor]) -> Tensor:
    """`train()`. A static program also records `infer()`, for `clone(for_test=True)` to use."""
    recorder = mode.recorder
    if not isinstance(recorder, StaticRecorder):
        return train()
    inferred = clone(infer())
    with recorder.training():
        trained = clone(train())
    recorder.stand_ins[recorder.value_of(trained)] = recorder.value_of(inferred)
    return clone(trained)  # a variable that both programs have, so that both can fetch it
