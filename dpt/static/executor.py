"""Runs static programs."""

import functools
import operator
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.ir.roles import Role
from dpt.ir.structural import STORE
from dpt.ops import random
from dpt.places import Place, device_at, place_of
from dpt.runtime.debugging import hooks
from dpt.runtime.execution.interpreter import interpret
from dpt.static.compiled import CompiledProgram
from dpt.static.program import Program, default_main_program
from dpt.static.request import Request
from dpt.tensor.device import HOST
from dpt.tensor.mode import current_device, mode
from dpt.tensor.scope import Scope, Scoped, global_scope, scope_guard
from dpt.tensor.tensor import Tensor

_seeded: weakref.WeakKeyDictionary[Program, weakref.WeakSet[Scope]] = weakref.WeakKeyDictionary()


class Executor:
    """Runs static programs on `place`, or by default on the current device.

    Example:
        >>> dpt.enable_static()
        >>> main, startup = dpt.static.Program(), dpt.static.Program()
        >>> with dpt.static.program_guard(main, startup):
        ...     total = dpt.static.data("x", [-1, 2]).sum()
        >>> dpt.static.Executor().run(main, {"x": np.ones((3, 2), "float32")}, [total])
        [array(6., dtype=float32)]
        >>> dpt.disable_static()
    """

    def __init__(self, place: Place | str | None = None) -> None:
        self.place, self._device = place_of(place), device_at(place)
        if self._device is HOST and current_device() is not HOST:
            warnings.warn(
                f"The device is {current_device().name}, but this Executor was given the CPU, and "
                "runs there. Executor() with no place follows the device.",
                RuntimeWarning,
                stacklevel=2,
            )

    def run(
        self,
        program: Program | CompiledProgram | None = None,
        feed: Any = None,
        fetch_list: Sequence[Tensor | str] | Tensor | str | None = None,
        *,
        scope: Scope | None = None,
        return_numpy: bool = True,
    ) -> list[Any]:
        """Run the program once, and return the fetches. If it fails, no state has changed.

        A Program runs op by op in this process alone. A CompiledProgram is a step of all workers.
        A program's `random_seed` takes effect at its first run in a scope, or at every run if it
        has no inputs, as a start-up program has none.
        """
        program = program or default_main_program()
        source = program._program if isinstance(program, CompiledProgram) else program
        if not isinstance(source, Program):
            raise TypeError(f"Executor.run takes a Program, not {type(program).__name__}.")
        fetches = [fetch_list] if isinstance(fetch_list, Tensor | str) else fetch_list or ()
        with scope_guard(scope or global_scope()), mode.using(device=self._device):
            # A start-up program makes the state that a step could only update.
            is_step = isinstance(program, CompiledProgram) and not source._recorder.is_startup
            request = Request(source._recorder, {} if feed is None else feed, fetches, is_step)
            if source.random_seed:
                _apply_seed(source)
            if not (isinstance(program, CompiledProgram) and is_step):
                arrays = _run(request)
            elif hooks.around_step:
                arrays = hooks.around_step(_pending_step(program, request))
            else:
                arrays = program._run(request, program._workers)
        return arrays if return_numpy else [Tensor(array) for array in arrays]


def _run(request: Request) -> list[np.ndarray]:
    state = request.recorder.state
    fetched, stored = interpret(
        request.program(),
        request.feeds,
        lambda n: state[n]._storage().gathered().on(current_device()),
    )
    for name, array in stored.items():
        if isinstance(data := state[name]._data, Scoped):
            data.store(global_scope(), array)
        else:
            state[name]._storage().write(array)
    return fetched


def _pending_step(program: CompiledProgram, request: Request) -> hooks.PendingStep:
    """The run, with an extra fetch for each callback. The hook chooses the workers."""
    names, recorder = [value.name for value in request.fetches], request.recorder
    callbacks = [(value, call) for value, call in recorder.callbacks if value in recorder.values]
    request.fetches += tuple(value for value, _ in callbacks)

    def run(in_parallel: bool) -> list[np.ndarray]:
        arrays = program._run(request, None) if in_parallel else _run(request)
        with mode.using(recorder=None):
            for (_, call), array in zip(callbacks, arrays[len(names) :], strict=True):
                call(Tensor(array))
        return arrays[: len(names)]

    eagerly, in_parallel = functools.partial(run, False), functools.partial(run, True)
    return hooks.PendingStep("CompiledProgram", eagerly, in_parallel, recorder.state, names)


def _apply_seed(program: Program) -> None:
    """Unlike `dpt.seed`, this does not restart shuffling, which would repeat an epoch's order."""
    state, stores = program._recorder.state, program._recorder.program.of(STORE)
    if all(state[x.attrs["name"]]._role is not Role.RANDOM_STATE for x in stores):
        return  # it draws nothing
    scopes = _seeded.setdefault(program, weakref.WeakSet())
    if global_scope() not in scopes or not program._recorder.feeds:
        scopes.add(global_scope())
        bits = np.array(operator.index(program.random_seed) % 2**64, np.uint64)
        state[random._seed.name]._storage().write(bits.astype(np.int64))
        state[random._counter.name]._storage().write(np.zeros((), np.int64))
