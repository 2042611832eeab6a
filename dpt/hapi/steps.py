"""What a Model does with one batch. Each function becomes a step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dpt.amp import GradScaler, auto_cast
from dpt.hapi.batches import Inputs, as_fields
from dpt.metric import Accuracy, Metric
from dpt.nn import Layer
from dpt.optimizer import Optimizer
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor


class Setup(NamedTuple):
    """It is passed to each step, which so notices a change to any of it."""

    network: Layer
    optimizer: Optimizer | None
    loss: Callable[..., Any] | None
    computes: tuple[Callable[..., Any] | None, ...]
    """For each metric, its `compute` if that runs in the step."""
    scaler: GradScaler | None
    half: str | None


class Results(NamedTuple):
    losses: tuple[Tensor, ...]
    computed: tuple[Any, ...]
    outputs_and_labels: tuple[Any, ...]
    """Only if a metric needs them, since all workers' rows must be gathered."""


def compute_in_step(metric: Metric) -> Callable[..., Any] | None:
    """A user's `compute` may read elements or keep count, so it runs outside."""
    if isinstance(metric, Accuracy) and type(metric).compute is Accuracy.compute:
        return Accuracy(metric.topk).compute  # of a twin, whose totals never change
    return None


def train_step(setup: Setup, inputs: Inputs, labels: tuple[Any, ...], update: bool) -> Results:
    with auto_cast(setup.half is not None, dtype=setup.half or "float16"):
        results = _measure(setup, inputs, labels)
    total = sum(results.losses[1:], results.losses[0])
    (setup.scaler.scale(total) if setup.scaler else total).backward()
    if update:
        update_step(setup)
    return results


def update_step(setup: Setup) -> None:
    assert setup.optimizer
    if setup.scaler:
        setup.scaler.step(setup.optimizer)
        setup.scaler.update()
    else:
        setup.optimizer.step()
    setup.optimizer.clear_grad()


def eval_step(setup: Setup, inputs: Inputs, labels: tuple[Any, ...]) -> Results:
    with no_grad():
        return _measure(setup, inputs, labels)


def predict_step(network: Layer, inputs: Inputs) -> tuple[Any, ...]:
    with no_grad():
        outputs = _forward(network, inputs)
    return tuple(outputs.values()) if isinstance(outputs, Mapping) else as_fields(outputs)


def _forward(network: Layer, inputs: Inputs) -> Any:
    return network(**inputs) if isinstance(inputs, dict) else network(*inputs)


def _measure(setup: Setup, inputs: Inputs, labels: tuple[Any, ...]) -> Results:
    both = *as_fields(_forward(setup.network, inputs)), *labels
    losses = () if setup.loss is None else as_fields(setup.loss(*both)) or (None,)
    for loss in losses:
        if not isinstance(loss, Tensor) or loss.size != 1:
            found = f"shape {loss.shape}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(
                f"The loss must be a tensor of one number, or a list of them: {found}."
            )
    computed = tuple(compute and compute(*both) for compute in setup.computes)
    return Results(losses, computed, () if all(setup.computes) else both)
