"""Runs a saved model on compiled plans, in this process alone."""

from __future__ import annotations

import copy
import math
import operator
import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collectives.group import LoneGroup
from dpt.ir.dims import same_shape
from dpt.ir.op import DType
from dpt.ir.program import Value
from dpt.places import CPUPlace, CUDAPlace, Place, device_at
from dpt.runtime.driver import one_step_at_a_time
from dpt.runtime.execution.binding import Executable, bind, run
from dpt.runtime.execution.plan import compile_step
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.step import Step
from dpt.runtime.strategies import ExecutionStrategy, Options
from dpt.static.models import files
from dpt.static.models.format import MEMORY_LIMIT
from dpt.static.models.validation import finds_sizes
from dpt.static.request import Request
from dpt.tensor.foreign import as_array
from dpt.tensor.mode import mode

_MOST_PLANS = 256


class Config:
    """Says which saved model a predictor runs, and where.

    Give the prefix that the model was saved under, or the paths of its program and its weights.
    """

    def __init__(
        self, path_prefix: str | os.PathLike[str], params_file: str | os.PathLike[str] | None = None
    ) -> None:
        if params_file is None:
            self._paths = files.Paths.of(path_prefix)
        else:
            self._paths = files.Paths(*(Path(x).expanduser() for x in (path_prefix, params_file)))
        self._threads, self._memory_limit = 0, MEMORY_LIMIT
        self._place: Place = CPUPlace()

    def prog_file(self) -> str:
        """The path of the model's program."""
        return str(self._paths.program)

    def params_file(self) -> str:
        """The path of its weights."""
        return str(self._paths.weights)

    def enable_use_gpu(self, *, device_id: int | None = None) -> None:
        """Run on that GPU, or on this worker's own. Without this a predictor runs on the CPU."""
        self._place = CUDAPlace(device_id)

    def set_cpu_math_library_num_threads(self, cpu_math_library_num_threads: int) -> None:
        """Use so many threads for matrix products. 0 leaves them as the process has them."""
        self._threads = cpu_math_library_num_threads

    def set_memory_limit(self, nbytes: int) -> None:
        """Refuse a run whose values, weights aside, would need more than this at once."""
        self._memory_limit = operator.index(nbytes)


class _Held(threading.local):
    """What the handles hold. Each thread has its own."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, np.ndarray] = {}


class Predictor:
    """Runs a saved model on NumPy arrays. It compiles once for each set of input shapes.

    Example:
        >>> dpt.jit.save(nn.Linear(4, 2), "model", [dpt.static.InputSpec([-1, 4])])
        >>> predictor = dpt.inference.create_predictor(dpt.inference.Config("model"))
        >>> predictor.run([np.ones((8, 4), "float32")])[0].shape
        (8, 2)
    """

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"A predictor is made from a Config, not {type(config).__name__}.")
        self._device = device_at(config._place)
        program, self._outputs = files.load(config._paths, config._memory_limit)
        self._recorder = program._recorder
        self._finds_sizes = finds_sizes(self._recorder.program)
        # Shapes that depend on elements cannot be checked ahead, and only NumPy checks them itself.
        self._options = Options.of(
            execution=ExecutionStrategy(
                num_threads=config._threads, use_compiled_plan=not self._finds_sizes
            )
        )
        self._names = list(self._recorder.feeds)
        for weight in self._recorder.state.values():  # keep only the copy that plans read
            weight._storage().buffer(self._device)
            weight._storage().changed()
        self._plans: dict[Hashable, Executable] = {}
        self._ready: dict[Hashable, Executable] = {}
        """The plans again, for inputs whose shapes and dtypes are all there is to check."""
        self._held = _Held()

    def get_input_names(self) -> list[str]:
        """The names of the model's inputs, in order."""
        return list(self._names)

    def get_output_names(self) -> list[str]:
        """The names of its outputs, in order."""
        return list(self._outputs)

    def get_input_handle(self, name: str) -> InputHandle:
        """The handle through which to set that input before `run()`."""
        declared = _named("input", name, self._recorder.feeds)
        return InputHandle(name, declared, self._held, name in self._recorder.ragged)

    def get_output_handle(self, name: str) -> OutputHandle:
        """The handle through which to read that output after `run()`."""
        declared = self._recorder.value_of(_named("output", name, self._outputs))
        return OutputHandle(name, declared, self._held)

    def clone(self) -> Predictor:
        """A predictor for another thread, which shares the weights but has handles of its own."""
        twin = copy.copy(self)
        twin._held = _Held()
        return twin

    def run(self, inputs: Sequence[Any] | Mapping[str, Any] | None = None) -> list[np.ndarray]:
        """The outputs for `inputs`, a list in order or a dict by name; or else for the handles."""
        if inputs is None:
            return self._run_handles()
        if type(inputs) is not list:
            inputs = self._in_order(inputs)
        signature: list[Any] = []
        for x in inputs:
            signature += (x.shape, x.dtype) if type(x) is np.ndarray else (None,)
        plan = self._ready.get(key := tuple(signature))
        if plan is None:
            return self._run_checked(inputs, key)
        with one_step_at_a_time:
            return self._execute(plan, dict(zip(self._names, inputs)))  # noqa: B905 (see the key)

    def _run_handles(self) -> list[np.ndarray]:
        held = self._held
        held.outputs = {}
        arrays = self.run(self._in_order(held.inputs))
        held.outputs = dict(zip(self._outputs, arrays, strict=True))
        return arrays

    def _in_order(self, inputs: object) -> list[Any]:
        if isinstance(inputs, list | tuple):
            return list(inputs)
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"run takes a list or a dict of the inputs {self._names}, "
                f"not {type(inputs).__name__}."
            )
        if inputs.keys() != self._recorder.feeds.keys():
            raise ValueError(f"The model takes the inputs {self._names}, but got {list(inputs)}.")
        return [inputs[name] for name in self._names]

    def _run_checked(self, inputs: list[Any], signature: tuple[Any, ...]) -> list[np.ndarray]:
        if len(inputs) != len(self._names):
            raise ValueError(
                f"The model takes the inputs {self._names}, but got {len(inputs)}. Each item of "
                "the list is one input's whole batch, as in run([batch])."
            )
        with one_step_at_a_time, mode.using(recorder=None):
            feed: dict[Any, Any] = dict(zip(self._names, inputs, strict=True))
            request = Request(self._recorder, feed, list(self._outputs.values()))
            plan = self._plan(request)
            if all(self._is_plain(name, x) for name, x in feed.items()):
                self._ready[signature] = plan
            return self._execute(plan, request.feeds)

    def _execute(self, plan: Executable, feeds: Mapping[str, Any]) -> list[np.ndarray]:
        return list(map(self._device.download, run(plan.binding or bind(plan), feeds)))

    def _is_plain(self, name: str, item: object) -> bool:
        if type(item) is not np.ndarray or name in self._recorder.ragged:
            return False
        dtype = self._recorder.feeds[name].dtype
        return dtype.kind == "f" or np.can_cast(item.dtype, dtype)

    def _plan(self, request: Request) -> Executable:
        key: tuple[Any, ...] = tuple(x.shape for x in request.feeds.values())
        if self._finds_sizes:  # its checks in mid-run hold the sizes of the feeds
            key += tuple(request.token_counts().values())
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
                self._ready.clear()
            step = Step.of(request.program(), self._recorder.state, request.feeds, self._options)
            plan = compile_step(step, LoneGroup(), self._device)
            self._plans[key] = Executable(plan, step.state, Workspace(self._device))
        return self._plans[key]


def create_predictor(config: Config) -> Predictor:
    """A `Predictor` for the model that `config` names."""
    return Predictor(config)


class _Handle:
    def __init__(self, name: str, declared: Value, held: _Held) -> None:
        self._name, self._declared, self._held = name, declared, held

    def type(self) -> DType:
        """The type of its elements."""
        return self._declared.dtype

    def _declared_shape(self) -> list[int]:
        return [dim if isinstance(dim, int) else -1 for dim in self._declared.shape]


class InputHandle(_Handle):
    """One input of a predictor, which holds its value for the next `run()`."""

    def __init__(self, name: str, declared: Value, held: _Held, is_ragged: bool) -> None:
        super().__init__(name, declared, held)
        self._is_ragged = is_ragged

    def shape(self) -> list[int]:
        """The input's sizes, with -1 for one that has not been given yet."""
        return list(self._held.shapes.get(self._name, self._declared_shape()))

    def reshape(self, shape: Sequence[int]) -> None:
        """Say what shape the input has, so that a flat array can be copied into it."""
        sizes = tuple(map(operator.index, shape))
        if not same_shape(sizes, self._declared.shape) or min(sizes, default=0) < 0:
            raise ValueError(
                f"The input {self._name!r} has shape {self._declared_shape()}, so it cannot "
                f"become {list(sizes)}."
            )
        self._held.shapes[self._name] = sizes

    def copy_from_cpu(self, data: Any) -> None:
        """Set the input to an array, or a ragged one to a list of arrays, one for each sample."""
        if self._is_ragged:
            self._held.inputs[self._name] = [np.array(sample) for sample in data]
            return
        array, shape = np.array(as_array(data)), self._held.shapes.get(self._name)
        if shape is not None and array.shape == (math.prod(shape),):
            array = array.reshape(shape)
        self._held.inputs[self._name], self._held.shapes[self._name] = array, array.shape


class OutputHandle(_Handle):
    """One output of a predictor, which holds its value from the latest `run()`."""

    def shape(self) -> list[int]:
        """The output's sizes in the latest run; before one, with -1 for each that varies."""
        array = self._held.outputs.get(self._name)
        return self._declared_shape() if array is None else list(array.shape)

    def copy_to_cpu(self) -> np.ndarray:
        """A copy of the output, as a NumPy array."""
        if self._name not in self._held.outputs:
            raise RuntimeError(f"{self._name!r} has no value yet. Call run() in this thread first.")
        return self._held.outputs[self._name].copy()


def _named(kind: str, name: str, members: Mapping[str, Any]) -> Any:
    if name not in members:
        raise ValueError(f"The model has no {kind} named {name!r}; it has {list(members)}.")
    return members[name]
