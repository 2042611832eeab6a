"""The check of dpt-launch --check, for a function, on a local pool."""

import contextlib
import operator
import os
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from collectives import cores, environment
from dpt import static, unique_name
from dpt.ops.random import seed
from dpt.tensor import dtypes
from dpt.tensor.mode import mode
from dpt.testing.report import Verdict
from dpt.testing.runs import EagerRun, FreeRun, ParallelRun, Run
from dpt_launch.cli.check import DEFAULT_STEPS


def check_equivalence(
    train: Callable[[], object],
    *,
    workers: int = 3,
    steps: int = DEFAULT_STEPS,
    max_drift: float | None = None,
) -> None:
    """Raise AssertionError unless the first `steps` steps agree, eagerly and on `workers`.

    `train` builds a model and trains it. It is called once for each run, and stopped after `steps`
    steps, each of which starts from the eager run's state. With `max_drift`, one more run keeps its
    own state, and its losses must stay that close to the eager run's.
    """
    __tracebackhide__ = True
    cores.parse_worker_count(str(workers), "workers")
    if operator.index(steps) < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")
    if max_drift is not None and not max_drift >= 0:
        raise ValueError(f"max_drift must not be negative, but is {max_drift}.")
    if environment.membership() is not None:
        raise RuntimeError("check_equivalence starts its own workers; do not run it in a job.")

    def verdict_of(run: Run, size: int) -> Verdict:
        with _fresh_start(size), run.watching():
            train()
        return run.verdict()

    def require(verdict: Verdict, heading: str = "") -> None:
        __tracebackhide__ = True
        if not verdict.passed:
            raise AssertionError(f"{heading}\n{verdict.text}")

    with tempfile.TemporaryDirectory(prefix="dpt-check-") as name:
        folder = Path(name)
        require(verdict_of(eager := EagerRun(steps, folder), 1))
        if written := eager.state.older_and_written():
            raise ValueError(
                f"The function changed {written[0]}, which it did not make, so its runs would "
                "start differently. Build the model and the optimizer inside it."
            )
        verdict, heading = verdict_of(ParallelRun(steps, folder, workers), workers), ""
        if count := verdict.steps_to_repeat:
            try:
                verdict_of(EagerRun(count, folder, in_float64=True), 1)
                verdict = verdict_of(ParallelRun(count, folder, workers, in_float64=True), workers)
            except Exception as error:  # whatever it is, the function ran in its own types
                heading = f"Doubtful steps could not be repeated in float64: {error!r}"
                warnings.warn(heading, RuntimeWarning, stacklevel=2)
        require(verdict, heading)
        if max_drift is not None:
            heading = f"Running freely, the losses must stay within {max_drift:g}."
            require(verdict_of(FreeRun(steps, folder, workers, max_drift), workers), heading)


@contextlib.contextmanager
def _fresh_start(workers: int) -> Iterator[None]:
    """Each run gets the same random numbers, and programs, a scope and names of its own."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(dtypes.set_default_dtype, dtypes.get_default_dtype())
        stack.callback(_set_cpu_num, os.environ.get("CPU_NUM"))
        stack.enter_context(mode.using(recorder=mode.recorder))
        stack.enter_context(static.program_guard(static.Program(), static.Program()))
        stack.enter_context(static.scope_guard(static.Scope()))
        stack.enter_context(unique_name.guard())
        _set_cpu_num(str(workers))
        seed(0)
        yield


def _set_cpu_num(text: str | None) -> None:
    if text is None:
        del os.environ["CPU_NUM"]
    else:
        os.environ["CPU_NUM"] = text
