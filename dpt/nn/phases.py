"""Functions that differ between training and inference."""

from collections.abc import Callable

from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


def while_training(train: Callable[[], Tensor], infer: Callable[[], Tensor]) -> Tensor:
    """`train()`. A static program also records `infer()`, for `clone(for_test=True)` to use."""
    return mode.recorder.by_phase(train, infer) if mode.recorder else train()
