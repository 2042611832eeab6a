"""A static program whose runs are compiled steps, shared out among the workers."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from collectives import cores, environment
from dpt.places import CPUPlace, Place
from dpt.runtime.data_parallel import show_unless_checking
from dpt.runtime.driver import current_workers, explain_step, run_step
from dpt.runtime.step import Step, placements_of
from dpt.runtime.strategies import BuildStrategy, ExecutionStrategy, Options
from dpt.runtime.tracing.cache import MOST_TRACES
from dpt.runtime.unsplit import unsplit_data, warn_unsplit
from dpt.static.program import Program
from dpt.static.request import Request
from dpt.tensor.device import to_host
from dpt.tensor.scope import global_scope


class CompiledProgram:
    """A program that `Executor.run` runs as a compiled step, on all workers."""

    def __init__(self, program: Program, build_strategy: BuildStrategy | None = None) -> None:
        if not isinstance(program, Program):
            raise TypeError(f"CompiledProgram takes a Program, not {type(program).__name__}.")
        self._program = program
        self._build_strategy = build_strategy
        self._options = Options.of(build_strategy)
        self._has_warned = False
        self._workers: int | None = None
        self._steps: OrderedDict[Hashable, Step] = OrderedDict()

    def with_data_parallel(
        self,
        loss_name: str | None = None,
        build_strategy: BuildStrategy | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        places: Sequence[Place] | None = None,
    ) -> CompiledProgram:
        """Use one worker for each of `places` and not CPU_NUM. A launcher overrides both.

        The program is partitioned whole, so the loss needs no special treatment; `loss_name` is
        checked, since a wrong one means that the wrong program was passed.
        """
        if loss_name is not None:
            self._program.block(0).var(loss_name)
        self._options = Options.of(build_strategy or self._build_strategy, exec_strategy)
        self._steps.clear()
        if places is not None:
            _require_startable(places)
            self._workers = cores.parse_worker_count(str(len(places)), "The length of places")
        return self

    def explain(self) -> str:
        """Print, and return, each collective of the latest run with its cause, size and line."""
        latest = next(reversed(self._steps.values()), None)
        return show_unless_checking(
            functools.partial(explain_step, latest, self._workers) if latest else None
        )

    def _run(self, request: Request, workers: int | None) -> list[np.ndarray]:
        recorder, presplit = request.recorder, placements_of(request.feeds)
        inputs = [(name, x.shape, x.dtype, presplit.get(name)) for name, x in request.feeds.items()]
        key = (id(global_scope()), len(recorder.program.operations), request.fetches, *inputs)
        step, unsplit = self._steps.get(key), None
        if step is None or any(
            recorder.state[n]._storage() is not s for n, s in step.state.items()
        ):
            options = self._options.in_this_process()
            step = Step.of(request.program(), recorder.state, request.feeds, options)
            self._steps[key] = step
            if len(self._steps) > MOST_TRACES:
                self._steps.popitem(last=False)
            unsplit = unsplit_data(step.program, recorder.state)
        self._steps.move_to_end(key)
        results = run_step(step, request.feeds, workers)
        if unsplit and not self._has_warned and (group := current_workers(workers).group).size > 1:
            self._has_warned = True
            warn_unsplit("the CompiledProgram", group, unsplit, (), stacklevel=4)
        return list(map(to_host, results))


def _require_startable(places: Sequence[Place]) -> None:
    is_cpu = all(isinstance(place, CPUPlace) for place in places)
    if not is_cpu and len(places) > 1 and environment.membership() is None:
        raise ValueError(
            "One process drives one GPU. To use several, start the script with "
            f"`dpt-launch -n {len(places)} --device gpu`."
        )


def cpu_places(device_count: int | None = None) -> list[CPUPlace]:
    """A list of `device_count` CPU places, or of as many as CPU_NUM says."""
    return [CPUPlace()] * (cores.cpu_num() or 1 if device_count is None else device_count)
