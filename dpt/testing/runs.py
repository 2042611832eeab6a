"""The runs of a check. The eager one records each step; the parallel one repeats and compares."""

import contextlib
import functools
import json
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dpt import files
from dpt.distributed import get_world_size
from dpt.io.loader import DataLoader
from dpt.ir.kinds import is_float
from dpt.runtime.debugging import hooks
from dpt.runtime.debugging.hooks import PendingStep
from dpt.runtime.records import fields_of
from dpt.tensor import dtypes
from dpt.tensor.dispatch import constant
from dpt.tensor.mode import mode
from dpt.tensor.registry import registered
from dpt.tensor.tensor import Tensor
from dpt.testing.report import Row, Verdict, judge
from dpt.testing.state import State, is_copied, is_optimized
from dpt.testing.tolerances import FETCH, GRADIENT, STATE, Difference, measure, norm
from dpt.testing.updates import inputs_of

Values = dict[tuple[str, str], np.ndarray]
"""By kind and name."""

_START = "start"
_NO_STEPS = (
    "nothing was compared, because no step ran. A step is a call of a @dpt.data_parallel "
    "function, or a run of a CompiledProgram."
)


class Enough(SystemExit):
    """Ends the script, without an error, when it begins one step too many."""


class Run:
    """Counts steps and gathers their values.

    A step's values include what is noted until the next begins, since an optimizer may be called
    outside it.
    """

    def __init__(self, steps: int, in_float64: bool = False) -> None:
        self._most, self._count, self._in_float64 = steps, 0, in_float64
        self._name: str | None = None
        """Of the step whose values are being gathered."""
        self._values: Values = {}
        self._is_inside = False
        self.state = State()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if hooks.around_step:
            raise RuntimeError("A check is running already; checks cannot be nested.")
        hooks.around_step, hooks.before_update = self._step, self._update
        files.is_dry_run, dtypes.all_float64 = True, self._in_float64
        try:
            with contextlib.suppress(Enough):
                yield
        finally:
            hooks.around_step = hooks.before_update = None
            files.is_dry_run = dtypes.all_float64 = False
        self._end_step()

    def verdict(self) -> Verdict:
        return Verdict(True, "") if self._count else judge([], 1, _NO_STEPS)

    def _run(self, call: PendingStep) -> Any:
        return call.in_parallel()

    def _finish(self, name: str) -> None:
        """Deal with the values of the latest step."""

    def _step(self, call: PendingStep) -> Any:
        if self._is_inside:  # called by an eager step's body, so part of that step
            return call.eagerly()
        self._end_step()
        if self._count == self._most:
            raise Enough
        if any(loader.local for loader in registered(DataLoader)) and get_world_size() > 1:
            raise RuntimeError(
                "The check cannot compare a DataLoader(local=True), whose batches depend on the "
                "number of workers. For the check, give it the whole stream and local=False."
            )
        self._count, self._name, self._values = self._count + 1, call.name, {}
        self._is_inside = True
        try:
            result = self._run(call)
        finally:
            self._is_inside = False
        noted, self._values = self._values, {}
        names = call.fetch_names
        for name, item in (
            [("result", result)] if names is None else zip(names, result, strict=True)
        ):
            self._note_result(name, item)
        self._values |= noted
        return result

    def _update(self, optimizer: Any, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Note what goes into an update: now, or after each run of what is being recorded."""
        self.state.named()
        for kind, name, value in inputs_of(optimizer, pairs):
            if mode.recorder:
                tensor = value if isinstance(value, Tensor) else constant(value, dtypes.float64)
                note = functools.partial(self._note, kind, name)
                mode.recorder.callbacks.append((mode.recorder.value_of(tensor), note))
            else:
                self._note(kind, name, value)

    def _end_step(self) -> None:
        if self._name is not None:
            self._finish(self._name)
        self._name = None

    def _note(self, kind: str, name: str, value: Any) -> None:
        if self._name is None:
            return
        label, times = name, 1
        while (kind, label) in self._values:
            times += 1
            label = f"{name} ({times})"
        with mode.using(recorder=None):
            self._values[kind, label] = np.array(value)

    def _note_result(self, name: str, item: Any) -> None:
        if isinstance(item, Tensor | np.ndarray | np.number | np.bool_ | int | float):
            self._note(FETCH, name, item)
            return
        parts = enumerate(item) if isinstance(item, tuple | list) else fields_of(item).items()
        for key, part in parts:
            self._note_result(f"{name}[{key!r}]", part)

    def _note_gradients(self, state: Mapping[str, Tensor]) -> None:
        """Those that a step leaves behind, which no optimizer may ever see."""
        for name, tensor in state.items():
            if tensor._grad is not None:
                self._note(GRADIENT, f"{name}.grad", tensor._grad)


class EagerRun(Run):
    """Records each step. In float64, each starts from the state that the first record has."""

    def __init__(self, steps: int, folder: Path, in_float64: bool = False) -> None:
        super().__init__(steps, in_float64)
        self._folder = folder
        self._written: set[str] = set()
        self._start: Values = {}

    def _run(self, call: PendingStep) -> Any:
        state = self.state.of(call)
        if self._in_float64:
            _restore(state, _load(_path(self._folder, self._count))[1])
        before = {name: tensor._storage().read() for name, tensor in state.items()}
        self._start = {
            (_START, name): array
            for name, array in before.items()
            if is_copied(state[name], name in self._written)
        }
        result = call.eagerly()
        for name, tensor in state.items():
            if (after := tensor._storage().read()) is not before[name]:
                self._written.add(name)
                if not is_optimized(tensor):
                    self._note(STATE, name, after)
        if call.state is None:
            self._note_gradients(state)
        return result

    def _finish(self, name: str) -> None:
        values = self._start | self._values
        index = np.array(json.dumps({"name": name, "keys": list(values)}))
        np.savez(_path(self._folder, self._count, self._in_float64), *values.values(), index=index)


class ParallelRun(Run):
    """Repeats each recorded step from its recorded state, and compares."""

    def __init__(self, steps: int, folder: Path, workers: int, in_float64: bool = False) -> None:
        super().__init__(steps, in_float64)
        self._folder, self._workers = folder, workers
        self._expected: Values = {}
        self._rows: list[Row] = []
        self._problem: str | None = None
        self._largest_gradient = 0.0
        self._has_compared = False

    def verdict(self) -> Verdict:
        if self._problem is None and (name := self._recorded(self._count + 1)[0]):
            self._diverge(self._count + 1, name, None)
        if self._problem is None and not self._has_compared:
            self._problem = "nothing was compared: no step gave a finite result or gradient."
        kept = self._folder / "rows.pickle"
        if not self._in_float64:
            kept.write_bytes(pickle.dumps(self._rows))
            return judge(self._rows, self._workers, self._problem)
        repeated = {} if self._problem else {row.number: row.differences for row in self._rows}
        rows = [
            replace(row, in_float64=repeated.get(row.number)) if row.is_doubtful else row
            for row in pickle.loads(kept.read_bytes())
        ]
        return judge(rows, self._workers, None)

    def _recorded(self, number: int) -> tuple[str | None, Values]:
        return _load(_path(self._folder, number, self._in_float64))

    def _run(self, call: PendingStep) -> Any:
        if call.needs_launcher and get_world_size() < self._workers:
            raise ValueError(
                f"{call.name} has trace=False, so a pool cannot run it. Use dpt-launch --check."
            )
        name, recorded = self._recorded(self._count)
        if self._problem is None and name != call.name:
            self._diverge(self._count, name, call.name)
        if self._problem:
            return call.in_parallel()
        state = self.state.of(call)
        self._expected = {key: array for key, array in recorded.items() if key[0] != _START}
        self._restore(state, recorded)
        result = call.in_parallel()
        for name, tensor in state.items():
            if (STATE, name) in recorded:
                self._note(STATE, name, tensor._storage().gathered().read())
        if call.state is None:
            self._note_gradients(state)
        return result

    def _restore(self, state: Mapping[str, Tensor], recorded: Values) -> None:
        _restore(state, recorded)

    def _finish(self, name: str) -> None:
        if self._problem is None:
            self._rows.append(Row(self._count, name, self._differences()))

    def _differences(self) -> list[Difference]:
        eager, parallel = self._expected, self._values
        for (kind, _), array in eager.items():
            if kind == GRADIENT:
                self._largest_gradient = max(self._largest_gradient, norm(array))
            self._has_compared |= kind in (FETCH, GRADIENT) and bool(np.isfinite(array).any())
        return [
            measure(*key, eager.get(key), parallel.get(key), self._largest_gradient)
            for key in eager | parallel
        ]

    def _diverge(self, number: int, eager: str | None, parallel: str | None) -> None:
        self._problem = (
            f"the runs make different steps. Step {number} is {eager or 'missing'} in the eager "
            f"run and {parallel or 'missing'} in the parallel run."
        )


class FreeRun(ParallelRun):
    """Keeps its own state, so rounding errors add up. Only its losses are compared."""

    def __init__(self, steps: int, folder: Path, workers: int, max_drift: float) -> None:
        super().__init__(steps, folder, workers)
        self._max_drift = max_drift

    def _restore(self, state: Mapping[str, Tensor], recorded: Values) -> None:
        pass

    def _differences(self) -> list[Difference]:
        found = [
            measure(*key, array, self._values.get(key), 0)
            for key, array in self._expected.items()
            if key[0] == FETCH and array.size == 1 and is_float(array.dtype)
        ]
        self._has_compared |= bool(found)
        return [Difference(x.kind, x.name, x.size, self._max_drift, x.detail) for x in found]


def _restore(state: Mapping[str, Tensor], recorded: Values) -> None:
    for name, tensor in state.items():
        array = recorded.get((_START, name))
        if array is not None and array.shape == tensor.dims:
            tensor._storage().write(array.astype(tensor.dtype, copy=False))


def _path(folder: Path, number: int, in_float64: bool = False) -> Path:
    return folder / f"step-{number}{'-float64' * in_float64}.npz"


def _load(path: Path) -> tuple[str | None, Values]:
    if not path.exists():
        return None, {}
    with np.load(path, allow_pickle=False) as file:
        index = json.loads(file["index"].item())
        keys = enumerate(index["keys"])
        return index["name"], {(kind, name): file[f"arr_{i}"] for i, (kind, name) in keys}
